"""Pooling as a separable filter."""
