"""Serving and dialling gRPC, the same way for every service."""
