"""Colouring sites so that no two neighbours share a colour. The sites of one colour can then be updated at once.

Each site in turn takes the first colour that no earlier neighbour has (greedy colouring). That needs no knowledge of
the lattice: it finds the checkerboard where there is one, four colours for diagonal neighbours, and a further colour
along the seam of an odd periodic side.
"""

import numpy as np

from ppl.native.jit import entry
from ppl.native.memory import Array

U = np.uint64  # An unsigned index spares Numba's test for a negative one.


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


def colour_sites(links: Array, offsets: Array) -> Array:
    """The same for a lattice, with no list. Site i has the neighbours `i + offsets[links[:, i]]`.

    An offset of 0 stands for no neighbour. If i has the neighbour j, then j must have the neighbour i.
    There may be at most 254 colours.
    """
    colours = np.full(links.shape[1], 255, np.uint8)
    _first_fit(links, offsets, colours, np.full(256, -1))
    return colours


@entry
def _first_fit(links: Array, offsets: Array, colours: Array, taken_at: Array) -> None:
    for i in range(colours.size):
        for k in range(len(links)):
            taken_at[colours[U(i + offsets[links[k, i]])]] = i
        colour = 0
        while taken_at[colour] == i:
            colour += 1
        colours[i] = colour
