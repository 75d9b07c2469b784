"""Episodes of several turns: the coordinator's side of `quartet.environment`."""
