"""A discrete block's density, site by site: its pairwise form if it has one, and conditionals in any case."""

# mypy: implicit-reexport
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
from ppl.modeling.graphs import Graph, Lattice


def pairwise(target: Target) -> Pairwise | None:
    """The density of a block of one field as tables, at the current values; None if it has no such form."""
    (part, *others) = target.parts
    return None if others or part.kind != "field" else pairwise_form(target.replica, part.name)


def conditionals(target: Target) -> Sites:
    """The sites of a field, or of a block of discrete priors, to keep in a kernel's state."""
    return sites_of(target.replica, target.names)
