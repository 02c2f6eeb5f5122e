"""Samplers that move along a path of densities, from a reference to the posterior."""
