"""Divides the graph among the providers, and copies values between their devices."""
