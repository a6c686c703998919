"""Rewrites of the `graph` dialect that hold for every provider."""
