"""The run folder: its checkpoints, journal and provenance."""
