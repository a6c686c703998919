"""Python's side of a GPU: the launcher on CuPy, and tensors that stay on the device."""
