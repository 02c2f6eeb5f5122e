"""A discrete block's density, site by site: its pairwise form if it has one, and conditionals in any case."""

from ppl.lowering.discrete.offers import (
    conditionals,
    current_choice,
    is_coupled,
    load_sites,
    offer,
    own_gain,
    settle,
    store_sites,
)
from ppl.lowering.discrete.pairs import pairwise
from ppl.modeling.graphs import Graph, Lattice
