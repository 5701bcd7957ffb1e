"""Conversations: what one is, the layouts that they come in, and their tokens."""
