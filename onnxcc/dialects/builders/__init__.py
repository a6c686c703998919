"""Small embedded languages that write IR: `tensors`, `scalars` and `kernels`."""
