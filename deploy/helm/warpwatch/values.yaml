# docs/kubernetes.md explains these. values.schema.json refuses a mistyped key.

image:
  # The images are REGISTRY/warpwatch-agent and REGISTRY/warpwatch-collector. Build them from deploy/Dockerfile.
  registry: localhost
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# What may be captured on the nodes. Agents take up a change within a few minutes, with no restart.
policy: |
  version = 1
  tools = ["watch", "probe", "nsys"]
  workloads = ["*"]

  [schedules.baseline]
  every = "15m"
  tool = "watch"
  seconds = 3

agent:
  labels: {} # of these hosts in warpwatch, such as {site: berlin}
  config: "" # TOML, with an [agent] table
  # With collector.enabled false: the collector's HOST:PORT, and a Secret that holds a join token as `token`.
  collector: ""
  joinSecret: ""

  # How the pod gets the driver and all GPUs without taking one from the workloads: runtimeClass, nri or none.
  # auto means nri if the cluster has no such runtime class.
  gpuAccess: auto
  runtimeClassName: nvidia
  # Whether a node must have the label nvidia.com/gpu.deploy.client, by which the GPU Operator stops the
  # agent for a driver upgrade. auto means false if there are GPU nodes and none has the label.
  requireClientLabel: auto
  # Whether to start only once the GPU Operator's toolkit is ready. auto means true if the Operator is installed.
  waitForToolkit: auto
  # Adds what the toolkit's legacy mode needs to show MIG instances, including SYS_ADMIN.
  mig: false
  # For the GPU's counters, a driver before 565 needs SYS_ADMIN too, unless it lets all users profile.
  capabilities: [SYS_PTRACE, DAC_READ_SEARCH, PERFMON, IPC_LOCK, SETUID, SETGID, CHOWN, KILL]
  privileged: false

  kubeletFolder: /var/lib/kubelet
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  priorityClassName: ""
  podAnnotations: {}
  resources:
    requests: { cpu: 10m, memory: 96Mi }
    limits: { cpu: "2", memory: 2Gi }
  env: []
  volumes: []
  volumeMounts: []

collector:
  enabled: true
  replicas: 1 # More need clickhouse.
  config: "" # TOML, with a [collector] table and the tables inside it
  # Where people and hosts outside the cluster reach the collector. The ingress gives publicUrl its default.
  publicUrl: ""
  publicGrpc: ""
  service:
    type: ClusterIP
    agentsNodePort: 0 # with the type NodePort; 0 lets Kubernetes choose
    annotations: {}
  storage: # An upgrade cannot change these. To grow the volume, edit its claim.
    size: 100Gi
    className: "" # the cluster's default
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  resources:
    requests: { cpu: 250m, memory: 1536Mi }
    limits: { memory: 8Gi }
  env: []
  volumes: []
  volumeMounts: []

# A ClickHouse server in place of the embedded store.
clickhouse:
  urlSecret: "" # a Secret that holds its URL as `url`

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A ConfigMap for Grafana's sidecar. The dashboards read a ClickHouse server.
grafanaDashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
