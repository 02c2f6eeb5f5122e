"""Sums over a field's sites and edges: from count statistics if possible, else from slices of a lattice."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate, Deposit, Strided
from ppl.expressions.graph.node import Node, Shape, const, substitute, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.discrete.mismatches import Mismatches, Pairs
from ppl.lowering.discrete.products import Expansion, Product
from ppl.lowering.discrete.stencil.sums import stencil_sum
from ppl.lowering.discrete.stencil.totals import with_short_sums_unrolled
from ppl.lowering.discrete.terms import Reader, Slot, Term, levels_of
from ppl.lowering.space import Space
from ppl.modeling.graphs import Graph, Lattice
from ppl.native.memory import Array

MOST_COUNTED = 8
"""Values of a field, past which a pass for each is slower than arithmetic on all the sites."""
MOST_COUPLINGS = 3
"""Different couplings, such as +J and -J, whose edges are counted apart."""
FEWEST_UNROLLED = 2048
"""Short sums, from which unrolling them repays the time that it takes to compile."""


def with_counts(space: Space, nodes: Sequence[Node]) -> list[Node]:
    """The same expressions, with their sums over fields in a cheaper form."""
    for name in () if space.brief else space.levels:
        nodes = substitute(nodes, {}, _Counter(space, name).rewritten)
    return list(nodes)


class _Counter:
    def __init__(self, space: Space, name: str) -> None:
        raw, self.has_copies = space.raw[name], bool(space.model.fields[name].copies)
        self.space, self.raw, self.reader = space, raw, Reader([raw])
        self.expansion, self.q = Expansion(self.reader), len(levels_of(raw))

    def rewritten(self, node: Node) -> Node:
        if (
            not isinstance(node.op, Accumulate)
            or (node.shape and not self.has_copies)
            or not self.reader.moves(node)
        ):
            return node
        if node.shape:
            parts = movement.deposits_of(node)
            by_copy = [self._by_copy(part) for part in parts]
            found = [new or old for new, old in zip(by_copy, parts)]
            return movement.accumulate(node.shape, found, node.dtype) if any(by_copy) else node
        terms = sums.weighted_terms([node])
        cheaper = [self._cheaper(weighted.values) for weighted in terms]
        if not any(cheaper):
            return node
        total = sums.total(
            WeightedTerm(weighted.scale, new or weighted.values) for weighted, new in zip(terms, cheaper)
        )
        return total if node.dtype == "float" else ops.to_int(ops.rint(total))

    def _by_copy(self, part: Deposit) -> Deposit | None:
        """A sum over the last axes of an array whose first run over copies."""
        placement, values, _ = part
        if not isinstance(placement, Strided) or not self.reader.moves(values):
            return None
        strides = tuple(np.trim_zeros(placement.strides, "b"))
        shape = values.shape[: len(strides)]
        if (rows := math.prod(shape)) == values.size:
            return None
        found = self.space.model.cached(
            ("stencil sum", values, rows), lambda: stencil_sum(self.space, values, rows)
        )
        if found is None:
            return None
        found = found if values.dtype == "float" else ops.to_int(ops.rint(found))
        return Deposit(Strided(placement.offset, strides), movement.reshape(found, shape))

    def _cheaper(self, values: Node) -> Node | None:
        if not values.shape or not self.reader.moves(values):
            return None
        if found := self._by_stencil(values):
            return found
        constants: list[Node] = []
        products = self.expansion.products(WeightedTerm(const(1), values), constants) or []
        # Multiplied out, the square of a row's total has many more terms than it had.
        cheap = sum(product.term.size for product in products) <= 16 * max(n.size for n in walk([values]))
        counted = [self._counted(product) for product in products] if cheap else []
        if counted and all(counted):
            return add_all([*filter(None, counted), sums.total(sums.weighted_terms(constants))])
        if (found := self._by_slices(self.reader.term(values))) or values.size < FEWEST_UNROLLED:
            return found
        unrolled = with_short_sums_unrolled(self.reader, values)
        return None if unrolled is values else self._by_stencil(unrolled)

    def _by_stencil(self, values: Node) -> Node | None:
        return self.space.model.cached(("stencil sum", values), lambda: stencil_sum(self.space, values))

    def _counted(self, product: Product) -> Node | None:
        term = product.term
        if not _is_alike(term) or not term.ends:
            return None
        if len(term.ends) == 1 and (self.q > MOST_COUNTED or len(product.weights) > 1):
            return None
        if len(term.ends) == 2 and _by_mismatches(value_of(term.table())[..., 0]) is None:
            return None
        if len(couplings := np.unique(product.weights)) > MOST_COUPLINGS:
            return None
        totals = [
            ops.multiply(coupling, self._count(term, product.weights == coupling)) for coupling in couplings
        ]
        return ops.multiply(self.expansion.scale(product.scale), add_all(totals))

    def _count(self, term: Term, chosen: Array) -> Node:
        """The sum of the term's chosen elements."""
        pairs, sides = self._pairs([end[0] for end in term.ends or ()], term.shape, chosen)
        table = term.table()
        if len(sides) == 1:
            others = [Mismatches(pairs, sides[0], code)(self.raw) for code in range(self.q - 1)]
            counts = [ops.subtract(term.size, count) for count in others]
            counts.append(ops.subtract(term.size, add_all(counts)))
            entries = [movement.read(table, movement.Strided(code, ()), ()) for code in range(self.q)]
            return add_all([*map(ops.strong_multiply, counts, entries)])
        parts = _by_mismatches(value_of(table)[..., 0])
        assert parts is not None
        routines = [Mismatches(pairs), *(Mismatches(pairs, side, 0) for side in sides)]
        varying = [ops.multiply(part, count(self.raw)) for part, count in zip(parts[1:], routines) if part]
        return add_all([const(parts[0] * (term.size if chosen.all() else chosen.sum())), *varying])

    def _pairs(self, slots: Sequence[Slot], shape: Shape, chosen: Array) -> tuple[Pairs, list[int]]:
        """The pairs that one end or two run through, and which side each is. Equal ones are one object."""
        cached, sites = self.space.model.cached, self.raw.size
        ends = [slot.edge_ends for slot in slots if slot.edge_ends]
        if chosen.all() and len(ends) == len(slots) and ends[0].graph == ends[-1].graph:
            return cached(("pairs", ends[0].graph), lambda: _edges(ends[0].graph)), [end.side for end in ends]
        if len(slots) == 1 and slots[0].is_whole(shape):
            return cached(("pairs", sites), lambda: Pairs([(0, np.ones(sites, bool))])), [0]

        def listed() -> Pairs:
            u, v = (slot.positions(shape) for slot in (slots[0], slots[-1]))
            return (
                Pairs.from_list(u, v, sites) if chosen.all() else Pairs.from_list(u[chosen], v[chosen], sites)
            )

        key = (
            "pairs",
            *slots,
            shape,
            len(chosen),
            np.packbits(chosen).tobytes(),
        )  # Packing pads to whole bytes.
        return cached(key, listed), [0, 1][: len(slots)]

    def _by_slices(self, term: Term) -> Node | None:
        """A sum over edges, in which a lattice's ends are slices, and costly functions are looked up."""
        ends = [slot.edge_ends for slot in term.moving if slot.edge_ends and slot.source is self.raw]
        if not ends or len(ends) < len(term.moving) or len({end.graph for end in ends}) > 1:
            return None
        costly = any(isinstance(node.op, ops.Elementwise) and node.op.scalar for node in walk([term.formula]))
        table = term.table() if costly and _is_alike(term) and term.fixed and len(ends) == 2 else None

        def summed(values: dict[Slot, Node], shape: Shape) -> Node:
            if table is None:
                return movement.sum_over(movement.broadcast(term.at(values), shape))
            u, v = (values[slot] for slot in term.moving)
            return movement.sum_over(movement.take(table, ops.add(ops.multiply(u, self.q), v)))

        graph = ends[0].graph
        if not isinstance(graph, Lattice) or graph.kind not in ("square", "triangular"):
            return table and summed({slot: slot.node() for slot in term.moving}, term.shape)
        parts = []
        for region in _regions(graph):
            values = {}
            for slot in term.slots.values():
                if slot in term.moving and slot.edge_ends:
                    values[slot] = _sliced(self.raw, region.ends[slot.edge_ends.side])
                elif (array := slot.node()).shape:
                    block = movement.read(
                        array, movement.contiguous(region.block, region.first), region.block
                    )
                    values[slot] = _sliced(block, region.ends[0])
            parts.append(summed(values, values[term.moving[0]].shape))
        return add_all(parts)


def _is_alike(term: Term) -> bool:
    return not any(slot.node().shape for slot in term.slots.values() if slot not in term.moving)


def _sliced(node: Node, key: tuple[slice, ...]) -> Node:
    return movement.view(node, lambda array: array[key])


def _by_mismatches(table: Array) -> tuple[float, float, float, float] | None:
    """A table of pairs as a constant, plus multiples of: unequal codes, a first that is not 0, and a second."""
    if not np.isfinite(table).all():
        return None
    (a, b), (c, d) = table[:2, :2]
    if len(table) == 2:
        return a, ((b - a) + (c - d)) / 2, ((c - b) + (d - a)) / 2, ((b - c) + (d - a)) / 2
    return (a, b - a, 0, 0) if np.array_equal(table, np.where(np.eye(len(table)), a, b)) else None


class _Region(NamedTuple):
    """Edges of one direction that all wrap round the same axes."""

    step: tuple[int, ...]
    ends: tuple[tuple[slice, ...], ...]
    first: int  # The first edge of that direction,
    block: Shape  # and the shape that its edges have.


def _regions(lattice: Lattice) -> Iterator[_Region]:
    first = 0
    for step in lattice.steps:
        axes = list(zip(step, lattice.shape, lattice.periodic))
        block = tuple(side - move * (not wraps) for move, side, wraps in axes)
        ways = [
            [(slice(0, side - move), slice(move, side))] * (side > move)
            + [(slice(side - 1, side), slice(0, 1))] * (move and wraps)
            for move, side, wraps in axes
        ]
        yield from (_Region(step, tuple(zip(*way)), first, block) for way in itertools.product(*ways))
        first += math.prod(block)


def _edges(graph: Lattice | Graph) -> Pairs:
    if isinstance(graph, Graph) or graph.bonds:
        return Pairs.from_list(graph.edges[:, 0], graph.edges[:, 1], graph.n)

    def plane(region: _Region) -> tuple[int, Array]:
        start, end = (np.ravel_multi_index([part.start for part in key], graph.shape) for key in region.ends)
        present = np.zeros(graph.shape, bool)
        present[region.ends[0]] = graph.origins(region.step)[region.ends[0]]
        return int(end - start), present.ravel()

    return Pairs(map(plane, _regions(graph)))
