"""Graders that both the reward service and the evaluation suites use."""
