"""Clients of the scorers: reward services over gRPC or HTTP, and LLM judges."""
