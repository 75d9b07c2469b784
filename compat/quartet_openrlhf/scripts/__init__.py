"""From a launch script to a config."""
