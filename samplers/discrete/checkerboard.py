"""A checkerboard schedule, to update a lattice 32 sites at a time, in place, whatever its kind, sides and boundaries.

A visit takes 64 bytes of the flat array as 32 lanes of two sites each, and updates those of one colour: at
most one in a lane, and never two neighbours. Its pattern lists the flat offsets at which they have
neighbours, each with a weight for each lane, zero where there is none. With equal couplings, a few patterns
serve the whole lattice.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ppl.plugin import Array, inline
from ppl.plugin.discrete import Lattice
from ppl.plugin.lowlevel import simd

LANES = 32


@dataclass(frozen=True)
class Checkerboard:
    starts: Array  # (visits,) the site in lane 0
    patterns: Array  # (visits,)
    colours: Array  # (colours + 1,) where the visits of each colour begin
    first: Array  # (patterns + 1,) where the entries of each pattern begin
    units: Array  # (patterns, LANES) 1 to update a lane's low byte, 256 its high byte, and 0 neither
    offsets: Array  # (entries,)
    weights: Array  # (entries, LANES)

    @property
    def owners(self) -> Array:
        """The pattern of each entry."""
        return np.repeat(np.arange(len(self.units)), np.diff(self.first))

    def reaches_outside(self, n: int) -> Array:
        """For each visit, whether any of its loads passes an end of the array."""
        low, high = np.zeros((2, len(self.units)), np.int64)
        np.minimum.at(low, self.owners, self.offsets)
        np.maximum.at(high, self.owners, self.offsets)
        return (self.starts + low[self.patterns] < 0) | (self.starts + high[self.patterns] + 2 * LANES > n)

    def sums(self, entries: Array) -> Array:
        """Add up rows, one for each entry, by pattern."""
        sums = np.zeros(self.units.shape)
        filled = np.diff(self.first) > 0
        sums[filled] = np.add.reduceat(entries, self.first[:-1][filled])
        return sums


@inline
def load_pairs(codes: int, start: int, n: int, careful: bool) -> simd.Vector:
    """The 64 sites from `start`, two to a lane. If `careful`, those outside the field read as zero."""
    if not careful or 0 <= start <= n - 2 * LANES:
        return simd.load(codes + start, np.uint16, LANES)
    return simd.reinterpret(simd.load_masked(codes, start, n), np.uint16)


@inline
def store_pairs(codes: int, start: int, n: int, pairs: simd.Vector) -> None:
    if start <= n - 2 * LANES:
        simd.store(codes + start, pairs)
    else:
        simd.store_masked(codes, start, n, pairs)


def checkerboard_of(lattice: Lattice, weights: Array) -> Checkerboard:
    """The schedule for a weight on each edge, or for one that they share."""
    return _shared(lattice, float(weights[0])) if len(weights) == 1 else _build(lattice, weights)


@functools.lru_cache(4)
def _shared(lattice: Lattice, weight: float) -> Checkerboard:
    return _build(lattice, np.array([weight]))


def _build(lattice: Lattice, weights: Array) -> Checkerboard:
    alike = len(weights) == 1
    colour = _colouring(lattice).ravel()
    even, odd = colour[:-1:2], colour[1::2]
    odd += (odd == even) * (colour.max() + 1)  # Two sites of a lane can meet across the end of a row.
    members = [_pack(colour == shade) for shade in range(colour.max() + 1)]
    visits = [np.flatnonzero(member[0] | member[1]) for member in members]
    blocks = np.concatenate(visits)
    low, high = columns = list(np.concatenate([m[:, visit] for m, visit in zip(members, visits)], axis=1))
    offsets, couplings = [], []
    for offset, plane in _planes(lattice, None if alike else weights):
        present = _pack(plane != 0)
        offsets.append(offset)
        columns.append(present[0, blocks] & low | present[1, blocks] & high)
        if not alike:
            pairs = _padded(plane).reshape(-1, LANES, 2)[blocks[columns[-1] != 0]]
            couplings.append(np.where(_unpack(high[columns[-1] != 0]), pairs[..., 1], pairs[..., 0]))
    masks = np.stack(columns, axis=1)
    masks, patterns = _distinct(masks) if alike else (masks, np.arange(len(masks)))
    owner, column = np.nonzero(masks[:, 2:])
    lanes = _unpack(masks[owner, 2 + column]) * (weights[0] if alike else 1.0)
    for index, coupling in enumerate(couplings):
        lanes[column == index] *= coupling
    return Checkerboard(
        starts=blocks * 2 * LANES,
        patterns=patterns,
        colours=np.cumsum([0, *map(len, visits)]),
        first=np.searchsorted(owner, np.arange(len(masks) + 1)),
        units=_unpack(masks[:, 0]) + np.int16(256) * _unpack(masks[:, 1]),
        offsets=np.array(offsets, np.int64)[column],
        weights=lanes,
    )


def _colouring(lattice: Lattice) -> Array:
    """A colour for each site that no neighbour shares. An odd periodic side needs a third."""
    lines = [(np.arange(side) % 2).astype(np.uint8) for side in lattice.shape]
    for line, wraps in zip(lines, lattice.periodic):
        if wraps and len(line) % 2:
            line[-1] = 2
    if lattice.kind == "triangular":
        return np.add.outer(3 * lines[0], lines[1])
    count = max(2, *(int(line.max()) + 1 for line in lines))
    total: Array = functools.reduce(np.add.outer, lines)
    return total % 3 if count == 3 else total & 1


def _planes(lattice: Lattice, weights: Array | None) -> Iterator[tuple[int, Array]]:
    """Flat offsets, each with the weight of the edge (or just True) that leaves each site by it."""
    strides = np.cumprod([1, *lattice.shape[:0:-1]])[::-1]
    done = 0
    for step in lattice.steps:
        edges = origins = lattice.origins(step)
        if weights is not None:
            count = int(origins.sum())
            edges = np.zeros(lattice.shape)
            edges[origins] = weights[done : done + count]
            done += count
        # Along each axis, an edge stays inside or wraps round: (the sites it leaves, how far it goes).
        ways = [
            [(slice(-1), 1), (slice(-1, None), 1 - side)] if move else [(slice(None), 0)]
            for move, side in zip(step, lattice.shape)
        ]
        for way in itertools.product(*ways):
            region, moves = zip(*way)
            if edges[region].any():
                plane, offset = np.zeros_like(edges), int(strides @ moves)
                plane[region] = edges[region]
                yield offset, plane
                yield -offset, np.roll(plane.ravel(), offset)


def _padded(plane: Array) -> Array:
    return np.concatenate([plane.ravel(), np.zeros(-plane.size % (2 * LANES), plane.dtype)])


def _pack(plane: Array) -> Array:
    """Booleans as bits: a row for the even sites and one for the odd, with a word for each 64 sites."""
    pairs = _padded(plane).view("<u2")
    return np.stack([np.packbits((pairs & unit) != 0, bitorder="little").view("<u4") for unit in (1, 256)])


def _unpack(words: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")
    return bits.reshape(-1, LANES).astype(bool)


def _distinct(rows: Array) -> tuple[Array, Array]:
    """`np.unique(rows, axis=0, return_inverse=True)`, many times faster."""
    order = np.lexsort(rows.T)
    ranked = rows[order]
    new = np.concatenate([[True], (ranked[1:] != ranked[:-1]).any(axis=1)])
    inverse = np.empty(len(rows), np.int64)
    inverse[order] = np.cumsum(new) - 1
    return ranked[new], inverse
