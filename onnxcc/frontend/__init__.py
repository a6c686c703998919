"""From an ONNX file to the `graph` dialect."""
