"""The page of `onnxcc explore`: what became of a model, as one file for a browser."""
