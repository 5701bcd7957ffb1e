"""One forward pass for every trainer and device: the packed layout, its kernels, and the LM head."""
