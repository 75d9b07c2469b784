"""Warm starts: a process is forked from a template, which has already imported its libraries.

A template never serves a run itself, so nothing passes from one run to the next.
"""
