"""The CPU's schedule for `loop.attention`."""
