"""OpenRLHF's names for settings, and Quartet's."""

SETTINGS: dict[str, str] = {}
