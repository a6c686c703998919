"""Measures models: where a run's time goes, how long it takes, and what the machine allows."""
