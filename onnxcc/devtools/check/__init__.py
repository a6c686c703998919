"""Compares a compiled model with another runtime, and finds the cause of a difference."""
