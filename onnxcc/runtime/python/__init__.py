"""The run-time half of the `python` provider: strings, maps and image files, in plain NumPy."""
