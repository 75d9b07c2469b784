"""Environments, as their authors see them and as a worker process runs them."""
