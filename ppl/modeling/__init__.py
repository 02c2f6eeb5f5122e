"""Declaring a model: variables, graphs, named dimensions, and the `Model` that results."""

from ppl.modeling.declarations import derived, energy, factor, field, likelihood, model, prior
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.joint import Model

__all__ = [
    "Graph",
    "Lattice",
    "Model",
    "derived",
    "energy",
    "factor",
    "field",
    "likelihood",
    "model",
    "prior",
]
