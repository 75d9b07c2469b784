"""Starts, leases and supervises a run's services."""
