"""A task, and the episodes that a policy makes of it."""
