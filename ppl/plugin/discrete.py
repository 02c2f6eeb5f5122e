"""A discrete block's density, site by site: its pairwise form if it has one, and conditionals in any case."""

from ppl.engine.target import Target
from ppl.lowering.discrete.conditionals import (
    Sites,
    commit_if,
    current_choice,
    is_coupled,
    load_sites,
    own_change,
    propose,
    sites_of,
    store_sites,
)
from ppl.lowering.discrete.forms import FormState, FormUpdate, Pairwise
from ppl.lowering.discrete.pairs import pairwise_form
from ppl.lowering.discrete.stencil.sweep import StencilSweep, stencil_sweep_of, sweep_stencil
from ppl.modeling.graphs import Graph, Lattice

__all__ = [
    "FormState",
    "FormUpdate",
    "Graph",
    "Lattice",
    "Pairwise",
    "Sites",
    "StencilSweep",
    "commit_if",
    "conditionals",
    "current_choice",
    "is_coupled",
    "load_sites",
    "own_change",
    "pairwise",
    "propose",
    "stencil",
    "store_sites",
    "sweep_stencil",
]


def pairwise(target: Target) -> Pairwise | None:
    """The density of a block of one field as tables, at the current values; None if it has no such form."""
    (part, *others) = target.parts
    return None if others or part.kind != "field" else pairwise_form(target.replica, part.name)


def conditionals(target: Target) -> Sites:
    """The sites of a field, or of a block of discrete priors, to keep in a kernel's state."""
    return sites_of(target.replica, target.names)


def stencil(target: Target, metropolis: bool, laziness: float) -> StencilSweep | None:
    """A sweep of a block of one field in vector code; None unless its energy repeats over a regular graph.

    It is the heat bath, or if `metropolis` it proposes another value and accepts that with `laziness` times
    Metropolis's probability. Under a function of totals, a field of more than two values always does the latter.
    """
    (part, *others) = target.parts
    if others or part.name not in target.replica.space.levels or target.replica.space.brief:
        return None
    return stencil_sweep_of(target.replica, part.name, metropolis, laziness, target.threads)
