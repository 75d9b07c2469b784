"""Support for OpenRLHF's scripts, files and checkpoints. Nothing else in Quartet imports this."""
