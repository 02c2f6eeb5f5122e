"""Summing finite discrete variables out of a model, by variable elimination, and drawing them back."""
