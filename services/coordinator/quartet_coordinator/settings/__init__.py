"""The config's tables, as pydantic models."""
