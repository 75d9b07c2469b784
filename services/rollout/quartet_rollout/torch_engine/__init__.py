"""Continuous batching over a transformers model, on a CPU or CUDA."""
