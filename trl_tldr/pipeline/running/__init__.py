"""Doing a recipe's stages, and using what they leave."""
