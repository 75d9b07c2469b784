"""A training run. Start reading at loop.py."""
