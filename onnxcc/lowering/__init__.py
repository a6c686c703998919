"""From `graph` to `kernel`: partitioning, fusion, the memory plan and the host program."""
