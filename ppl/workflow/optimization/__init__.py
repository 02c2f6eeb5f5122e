"""The most probable values: `optimize` and `anneal`."""
