"""Users' reward functions: what they can take, and how they are called."""
