"""The processors and platforms that onnxcc generates code for, as data."""
