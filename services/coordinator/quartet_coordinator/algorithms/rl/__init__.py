"""The algorithms that estimate advantages, one in each file."""
