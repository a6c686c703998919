"""Language models: from an exported decoder to generated text."""
