{{/*
What `auto` means in this cluster. Under `helm template` and Argo CD, lookups find nothing, and the first two
then suit the GPU Operator from 26.7 with its defaults.
*/}}

{{- define "warpwatch.gpuAccess" -}}
{{- if ne .Values.agent.gpuAccess "auto" -}}
{{ .Values.agent.gpuAccess }}
{{- else if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "node.k8s.io/v1" "RuntimeClass" "" .Values.agent.runtimeClassName)) -}}
nri
{{- else -}}
runtimeClass
{{- end -}}
{{- end }}

{{/* A null removes a default, but `helm upgrade --reuse-values` passes that null on. */}}
{{- define "warpwatch.nodeSelector" -}}
{{- $selector := dict -}}
{{- range $key, $value := .Values.agent.nodeSelector -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $selector $key (toString $value) }}{{ end -}}
{{- end -}}
{{ toJson $selector }}
{{- end }}

{{- define "warpwatch.requireClientLabel" -}}
{{- $required := toString .Values.agent.requireClientLabel -}}
{{- if eq $required "auto" -}}
  {{- $selected := 0 }}{{ $labelled := 0 -}}
  {{- range (lookup "v1" "Node" "" "").items -}}
    {{- $labels := .metadata.labels | default dict -}}
    {{- if deepEqual (merge (include "warpwatch.nodeSelector" $ | fromJson) $labels) $labels -}}
      {{- $selected = add1 $selected -}}
      {{- if hasKey $labels "nvidia.com/gpu.deploy.client" }}{{ $labelled = add1 $labelled }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- $required = toString (or (eq $selected 0) (gt $labelled 0)) -}}
{{- end -}}
{{ $required }}
{{- end }}

{{- define "warpwatch.waitForToolkit" -}}
{{- $wait := toString .Values.agent.waitForToolkit -}}
{{ ternary (.Capabilities.APIVersions.Has "nvidia.com/v1/ClusterPolicy") $wait (eq $wait "auto") }}
{{- end }}
