"""Imports a language model's decoder as a step model, whose KV cache is updated in place."""
