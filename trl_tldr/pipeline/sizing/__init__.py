"""What a stage asks of a device, from the model's shape alone."""
