"""NumPy's spelling of the graph: `Tensor`, and the functions that work on it."""
