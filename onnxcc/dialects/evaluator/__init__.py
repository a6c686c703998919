"""Runs `graph` IR in NumPy. It folds constants and is the oracle for passes.

It is never how a compiled model runs.
"""
