"""The algorithms that learn from examples, one in each file."""
