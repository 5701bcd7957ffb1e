"""Where weights come from and how they are held: loading, adapters, quantisation, roles and sharding."""
