# Quartet on one machine without GPUs:  docker compose -f compose.cpu.yaml up
# compose.yaml adds the GPUs to this. docs/compose.md describes the variables.
name: quartet

x-service: &service
  init: true
  # Time for a run to finish its step and save.
  stop_grace_period: 5m
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: { QUARTET_CERTS: /srv/certs }

x-server: &server
  <<: *service
  restart: unless-stopped
  shm_size: 16gb

x-health: &health
  interval: 30s
  timeout: 15s
  start_period: 5m
  start_interval: 3s

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    STACK: cpu
    PIP_EXTRA_INDEX_URL:

x-healthy: &healthy { condition: service_healthy }

services:
  certs:
    <<: *service
    build: { <<: *build, target: coordinator }
    command: certs /srv/certs
    network_mode: none
    volumes: [certs:/srv/certs]

  trainer: &trainer
    <<: *server
    build: { <<: *build, target: trainer }
    command: >-
      serve trainer --listen 0.0.0.0:7102 --root /srv/runs --ranks ${QUARTET_RANKS:-1}
      ${QUARTET_LOSS:+--function /srv/work/$QUARTET_LOSS} ${QUARTET_SERVE_OPTIONS:-}
    env_file:
      - variables/common.env
      - variables/nccl.env
      - { path: trainer.env, required: false }
    healthcheck: { <<: *health, test: [CMD, quartet, health, "127.0.0.1:7102"] }
    depends_on:
      certs: { condition: service_completed_successfully }
    volumes:
      - certs:/srv/certs:ro
      - cache:/srv/cache
      - ${QUARTET_RUNS:-runs}:/srv/runs
      - ${QUARTET_WORK:-../examples}:/srv/work:ro

  critic:
    <<: *trainer
    profiles: [ppo]
    command: >-
      serve trainer --critic --listen 0.0.0.0:7102 --root /srv/runs --ranks ${QUARTET_RANKS:-1}
      ${QUARTET_SERVE_OPTIONS:-}
    env_file:
      - variables/common.env
      - variables/nccl.env
      - { path: critic.env, required: false }

  rollout:
    <<: *server
    build: { <<: *build, target: rollout }
    command: serve rollout --listen 0.0.0.0:7101 ${QUARTET_SERVE_OPTIONS:-}
    env_file:
      - variables/common.env
      - variables/nccl.env
      - { path: rollout.env, required: false }
    healthcheck: { <<: *health, test: [CMD, quartet, health, "127.0.0.1:7101"] }
    depends_on:
      certs: { condition: service_completed_successfully }
    volumes:
      - certs:/srv/certs:ro
      - cache:/srv/cache

  reward:
    <<: *server
    build: { <<: *build, target: "${QUARTET_REWARD_IMAGE:-reward}" }
    command: >-
      serve reward --listen 0.0.0.0:7103
      ${QUARTET_FUNCTION:+--function /srv/work/$QUARTET_FUNCTION} ${QUARTET_SERVE_OPTIONS:-}
    env_file:
      - variables/common.env
      - { path: reward.env, required: false }
    healthcheck: { <<: *health, test: [CMD, quartet, health, "127.0.0.1:7103"] }
    depends_on:
      certs: { condition: service_completed_successfully }
    volumes:
      - certs:/srv/certs:ro
      - cache:/srv/cache
      - ${QUARTET_WORK:-../examples}:/srv/work:ro

  coordinator:
    <<: *service
    build: { <<: *build, target: coordinator }
    command: >-
      train /srv/work/${QUARTET_CONFIG:-sentiment/sentiment.toml}
      'services={trainer="trainer:7102", critic="critic:7102", rollout=["rollout:7101"], reward=["reward:7103"]}'
      ${QUARTET_OVERRIDES:-}
    env_file:
      - variables/common.env
      - variables/coordinator.env
      - { path: coordinator.env, required: false }
    restart: on-failure:3
    depends_on:
      trainer: *healthy
      critic: { <<: *healthy, required: false }
      rollout: *healthy
      reward: *healthy
    volumes:
      - certs:/srv/certs:ro
      - cache:/srv/cache
      - ${QUARTET_RUNS:-runs}:/srv/runs
      - ${QUARTET_WORK:-../examples}:/srv/work:ro

  collector:
    profiles: [telemetry]
    image: otel/opentelemetry-collector-contrib:0.135.0
    volumes: [./collector.yaml:/etc/otelcol-contrib/config.yaml:ro]
    ports: ["127.0.0.1:8889:8889"]
    depends_on: [jaeger]

  jaeger:
    profiles: [telemetry]
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  cache:
  certs:
  runs:
