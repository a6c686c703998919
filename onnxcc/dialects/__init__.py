"""The IR: `graph`, `loop` and `kernel`, and the `scalar` ops that their regions share."""
