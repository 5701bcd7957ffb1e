"""Sampling from trained policies, and the figures computed from the samples."""
