"""Declaring a model: variables, graphs, named dimensions, and the `Model` that results."""

from ppl.distributions.directions import Circle, Sphere
from ppl.modeling.correlations import correlation, structure_factor
from ppl.modeling.declarations import derived, factor, prior
from ppl.modeling.draft import model
from ppl.modeling.fields import energy, field
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.joint import Model
from ppl.modeling.likelihoods import likelihood
from ppl.modeling.observations import between

__all__ = [
    "Circle",
    "Graph",
    "Lattice",
    "Model",
    "Sphere",
    "between",
    "correlation",
    "derived",
    "energy",
    "factor",
    "field",
    "likelihood",
    "model",
    "prior",
    "structure_factor",
]
