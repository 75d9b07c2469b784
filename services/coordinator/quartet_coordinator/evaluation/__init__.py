"""Benchmark suites, and the metrics that choose the best checkpoint."""
