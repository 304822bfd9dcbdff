{{- $name := include "warpwatch.name" . }}
{{- $agent := .Values.agent }}
{{- if and (not .Values.collector.enabled) (not (and $agent.collector $agent.joinSecret)) }}
{{- fail "Without the chart's collector, set agent.collector to an address and agent.joinSecret to a Secret's name." }}
{{- end }}
{{- if and .Values.policy (not (contains "=" .Values.policy)) }}
{{- fail "policy is the text of a policy. To give a file, use --set-file policy=FILE." }}
{{- end }}
{{- $selector := include "warpwatch.nodeSelector" . | fromJson }}
{{- $access := include "warpwatch.gpuAccess" . }}
{{- $waits := eq (include "warpwatch.waitForToolkit" .) "true" }}
{{- $annotations := deepCopy $agent.podAnnotations | merge (dict "checksum/config" (sha256sum $agent.config)) }}
{{- if eq $access "nri" }}
{{- $_ := set $annotations "nvidia.cdi.k8s.io/container.agent" "management.nvidia.com/gpu=all" }}
{{- end }}
{{- $labels := list }}
{{- range $key, $value := $agent.labels }}{{ $labels = append $labels (printf "%s=%v" $key $value) }}{{ end }}
{{- /* The containers' descriptions, without the runtime's socket. */}}
{{- $runtimes := dict
  "containerd" "/run/containerd/io.containerd.runtime.v2.task"
  "k3s" "/run/k3s/containerd/io.containerd.runtime.v2.task"
  "cri-o" "/run/containers/storage"
}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-agent
  labels: {{- include "warpwatch.labels" (list . "agent") | nindent 4 }}
data:
  policy.toml: {{ toJson .Values.policy }}
  warpwatch.toml: {{ toJson $agent.config }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-agent
  labels: {{- include "warpwatch.labels" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "warpwatch.labels" (list . "agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate: { maxUnavailable: 10% }
  template:
    metadata:
      labels: {{- include "warpwatch.labels" (list . "agent") | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      {{- if eq $access "runtimeClass" }}
      runtimeClassName: {{ $agent.runtimeClassName }}
      {{- end }}
      {{- if eq (include "warpwatch.requireClientLabel" .) "true" }}
      {{- /* Before it unloads the driver, the GPU Operator waits only for pods with this key in their nodeSelector. */}}
      nodeSelector: {{- merge (dict "nvidia.com/gpu.deploy.client" "true") $selector | toYaml | nindent 8 }}
      {{- else }}
      nodeSelector: {{- toYaml $selector | nindent 8 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{ key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"] }]
              - matchExpressions: [{ key: nvidia.com/gpu.deploy.client, operator: DoesNotExist }]
      {{- end }}
      tolerations: {{- toYaml $agent.tolerations | nindent 8 }}
      priorityClassName: {{ quote $agent.priorityClassName }}
      serviceAccountName: {{ $name }}-agent
      {{- include "warpwatch.pullSecrets" . | nindent 6 }}
      hostPID: true # NVML names processes by the host's ids.
      enableServiceLinks: false
      {{- if $waits }}
      # The Operator puts its label back before the new driver has loaded.
      initContainers:
        - name: wait-for-toolkit
          {{- include "warpwatch.image" (list . "agent") | nindent 10 }}
          command: [sh, -c, "trap exit TERM; until test -e /validations/toolkit-ready; do sleep 2; done"]
          env: [{ name: NVIDIA_VISIBLE_DEVICES, value: void }]
          resources: {{- toYaml $agent.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: validations, mountPath: /validations, readOnly: true }]
      {{- end }}
      containers:
        - name: agent
          {{- include "warpwatch.image" (list . "agent") | nindent 10 }}
          args: [agent, --config, /etc/warpwatch/warpwatch.toml, --policy, /etc/warpwatch/policy.toml]
          env:
            - name: WARPWATCH_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - { name: WARPWATCH_COLLECTOR, value: {{ $agent.collector | default (printf "%s:7470" $name) | quote }} }
            - { name: WARPWATCH_JOIN_FILE, value: /run/secrets/warpwatch/join }
            - { name: WARPWATCH_NODE_TOKEN_FILE, value: /run/secrets/warpwatch/node }
            - { name: WARPWATCH_LABELS, value: {{ join "," $labels | quote }} }
            {{- if $agent.mig }}
            - { name: NVIDIA_MIG_MONITOR_DEVICES, value: all }
            {{- end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{- toYaml $agent.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            privileged: {{ $agent.privileged }}
            allowPrivilegeEscalation: {{ $agent.privileged }}
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The default profiles forbid reading /proc for processes in other containers.
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              add: {{ concat $agent.capabilities (ternary (list "SYS_ADMIN") list $agent.mig) | uniq | toJson }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/warpwatch/agent }
            - { name: run, mountPath: /run/warpwatch }
            - { name: scratch, mountPath: /var/tmp }
            - { name: config, mountPath: /etc/warpwatch, readOnly: true }
            - { name: tokens, mountPath: /run/secrets/warpwatch, readOnly: true }
            - { name: pod-logs, mountPath: /var/log/pods, readOnly: true }
            - { name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true }
            {{- /* Without propagation, the pod would keep the root of each container that has ended mounted. */}}
            {{- range $runtime, $path := $runtimes }}
            - { name: {{ $runtime }}, mountPath: {{ $path }}, readOnly: true, mountPropagation: HostToContainer }
            {{- end }}
            {{- with $agent.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: state
          hostPath: { path: /var/lib/warpwatch/agent, type: DirectoryOrCreate }
        - name: run
          hostPath: { path: /run/warpwatch, type: DirectoryOrCreate }
        - name: scratch
          emptyDir: { sizeLimit: 4Gi }
        - name: config
          configMap: { name: {{ $name }}-agent }
        # The pod starts once the collector has put a token in the Secret.
        - name: tokens
          projected:
            defaultMode: 0400
            sources:
              - secret:
                  name: {{ $agent.joinSecret | default (printf "%s-join" $name) | quote }}
                  items: [{ key: token, path: join }]
              - serviceAccountToken: { audience: warpwatch, path: node }
        - name: pod-logs
          hostPath: { path: /var/log/pods, type: Directory }
        - name: pod-resources
          hostPath: { path: {{ printf "%s/pod-resources" $agent.kubeletFolder | quote }}, type: Directory }
        {{- range $runtime, $path := $runtimes }}
        - name: {{ $runtime }}
          hostPath: { path: {{ $path }}, type: DirectoryOrCreate }
        {{- end }}
        {{- if $waits }}
        - name: validations
          hostPath: { path: /run/nvidia/validations, type: DirectoryOrCreate }
        {{- end }}
        {{- with $agent.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
