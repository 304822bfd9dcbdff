{{- if .Values.collector.enabled }}
{{- $name := include "warpwatch.name" . }}
{{- $collector := .Values.collector }}
{{- if and (gt (int $collector.replicas) 1) (not .Values.clickhouse.urlSecret) }}
{{- fail "Several collectors need a ClickHouse server. Set clickhouse.urlSecret, or set collector.replicas to 1." }}
{{- end }}
# It is a Secret because it may hold a webhook's address.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-collector
  labels: {{- include "warpwatch.labels" (list . "collector") | nindent 4 }}
data:
  warpwatch.toml: {{ printf "%s\n" $collector.config | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "warpwatch.labels" (list . "collector") | nindent 4 }}
  annotations: {{- toYaml $collector.service.annotations | nindent 4 }}
spec:
  type: {{ $collector.service.type }}
  selector: {{- include "warpwatch.labels" (list . "collector") | nindent 4 }}
  ports:
    - { name: agents, port: 7470, targetPort: agents{{ with $collector.service.agentsNodePort }}, nodePort: {{ . }}{{ end }} }
    - { name: http, port: 7480, targetPort: http }
---
# It gives each collector a name by which the others reach it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "warpwatch.labels" (list . "collector") | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-collector
  labels: {{- include "warpwatch.labels" (list . "collector") | nindent 4 }}
spec:
  replicas: {{ $collector.replicas }}
  serviceName: {{ $name }}-peers
  selector:
    matchLabels: {{- include "warpwatch.labels" (list . "collector") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warpwatch.labels" (list . "collector") | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (sha256sum $collector.config)) $collector.podAnnotations | toYaml | nindent 8 }}
    spec:
      nodeSelector: {{- toYaml $collector.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $collector.tolerations | nindent 8 }}
      priorityClassName: {{ quote $collector.priorityClassName }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "warpwatch.labels" (list . "collector") | nindent 14 }}
      serviceAccountName: {{ $name }}-collector
      {{- include "warpwatch.pullSecrets" . | nindent 6 }}
      enableServiceLinks: false
      shareProcessNamespace: true # The pod's first process then reaps orphaned workers.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: collector
          {{- include "warpwatch.image" (list . "collector") | nindent 10 }}
          env:
            - { name: WARPWATCH_CONFIG, value: /etc/warpwatch/warpwatch.toml }
            - { name: WARPWATCH_PUBLIC_URL, value: {{ include "warpwatch.publicUrl" . | quote }} }
            - { name: WARPWATCH_PUBLIC_GRPC, value: {{ quote $collector.publicGrpc }} }
            - { name: WARPWATCH_KUBERNETES_JOIN_SECRET, value: {{ $name }}-join }
            - { name: WARPWATCH_KUBERNETES_CA_SECRET, value: {{ $name }}-ca }
            - { name: WARPWATCH_KUBERNETES_AGENT_ACCOUNT, value: {{ $name }}-agent }
            {{- if .Values.serviceMonitor.enabled }}
            - { name: WARPWATCH_KUBERNETES_METRICS_SECRET, value: {{ $name }}-metrics }
            {{- end }}
            {{- with .Values.clickhouse.urlSecret }}
            - name: WARPWATCH_CLICKHOUSE
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: url } }
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - { name: WARPWATCH_PEER_GRPC, value: "$(POD_NAME).{{ $name }}-peers:7470" }
            {{- end }}
            {{- with $collector.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: agents, containerPort: 7470 }
            - { name: http, containerPort: 7480 }
          # /healthz fails while the store is down, which no restart mends, and which the dashboard explains.
          startupProbe: # An upgrade may migrate the store.
            { httpGet: { path: /, port: http }, periodSeconds: 3, timeoutSeconds: 3, failureThreshold: 300 }
          readinessProbe: { httpGet: { path: /, port: http }, timeoutSeconds: 10 }
          livenessProbe: { httpGet: { path: /, port: http }, timeoutSeconds: 10, failureThreshold: 12 }
          resources: {{- toYaml $collector.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: scratch, mountPath: /tmp }
            - { name: config, mountPath: /etc/warpwatch, readOnly: true }
            {{- with $collector.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: config
          secret: { secretName: {{ $name }}-collector }
        {{- with $collector.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $collector.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $collector.storage.size }} }
{{- end }}
