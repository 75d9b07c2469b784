"""Simulated CUDA devices, on a CPU. See the README two folders up."""
