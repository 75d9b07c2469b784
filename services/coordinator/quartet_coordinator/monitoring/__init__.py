"""What shows a run to people: progress, trackers, alerts and the report."""
