"""What the commands do with a model: check, explore, inspect, profile and step through it."""
