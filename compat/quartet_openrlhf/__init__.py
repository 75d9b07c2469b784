"""What OpenRLHF's users bring along. Nothing else in Quartet imports this."""
