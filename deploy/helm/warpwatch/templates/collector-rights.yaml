{{- if .Values.collector.enabled }}
{{- $name := include "warpwatch.name" . }}
{{- $secrets := list (printf "%s-join" $name) (printf "%s-ca" $name) }}
{{- if .Values.serviceMonitor.enabled }}{{ $secrets = append $secrets (printf "%s-metrics" $name) }}{{ end }}
{{- range $secrets }}
# The collector fills it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ . }}
  {{- if hasSuffix "-ca" . }}
  annotations: { helm.sh/resource-policy: keep } # Every agent, token and stored trace depends on it.
  {{- end }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-collector
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-collector
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $secrets }}, verbs: [get, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-collector
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-collector }
subjects: [{ kind: ServiceAccount, name: {{ $name }}-collector, namespace: {{ quote .Release.Namespace }} }]
---
# To check which node an agent runs on.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-collector-{{ .Release.Namespace }}
rules:
  - { apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-collector-{{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-collector-{{ .Release.Namespace }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}-collector, namespace: {{ quote .Release.Namespace }} }]
{{- end }}
