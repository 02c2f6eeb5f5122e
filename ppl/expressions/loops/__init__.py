"""Loops with a traced body, such as `scan`."""
