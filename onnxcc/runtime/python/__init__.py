"""The run-time half of the `python` provider: text processing and image files, in plain NumPy."""
