"""Recipes, stages and the run folder."""
