"""Stands in for the package `onnxruntime`, in this process and in those that it starts."""
