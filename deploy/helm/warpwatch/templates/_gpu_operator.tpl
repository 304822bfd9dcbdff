{{/*
What `auto` means in this cluster. Under `helm template` and Argo CD, lookups find nothing, and the result
suits the GPU Operator from 26.7 with its defaults.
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

{{- define "warpwatch.requireClientLabel" -}}
{{- $required := toString .Values.agent.requireClientLabel -}}
{{- if eq $required "auto" -}}
  {{- $selected := 0 }}{{ $labelled := 0 -}}
  {{- range (lookup "v1" "Node" "" "").items -}}
    {{- $labels := .metadata.labels | default dict -}}
    {{- if deepEqual (merge (deepCopy $.Values.agent.nodeSelector) $labels) $labels -}}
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
