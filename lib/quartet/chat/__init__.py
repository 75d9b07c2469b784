"""Conversations, and the text and token ids that a chat template makes of them."""
