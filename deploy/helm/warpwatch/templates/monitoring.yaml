{{- $name := include "warpwatch.name" . }}
{{- if and .Values.collector.enabled .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml .Values.serviceMonitor.labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "warpwatch.labels" (list . "collector") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      honorLabels: true # A GPU's `pod` and `namespace` are the workload's, and not the collector's.
      authorization:
        credentials: { name: {{ $name }}-metrics, key: token }
{{- end }}
{{- if .Values.grafanaDashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  labels: {{- toYaml .Values.grafanaDashboards.labels | nindent 4 }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  warpwatch-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
