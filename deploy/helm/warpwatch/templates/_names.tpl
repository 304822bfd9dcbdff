{{/* Short enough that a StatefulSet's revision label fits in 63 characters. */}}
{{- define "warpwatch.name" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) -}}
{{- fail "The release's name becomes a Service's name, so it must start with a letter and have no dot." -}}
{{- end -}}
{{ ternary .Release.Name (printf "%s-warpwatch" .Release.Name) (contains "warpwatch" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* These two take a list of the chart's context and a component. */}}
{{- define "warpwatch.labels" -}}
app.kubernetes.io/name: warpwatch-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{- define "warpwatch.image" -}}
{{- $image := (first .).Values.image -}}
image: {{ printf "%s/warpwatch-%s:%v" (trimSuffix "/" $image.registry) (last .) ($image.tag | default (first .).Chart.AppVersion) | trimPrefix "/" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "warpwatch.pullSecrets" -}}
imagePullSecrets: [{{ range .Values.image.pullSecrets }}{ name: {{ quote . }} },{{ end }}]
{{- end }}

{{- define "warpwatch.publicUrl" -}}
{{- $ingress := printf "%s://%s" (ternary "http" "https" (empty .Values.ingress.tlsSecret)) .Values.ingress.host -}}
{{ .Values.collector.publicUrl | default (ternary $ingress "" .Values.ingress.enabled) }}
{{- end }}
