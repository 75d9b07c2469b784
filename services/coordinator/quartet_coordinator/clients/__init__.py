"""The coordinator's side of each service's contract."""
