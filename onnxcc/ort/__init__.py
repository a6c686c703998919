"""All that imitates ONNX Runtime: its Python API, and the module that stands in for it."""
