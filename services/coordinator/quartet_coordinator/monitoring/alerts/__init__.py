"""Alerts that a run has gone wrong although nothing has failed."""
