"""Moving weights from a trainer to rollout replicas, bucket by bucket."""
