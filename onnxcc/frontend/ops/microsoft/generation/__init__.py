"""Operators that hold a whole text generation: the model as subgraphs, and the search around it."""
