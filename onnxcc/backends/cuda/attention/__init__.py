"""Flash attention on a GPU."""
