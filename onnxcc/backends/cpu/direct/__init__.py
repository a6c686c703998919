"""Direct convolution, whose vectors run along the pixels and not along the filters."""
