"""Turns a config into live objects: checked inputs, and a session on loaded services."""
