"""Losses, rewards and advantages: pure functions of tensors."""
