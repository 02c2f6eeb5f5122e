"""Counting the pairs of a field's sites that differ, or the sites that differ from a value, 64 at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Read
from ppl.expressions.graph.node import Node, const, evaluate, is_coded
from ppl.expressions.graph.routines import Routine, compiled
from ppl.native import simd
from ppl.native.jit import inline
from ppl.native.memory import Array, Floats, address_of, pointer

WINDOW = 64
_FILLED = np.repeat(np.arange(256, dtype=np.uint8), WINDOW)  # A window of each code.


class Pairs:
    """Pairs of sites, from planes (a flat offset, and which sites have a partner there) and from a list.

    A row of `windows` is (u, v, bits): bit k says whether u + k and v + k are a pair.
    """

    def __init__(self, planes: Iterable[tuple[int, Array]], listed: Array | None = None) -> None:
        windows, singles = [np.zeros((0, 3), np.int64)], [] if listed is None else [listed]
        for offset, present in planes:
            low, high = max(-offset, 0), present.size - max(offset, 0)
            whole = (high - low) // WINDOW * WINDOW
            starts, flags = np.arange(low, low + whole, WINDOW), present[low : low + whole]
            if whole:  # The last window overlaps the one before, so that no load passes the end.
                last = np.r_[np.zeros(low + whole - high + WINDOW, bool), present[low + whole : high]]
                starts, flags = np.append(starts, high - WINDOW), np.append(flags, last)
            bits = np.packbits(flags, bitorder="little").view("<i8")
            windows.append(np.stack([starts, starts + offset, bits], axis=1)[bits != 0])
            left = np.flatnonzero(present[: present.size * (not whole)])
            singles.append(np.stack([left, left + offset], axis=1))
        self.windows = np.concatenate(windows)
        self.singles = np.concatenate([np.zeros((0, 2), np.int32), *singles], dtype=np.int32)

    @classmethod
    def from_list(cls, u: Array, v: Array, sites: int) -> "Pairs":
        """Offsets that are common, as np.roll and slices make them, become planes."""
        offsets, left = v - u, np.ones(len(u), bool)
        sample = offsets[:: len(u) // 997 + 1]
        common, counts = np.unique(sample, return_counts=True)

        def planes() -> Iterator[tuple[int, Array]]:
            for offset in common[counts * len(u) >= len(sample) * max(sites / 8, len(u) / 32)]:
                own, present = offsets == offset, np.zeros(sites, bool)
                present[u[own]] = True
                if np.count_nonzero(present) == np.count_nonzero(own):  # A plane cannot count a pair twice.
                    left[own] = False
                    yield int(offset), present

        found = list(planes())
        return cls(found, np.stack([u[left], v[left]], axis=1))

    def listed(self) -> Array:
        bits = np.unpackbits(self.windows[:, 2:].copy().view(np.uint8), axis=1, bitorder="little")
        rows, shifts = np.nonzero(bits)
        return np.concatenate([self.singles, self.windows[rows, :2] + shifts[:, None]])


@dataclass(frozen=True)
class Mismatches(Routine):
    """How many pairs have unequal codes; or, given a `code`, how many have another one on that `side`."""

    pairs: Pairs
    side: int = 0
    code: int = -1
    start: int = 0  # Where the field begins in the argument.
    reads_codes = True

    def __call__(self, codes: Node) -> Node:
        """Only an Input itself reaches a routine as bytes. For other arrays this is the plain sum."""
        start = self.start
        if isinstance(codes.op, Read) and movement.is_contiguous(codes.op.placement, codes.shape):
            start, codes = start + codes.op.placement.offset, codes.args[0]
        if is_coded(codes):
            return Node(replace(self, start=start), (codes,), (), "int")
        return replace(self, start=start)._plainly(codes)

    def _plainly(self, codes: Node) -> Node:
        ends = [movement.take(codes, const(sites + self.start)) for sites in self.pairs.listed().T]
        other = ends[1 - self.side] if self.code < 0 else self.code
        return movement.sum_over(ops.not_equal(ends[self.side], other))

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return self(args[0])

    def evaluate(self, node: Node, *values: Any) -> Array:
        return evaluate([self._plainly(node.args[0])], {node.args[0]: values[0]}, batched=True)[0]

    def address(self, node: Node) -> int:
        return compiled(_count_mismatches)

    def sizes(self, node: Node) -> tuple[int, ...]:
        windows, singles = self.pairs.windows, self.pairs.singles
        filled = 0 if self.code < 0 else address_of(_FILLED) + WINDOW * self.code
        return (
            self.start,
            self.side,
            filled,
            address_of(windows),
            len(windows),
            address_of(singles),
            len(singles),
        )


@inline
def _unequal(first: int, second: int, bits: int) -> int:
    """Among the 64 bytes at two addresses, how many differ where `bits` has a 1."""
    equal = simd.load(first, np.uint8, WINDOW) == simd.load(second, np.uint8, WINDOW)
    return int(simd.count_ones(bits & ~simd.bits(equal)))


def _count_mismatches(
    out: Floats,
    argument: int,
    start: int,
    side: int,
    filled: int,
    windows_at: int,
    n_windows: int,
    singles_at: int,
    n_singles: int,
) -> int:
    codes, windows, singles = argument + start, pointer(windows_at, np.int64), pointer(singles_at, np.int32)
    x, count = pointer(codes, np.uint8), 0
    if filled:
        for k in range(n_windows):
            count += _unequal(codes + windows[3 * k + side], filled, windows[3 * k + 2])
        for k in range(n_singles):
            count += x[singles[2 * k + side]] != pointer(filled, np.uint8)[0]
    else:
        for k in range(n_windows):
            count += _unequal(codes + windows[3 * k], codes + windows[3 * k + 1], windows[3 * k + 2])
        for k in range(n_singles):
            count += x[singles[2 * k]] != x[singles[2 * k + 1]]
    out[0] = count
    return 0
