"""A discrete block's density, site by site: its pairwise form if it has one, and conditionals in any case."""

from ppl.plugin.sites.offers import (
    conditionals,
    current_choice,
    is_coupled,
    load_sites,
    offer,
    own_gain,
    settle,
    store_sites,
)
from ppl.plugin.sites.pairs import pairwise

__all__ = [
    "conditionals",
    "current_choice",
    "is_coupled",
    "load_sites",
    "offer",
    "own_gain",
    "pairwise",
    "settle",
    "store_sites",
]
