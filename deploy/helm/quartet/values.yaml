image:
  # The images of deploy/Dockerfile are pulled as PREFIX-TARGET:TAG.
  prefix: quartet
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

# A secret made from the folder that `quartet certs` wrote.
certsSecret: quartet-certs
# A secret whose keys, such as HF_TOKEN, become variables in every pod. Each role may add a secret too.
envSecret: ""
# Further variables for every pod, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# A ReadWriteMany claim with the config and the data. Runs are written to its runs/.
claim: quartet-work
# The config's path in that volume. If empty, only the services are deployed.
config: run.toml
# KEY=VALUE settings.
overrides: []
# Lets the services run a model's own code, for a config with model.trust_remote_code = true.
# Whoever has the certificates can then run any code in their pods.
trustRemoteCode: false

# The volume for downloaded models and compiled kernels, as any source that user 1000 can write to:
#   { persistentVolumeClaim: { claimName: quartet-cache } }  or  { hostPath: { path: /mnt/nvme/quartet } }
# By default it is an emptyDir, so each new pod downloads its models again.
cache: {}

# InfiniBand or RoCE for the trainer's, the critic's and rollout's pods. Setting either of these
# turns it on, and gives those pods IPC_LOCK. Without it, NCCL crosses between pods by TCP.
rdma:
  # What each pod asks of the cluster's device plugin, such as { rdma/rdma_shared_device_a: 1 }.
  resources: {}
  # For a secondary network, such as { k8s.v1.cni.cncf.io/networks: ib-network }.
  annotations: {}

# NCCL and gloo have no credentials, so only this release's pods may connect to its pods.
networkPolicy: true

trainer:
  # Pods, each with one rank for each of its GPUs, or one if it has none.
  replicas: 1
  gpus: 1
  # FILE.py:NAME in the volume.
  functions: []
  # Every role has the settings from here on. `env` and `envSecret` add to the ones above, and
  # `cache` replaces it.
  resources: {}
  nodeSelector: {}
  tolerations: []
  annotations: {}
  env: {}
  envSecret: ""
  cache: {}

# For PPO. Its pods are like the trainer's.
critic:
  target: trainer
  replicas: 0
  gpus: 1
  resources: {}
  nodeSelector: {}
  tolerations: []

rollout:
  replicas: 1
  gpus: 1
  resources: {}
  nodeSelector: {}
  tolerations: []

reward:
  # reward-rules has no torch.
  target: reward
  replicas: 1
  gpus: 1
  functions: []
  resources: {}
  nodeSelector: {}
  tolerations: []

coordinator:
  # The place for WANDB_API_KEY and for a judge's key, which no other role needs.
  envSecret: ""
  resources: {}
  nodeSelector: {}
  tolerations: []
