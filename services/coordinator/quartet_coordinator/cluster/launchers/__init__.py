"""The two ways to start a service: as a child process, or on Ray."""
