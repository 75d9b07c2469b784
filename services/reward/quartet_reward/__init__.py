"""The reward service: scorers, and the reference model."""
