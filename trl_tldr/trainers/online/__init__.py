"""Online RL: one loop, in `loop.py`, and the parts beside it."""
