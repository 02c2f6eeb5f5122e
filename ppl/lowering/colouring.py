"""Colouring the sites of a graph, so that those of one colour can be updated together."""

import numpy as np

from ppl.native.jit import entry
from ppl.native.memory import Array


def greedy_colouring(first: Array, others: Array) -> Array:
    """Give each site in turn the lowest colour that none of its neighbours, `others[first[i]:first[i + 1]]`, has."""
    colours = np.full(len(first) - 1, -1)
    _colour(first.astype(np.int64), others.astype(np.int64), colours, np.full(len(first), -1))
    return colours


@entry
def _colour(first: Array, others: Array, colours: Array, taken_at: Array) -> None:
    for site in range(colours.size):
        for other in others[first[site] : first[site + 1]]:
            taken_at[colours[other]] = site  # A site with no colour yet marks the last, spare place.
        colour = 0
        while taken_at[colour] == site:
            colour += 1
        colours[site] = colour
