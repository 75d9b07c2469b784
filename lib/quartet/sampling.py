"""Limits on sampling settings, which the config, the environments and the replicas all check."""

MAX_STOP_STRINGS = 4  # vLLM takes no more.
MAX_TOP_K = 4096
