"""What a stage works with: the run's models, data and rewards, and what its result depends on."""
