"""Runs users' multi-turn environments, and turns their chats into rollouts."""
