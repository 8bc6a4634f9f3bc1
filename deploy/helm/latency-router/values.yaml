# No image is published. Build deploy/Dockerfile and push it to a registry of your own.
image:
  repository: latency-router
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The gateway's config file, key for key. It needs `keys`, and `backends` unless `vllm` adds some.
# Write secrets as ${NAME}. Running pods reload a change, and restart only for keys that need it.
config:
  server:
    # How long open requests get to finish when a pod stops.
    drain_s: 120
  timeouts:
    # A stream with no token yet starts after this long, so that no Ingress cuts it. null is off.
    keepalive_s: 15

# A Secret of your own. Each of its entries is a variable that the config can use.
existingSecret: ""
# Or entries for a Secret that the chart makes, such as GROQ_API_KEY. Helm then stores them too.
secrets: {}
# A Secret of your own with callers' keys, for rotation with no restart. Its entry NAME is the file
# for `key_file: /etc/latency-router-keys/NAME`.
keyFilesSecret: ""
# Plain variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# More than one, or autoscaling, needs a Redis or Valkey server at config.state.url.
replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Of resources.requests.cpu. A busy event loop delays every token, so this leaves room.
  cpuPercent: 50
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Where the usage ledger and caps live when there is no config.state.url.
persistence:
  enabled: true
  size: 1Gi
  # The cluster's default if empty.
  storageClass: ""

# One process uses one core. There is no CPU limit, since throttling would stall streams.
# The memory limit leaves room for config.limits.total_body_bytes (512Mi). Usual bodies take under
# three times that: see docs/limits.md.
resources:
  requests: {cpu: 1, memory: 512Mi}
  limits: {memory: 2Gi}

# How long a stopping pod still takes requests, while the Service stops sending it any.
stopDelaySeconds: 5

# Have the gateway and vLLM listen on IPv6 as well as IPv4. An IPv6-only cluster needs this.
ipv6: false

service:
  type: ClusterIP
  port: 8080
  annotations: {}

serviceAccount:
  # Such as iam.gke.io/gcp-service-account, for a backend with `auth: google`.
  annotations: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}

monitoring:
  # These two need the Prometheus Operator, and the labels by which it selects them.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}

# Where KEDA reads the gateway's advice, for vllm.NAME.autoscaling. Install KEDA yourself.
keda:
  # With its namespace, as KEDA calls it from its own: http://prometheus-operated.monitoring.svc:9090
  prometheusUrl: ""
  # Label matchers for this release's gateway pods, such as `job="gateway", cluster="eu"`.
  # The ServiceMonitor's job if empty.
  selector: ""
  # More settings of KEDA's Prometheus scaler, such as authModes or customHeaders.
  metadata: {}
  # A TriggerAuthentication of your own, as {name: NAME}.
  authenticationRef: {}

# vLLM servers. Each entry that is enabled becomes the backend of that name, with its pods followed
# through DNS. Give its price, and anything else, under config.backends.NAME.
vllm:
  gpu:
    enabled: false
    kind: vllm
    image: vllm/vllm-openai:v0.32.0
    model: openai/gpt-oss-120b
    # gpt-oss also gets --enable-auto-tool-choice and --tool-call-parser=openai. Give another
    # model its own parser here.
    args: [--tensor-parallel-size=2]
    env: {}
    replicas: 1
    # KEDA follows the gateway's advice, in place of `replicas`. It needs `keda` below, and
    # config.backends.NAME.price.hourly.
    autoscaling:
      enabled: false
      # 0 needs another backend, which serves while this one starts.
      minReplicas: 1
      # Has no default, as it bounds your bill.
      # maxReplicas: 8
      # How long a new pod usually takes to serve, with its node and its weights.
      startupSeconds: 300
    # A model with 120b in its name also requests cpu: 8, memory: 64Gi and ephemeral-storage: 100Gi
    # (10Gi with a cacheClaim). A request or a limit given here replaces that one.
    resources:
      limits: {nvidia.com/gpu: 2}
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    # A PersistentVolumeClaim for weights and compiled kernels. With none, each pod fetches them.
    cacheClaim: ""
    startupMinutes: 30
  tpu:
    enabled: false
    kind: tpu
    image: vllm/vllm-tpu:v0.32.0
    model: openai/gpt-oss-120b
    args: [--tensor-parallel-size=8]
    env: {VLLM_XLA_CACHE_PATH: /root/.cache/xla}
    replicas: 1
    autoscaling: {enabled: false, minReplicas: 1, startupSeconds: 300}
    resources:
      limits: {google.com/tpu: 8}
    # One GKE host with eight v6e chips.
    nodeSelector:
      cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
      cloud.google.com/gke-tpu-topology: 2x4
    tolerations:
      - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
    cacheClaim: ""
    startupMinutes: 60
