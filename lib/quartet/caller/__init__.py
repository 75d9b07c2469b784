"""`quartet.train`, and the link over which a run uses what stays in the caller's process."""
