"""Colouring sites so that no two neighbours share a colour. The sites of one colour can then be updated at once.

Each site in turn takes the first colour that no earlier neighbour has (greedy colouring). That needs no knowledge of
the lattice: it finds the checkerboard where there is one, four colours for diagonal neighbours, and a further colour
along the seam of an odd periodic side.
"""

import numpy as np

from ppl.native.jit import entry
from ppl.native.memory import Array

U = np.uint64  # An unsigned index spares Numba's test for a negative one.
_NONE, _NO_LINKS = np.zeros(0, np.int64), np.zeros((0, 0), np.uint8)


def greedy_colouring(first: Array, others: Array) -> Array:
    """Give each site in turn the lowest colour that none of its neighbours, `others[first[i]:first[i + 1]]`, has."""
    colours = np.full(len(first) - 1, -1)
    _first_fit(
        first.astype(np.int64), others.astype(np.int64), _NO_LINKS, _NONE, colours, np.full(len(first), -1)
    )
    return colours


def colour_sites(links: Array, offsets: Array) -> Array:
    """The same for a lattice, with no list. Site i has the neighbours `i + offsets[links[:, i]]`.

    An offset of 0 stands for no neighbour. If i has the neighbour j, then j must have the neighbour i.
    There may be at most 254 colours.
    """
    colours = np.full(links.shape[1], 255, np.uint8)
    _first_fit(_NONE, _NONE, links, offsets, colours, np.full(256, -1))
    return colours


def colour_by_rows(links: Array, offsets: Array, length: int) -> Array:
    """As `colour_sites`, with few colours in each row of `length` sites: rows that touch have none in common."""
    rows = np.arange(links.shape[1]) // length
    count, inside, pairs = int(rows[-1]) + 1, links.copy(), []
    for own in inside:
        others = (np.arange(len(own)) + offsets[own]) // length
        keys = (rows * count + others)[rows != others]
        pairs.append(keys[np.diff(keys, prepend=-1) != 0])
        own[rows != others] = 0
    touching, others = np.divmod(np.unique(np.concatenate(pairs)), count)
    of_rows = greedy_colouring(np.searchsorted(touching, np.arange(count + 1)), others)
    within = colour_sites(inside, offsets)
    return np.asarray(of_rows[rows] * (int(within.max()) + 1) + within)


@entry
def _first_fit(
    first: Array, others: Array, links: Array, offsets: Array, colours: Array, taken_at: Array
) -> None:
    """The neighbours are given in either form. One with no colour yet marks the last, spare place of `taken_at`."""
    for i in range(colours.size):
        if first.size:
            for other in others[first[i] : first[i + 1]]:
                taken_at[colours[other]] = i
        for k in range(len(links)):
            taken_at[colours[U(i + offsets[links[k, i]])]] = i
        colour = 0
        while taken_at[colour] == i:
            colour += 1
        colours[i] = colour
