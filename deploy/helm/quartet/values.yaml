image:
  # The images of deploy/Dockerfile are pulled as PREFIX-TARGET:TAG.
  prefix: quartet
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

# A secret made from the folder that `quartet certs` wrote.
certsSecret: quartet-certs
# A secret whose keys, such as HF_TOKEN, become variables in every pod.
envSecret: ""
# Further variables for every pod, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# A ReadWriteMany claim with the config and the data. Runs are written to its runs/.
claim: quartet-work
# The config's path in that volume. If empty, only the services are deployed.
config: run.toml
# KEY=VALUE settings.
overrides: []

# NCCL and gloo have no credentials, so only this release's pods may connect to its pods.
networkPolicy: true

trainer:
  # Pods, each with one rank for each of its GPUs, or one if it has none.
  replicas: 1
  gpus: 1
  # FILE.py:NAME in the volume.
  functions: []
  resources: {}
  nodeSelector: {}
  tolerations: []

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
  resources: {}
  nodeSelector: {}
  tolerations: []
