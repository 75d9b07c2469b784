"""The translation of an OpenRLHF launch script into a config."""
