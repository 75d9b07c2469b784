"""All that is particular to verl. Quartet reaches it only through an entry point."""
