"""Getting a run's services: at given addresses, as child processes, or on Ray."""
