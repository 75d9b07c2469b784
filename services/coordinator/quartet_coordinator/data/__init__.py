"""Data: reading, tokenising, storing and ordering it."""
