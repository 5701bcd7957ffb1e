"""Memory and arithmetic of a recipe, from the model's shape alone."""
