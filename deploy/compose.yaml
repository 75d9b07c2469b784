# Quartet on one node of GPUs:  docker compose up
# This adds the GPUs to compose.cpu.yaml. docs/compose.md describes the variables.
name: quartet

# Compose gives replicas the same reservation, so each service sees every GPU and claims its own.
x-gpus: &gpus
  build: { args: { STACK: cuda } }
  ulimits: { memlock: -1 }
  volumes: [gpus:/srv/gpus]
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  certs:
    extends: { file: compose.cpu.yaml, service: certs }

  trainer:
    <<: *gpus
    extends: { file: compose.cpu.yaml, service: trainer }
    environment: &claim { QUARTET_GPU_CLAIMS: /srv/gpus }

  # They start in turn, so that where GPUs are too few, it is the reward service that shares one.
  rollout:
    <<: *gpus
    extends: { file: compose.cpu.yaml, service: rollout }
    environment: *claim
    depends_on: { trainer: { condition: service_healthy } }

  reward:
    <<: *gpus
    extends: { file: compose.cpu.yaml, service: reward }
    environment: *claim
    depends_on: { rollout: { condition: service_healthy } }

  critic:
    <<: *gpus
    extends: { file: compose.cpu.yaml, service: critic }
    environment: *claim
    depends_on: { reward: { condition: service_healthy } }

  coordinator:
    extends: { file: compose.cpu.yaml, service: coordinator }

  collector:
    extends: { file: compose.cpu.yaml, service: collector }

  jaeger:
    extends: { file: compose.cpu.yaml, service: jaeger }

volumes:
  cache:
  certs:
  gpus:
  runs:
