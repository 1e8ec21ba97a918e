"""What a fit means: whether its estimates exist, and how sure they are. Written once, for every backend."""
