"""Unit cells. A bond (a, b, offset) joins site a of each cell to site b of the cell that lies `offset` away."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

Bond: TypeAlias = tuple[int, int, tuple[int, ...]]


def _corner_sharing(ndim: int) -> tuple[Bond, ...]:
    """Simplices that share corners. Site 0 is at the cell's origin, and site k halfway along its k-th vector."""
    corners = np.eye(ndim + 1, dtype=int)[:, 1:]
    pairs = list(itertools.combinations(range(ndim + 1), 2))
    inside = [(a, b, (0,) * ndim) for a, b in pairs]
    return (*inside, *((b, a, tuple((corners[b] - corners[a]).tolist())) for a, b in pairs))


def _one_site(*offsets: tuple[int, ...]) -> tuple[Bond, ...]:
    return tuple((0, 0, offset) for offset in offsets)


_AXES = (1, 0, 0), (0, 1, 0), (0, 0, 1)
CELLS: dict[str, tuple[Bond, ...]] = {
    "kagome": _corner_sharing(2),
    "lieb": ((0, 1, (0, 0)), (0, 2, (0, 0)), (1, 0, (1, 0)), (2, 0, (0, 1))),
    "bcc": _one_site(*_AXES, (1, 1, 1)),
    "fcc": _one_site(*_AXES, (1, -1, 0), (1, 0, -1), (0, 1, -1)),
    "diamond": tuple((1, 0, offset) for offset in ((0, 0, 0), *_AXES)),
    "pyrochlore": _corner_sharing(3),
}
"""The nearest-neighbour bonds of each named primitive cell."""


def checked_bonds(given: Any, ndim: int) -> tuple[Bond, ...]:
    """Bonds from a user's list. Where a cell has one site, an offset alone is a bond."""
    bonds = [_bond(entry, ndim) for entry in given] if isinstance(given, Iterable) else []
    if not bonds:
        raise ValueError(f"Expected a list of bonds or offsets, such as [{(1,) * ndim}], not {given!r}.")
    for k, (a, b, offset) in enumerate(bonds):
        if a == b and not any(offset):
            raise ValueError(f"The bond {bonds[k]} joins a site to itself.")
        if bonds[k] in bonds[:k] or (b, a, tuple(-move for move in offset)) in bonds[:k]:
            raise ValueError(
                f"The bond {bonds[k]} is listed twice, perhaps once from each end. List it once."
            )
    return tuple(bonds)


def _bond(entry: Any, ndim: int) -> Bond:
    parts = list(entry) if isinstance(entry, Iterable) else [entry]
    a, b, offset = parts if len(parts) == 3 and isinstance(parts[2], Iterable) else (0, 0, parts)
    whole = all(isinstance(number, int | np.integer) for number in (a, b, *offset))
    if not whole or len(offset) != ndim or min(a, b) < 0:
        raise ValueError(
            f"On this lattice an offset is {ndim} integers, and a bond is (site, other site, offset), with the "
            f"sites of a cell numbered from 0: got {entry!r}."
        )
    return int(a), int(b), tuple(map(int, offset))


def sites_in_cell(bonds: Iterable[Bond]) -> int:
    return 1 + max((max(a, b) for a, b, _ in bonds), default=0)
