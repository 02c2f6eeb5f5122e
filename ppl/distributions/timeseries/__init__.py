"""Distributions of whole series."""
