"""Prompts: reading, tokenising and ordering them."""
