# Swaps the config's [[rewards]] for a service of your own; here, the Node.js example:
#   docker compose -f compose.yaml -f compose.custom-reward.yaml up
# Quartet's reward service stays, for the reference model. Yours gets none of Quartet's credentials.
services:
  custom-reward:
    build:
      context: ../examples/reward_services/node
      additional_contexts: { protos: ../protos }
    init: true
    command: node server.js 0.0.0.0:7200
    environment:
      PROTOS: /srv/protos
      REWARD_TOKEN:

  coordinator:
    command: >-
      train /srv/work/${QUARTET_CONFIG:-sentiment/sentiment.toml}
      'services={trainer="trainer:7102", critic="critic:7102", rollout=["rollout:7101"], reward=["reward:7103"]}'
      'rewards=[{address="custom-reward:7200", plaintext=true${REWARD_TOKEN:+, token_env="REWARD_TOKEN"}}]'
      run.dir=runs/custom-reward ${QUARTET_OVERRIDES:-}
    environment:
      REWARD_TOKEN:
    depends_on: { custom-reward: { condition: service_started } }
