"""All that is particular to TRL. Quartet reaches it only through an entry point."""
