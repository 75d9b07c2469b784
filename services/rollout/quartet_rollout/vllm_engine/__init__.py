"""Sampling with vLLM."""

import os

# vLLM reads these on import. By default it reports usage, and finds its own address by opening a
# socket towards a public DNS server.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_LOOPBACK_IP", "127.0.0.1")
# Neither gRPC nor CUDA survives a fork.
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
