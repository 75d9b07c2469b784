"""The rollout service: samples from the policy and receives its weights."""
