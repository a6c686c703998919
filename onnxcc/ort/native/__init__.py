"""`libonnxruntime`: ONNX Runtime's C API, for programs in any language. The C is in `c/`."""
