"""Loads and checks a config, and generates its reference."""
