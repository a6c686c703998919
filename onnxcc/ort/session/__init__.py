"""ONNX Runtime's Python API, on compiled libraries."""
