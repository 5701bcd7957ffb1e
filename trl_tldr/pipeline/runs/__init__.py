"""A run: its folder, doing its stages, and using what it holds."""
