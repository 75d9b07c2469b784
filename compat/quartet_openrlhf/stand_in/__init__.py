"""What users' files import from `openrlhf.utils`."""
