"""One HTML page from saved results. Nothing here loads a model."""
