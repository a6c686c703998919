"""Turns each partition's tensor ops into buffers and the kernels that fill them."""
