"""Distributions of correlated vectors and matrices."""
