"""Models and functions that score responses, for training and evaluation alike."""
