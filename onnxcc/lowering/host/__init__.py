"""The host program, which reads sizes, finds memory and launches the kernels."""
