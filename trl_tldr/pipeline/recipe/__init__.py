"""Recipe files and overrides, read and merged. Loads no torch."""
