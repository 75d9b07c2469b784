"""Starting services on this machine."""
