"""The `python` provider's half that runs: strings, maps and image files, in plain NumPy."""
