"""`onnxcc compile --tune`: finds the fastest schedules on the machine at hand."""
