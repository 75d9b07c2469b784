"""The coordinator: the run, its loop, and the `quartet` command. It never imports torch."""
