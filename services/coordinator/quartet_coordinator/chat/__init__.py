"""Chat models, on rollout replicas or behind an HTTP API, with their templates."""
