"""Ordinary differential equations. One attempted step is an expression, which a compiled loop repeats."""
