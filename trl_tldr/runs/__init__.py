"""What a run leaves on disk, and reading it. Nothing here loads torch."""
