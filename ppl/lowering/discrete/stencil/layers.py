"""What each site sees of the pieces of an energy: layers, each of which holds at most one element for each site."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Node, const, value_of
from ppl.lowering.discrete.stencil.cases import LONGEST_TABLE
from ppl.lowering.discrete.stencil.pieces import Irregular, Piece
from ppl.lowering.discrete.terms import levels_of
from ppl.modeling.graphs import Lattice
from ppl.native.memory import Array

MOST_LAYERS = 96
_NONE = 2**31 - 1  # The offset of an end that an element ignores.


class Neighbour(NamedTuple):
    """Site i reads `field` at `i + offsets[links[i]]`. A link of 0 stands for no neighbour."""

    field: Node
    links: Array


@dataclass(frozen=True, eq=False)
class Layer:
    """Site i, with the code v, gets `scale * weights[e] * table[row, case, v]`, where e is `elements[i]`.

    The case is the codes of its `neighbours`, as the digits of one number. The row is e if the table is `by_element`,
    and otherwise the site's class. A site that the layer does not reach has a row, or a weight, of zeros.
    """

    total: int  # 0 if it adds to the log-density, and otherwise the number of the total that it adds to.
    scale: Node
    table: Node
    neighbours: tuple[int, ...]  # These two index lists of the `Stencil`.
    classes: int | None
    elements: Array | None = None
    by_element: bool = False
    weights: Node | None = None

    @property
    def size(self) -> int:
        """How many rows of the table's last axis a site's class and case choose among."""
        return self.table.shape[1] * (1 if self.by_element else self.table.shape[0])

    @functools.cached_property
    def distinct_cases(self) -> tuple[Array, Array]:
        """An example of each kind of case, and each case's kind. A function of a sum of neighbours has few kinds.

        Cases are alike if their log-odds agree in every element, to far more digits than a float32 has.
        """
        kinds, examples = np.arange(self.table.shape[1]), list[int]()
        if not (self.by_element and self.table.constant and 2 < len(kinds) <= LONGEST_TABLE):
            return kinds, kinds
        if not np.isfinite(table := value_of(self.table)).all():
            return kinds, kinds
        odds = np.ascontiguousarray((table[..., 1:] - table[..., :1]).swapaxes(0, 1))
        tolerance = 2.0**-40 * np.abs(odds).max()

        def alike(a: int, b: int) -> bool:
            sample_then_all = (slice(None, None, len(table) // 31 + 1), slice(None))
            return all(np.abs(odds[a, rows] - odds[b, rows]).max() <= tolerance for rows in sample_then_all)

        for case in range(len(kinds)):
            kinds[case] = next((k for k, other in enumerate(examples) if alike(case, other)), len(examples))
            if kinds[case] == len(examples):
                examples.append(case)
        return np.array(examples), kinds


class _Plane(NamedTuple):
    """Elements whose ends lie at the same offsets from a site: slices of a lattice, or lists."""

    offsets: tuple[int, ...]
    sites: tuple[slice, ...] | Array
    size: int
    elements: Array | None = None
    shape: tuple[int, ...] = (-1,)  # In which `sites` indexes an array over the sites.

    def meets(self, other: "_Plane") -> bool:
        if isinstance(self.sites, tuple) and isinstance(other.sites, tuple):
            return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(self.sites, other.sites))
        more, fewer = sorted((self._listed(), other._listed()), key=len, reverse=True)
        return bool((more.take(np.searchsorted(more, fewer), mode="clip") == fewer).any())

    def _listed(self) -> Array:
        """Its sites, in ascending order."""
        return (
            np.arange(math.prod(self.shape)).reshape(self.shape)[self.sites].ravel()
            if isinstance(self.sites, tuple)
            else self.sites
        )


class Stencil:
    """The layers over the sites of one field. `offsets` is the table that the neighbours' links index."""

    def __init__(self, field: Node) -> None:
        self.field, self.n = field, field.size
        self.layers: list[Layer] = []
        self.neighbours: list[Neighbour] = []
        self.classes: list[Array] = []
        self.offsets = [0]
        self._order: dict[Node, int] = {}

    def radices(self, layer: Layer) -> list[int]:
        return [len(levels_of(self.neighbours[k].field)) for k in layer.neighbours]

    def add_conditionals(self, piece: Piece, total: int = 0) -> None:
        """Show each element to each of its sites in the field, as a function of that site's code."""
        for own in (k for k, end in enumerate(piece.ends) if end.source is self.field):
            others = [k for k in range(len(piece.ends)) if k != own]
            table = movement.view(piece.table, functools.partial(np.moveaxis, source=own + 1, destination=-1))
            table = movement.reshape(table, (table.shape[0], math.prod(table.shape[1:-1]), table.shape[-1]))
            self._add(piece, total, table, others, _planes(piece, [own], others))

    def add_sum(self, piece: Piece) -> None:
        """Give each element to the first of its sites, with all its ends as neighbours. The last axis has length 1."""
        ends, table = list(range(len(piece.ends))), piece.table
        table = movement.reshape(table, (table.shape[0], math.prod(table.shape[1:]), 1))
        self._add(piece, 0, table, ends, _planes(piece, ends, ends))

    def _add(
        self, piece: Piece, total: int, table: Node, others: Sequence[int], planes: Iterator[_Plane]
    ) -> None:
        if any(end.source.size != self.n for end in piece.ends):
            raise Irregular
        factors = sorted(piece.scale, key=lambda node: self._order.setdefault(node, len(self._order)))
        scale = functools.reduce(ops.multiply, factors, const(1.0))
        for group in self._disjoint(planes):
            neighbours = tuple(
                self._neighbour(piece.ends[end].source, [(plane, plane.offsets[k]) for plane in group])
                for k, end in enumerate(others)
            )
            self._merge(self._with_data(Layer(total, scale, table, neighbours, None), piece, group))

    def _disjoint(self, planes: Iterator[_Plane]) -> list[list[_Plane]]:
        """The planes in groups that share no site. The elements that wrap round join those that do not."""
        groups: list[list[_Plane]] = []
        for plane in sorted(planes, key=lambda plane: -plane.size):
            roomy = (group for group in groups if plane.size + sum(own.size for own in group) <= self.n)
            if found := next((group for group in roomy if not any(own.meets(plane) for own in group)), None):
                found.append(plane)
            elif len(groups) < MOST_LAYERS:
                groups.append([plane])
            else:
                raise Irregular
        return groups

    def _filled(self, values: Sequence[tuple[_Plane, Any]], empty: int, dtype: type) -> Array:
        array: Array = np.full(self.n, empty, dtype) if empty else np.zeros(self.n, dtype)
        for plane, value in values:
            array.reshape(plane.shape)[plane.sites] = value
        return array

    def _neighbour(self, field: Node, offsets: Sequence[tuple[_Plane, int]]) -> int:
        known = self.offsets
        known += [
            offset for offset in dict.fromkeys(o for _, o in offsets) if offset not in (*known[1:], _NONE)
        ]
        if len(known) > 254:  # Links are bytes, and the colouring adds two offsets.
            raise Irregular
        links = self._filled([(p, known.index(o, 1)) for p, o in offsets if o != _NONE], 0, np.uint8)
        return self.neighbour_number(field, links)

    def neighbour_number(self, field: Node, links: Array) -> int:
        """Its place in `neighbours`, to which it is added if it is new."""
        for k, other in enumerate(self.neighbours):
            if other.field is field and _equal(other.links, links):
                return k
        self.neighbours.append(Neighbour(field, links))
        return len(self.neighbours) - 1

    def _with_data(self, layer: Layer, piece: Piece, group: Sequence[_Plane]) -> Layer:
        """The layer with its classes, or with its elements, and with zeros for the sites that have none."""
        table, gaps = layer.table, sum(plane.size for plane in group) < self.n
        if piece.by_element or piece.weights:
            count = piece.weights.size if piece.weights else table.shape[0]
            elements = self._filled([(plane, plane.elements) for plane in group], count, np.int32)
            weights = piece.weights and _with_zeros(piece.weights)
            layer = replace(layer, elements=elements, weights=weights)
        if piece.by_element:
            return replace(layer, table=_with_zeros(table), by_element=True)
        if piece.classes is None and (piece.weights or not gaps):
            return layer
        own = [(plane, 0 if piece.classes is None else piece.classes[plane.elements]) for plane in group]
        classes, used = self._filled(own, table.shape[0], np.uint8), list[int]()
        for row in range(table.shape[0] + 1):  # Number those that occur from 0.
            if (members := classes == row).any():
                classes -= members * np.uint8(row - len(used))
                used.append(row)
        layer = replace(layer, table=movement.gather(_with_zeros(table), lambda places: places[used]))
        return layer if len(used) == 1 else replace(layer, classes=self.classes_number(classes))

    def classes_number(self, classes: Array) -> int:
        """Their place in `classes`, to which they are added if they are new."""
        for k, other in enumerate(self.classes):
            if _equal(other, classes):
                return k
        self.classes.append(classes)
        return len(self.classes) - 1

    def _merge(self, new: Layer) -> None:
        def outline(layer: Layer) -> tuple[Any, ...]:
            return layer.total, layer.scale, layer.neighbours, layer.classes, layer.table.shape

        for k, layer in enumerate(self.layers):
            if layer.elements is None and new.elements is None and outline(layer) == outline(new):
                self.layers[k] = replace(layer, table=ops.add(layer.table, new.table))
                return
        self.layers.append(new)
        if max(len(self.layers), len(self.neighbours)) > MOST_LAYERS:
            raise Irregular


def _equal(a: Array, b: Array) -> bool:
    return np.array_equal(a[:64], b[:64]) and np.array_equal(a, b)


def _with_zeros(node: Node) -> Node:
    return movement.concatenate([ops.to_float(node), const(np.zeros((1, *node.shape[1:])))])


def _planes(piece: Piece, anchors: Sequence[int], others: Sequence[int]) -> Iterator[_Plane]:
    """The elements, by the offsets of some ends from the first of the `anchors` that is a site."""
    if piece.sites is not None:
        own = functools.reduce(lambda a, b: np.where(a >= 0, a, b), [piece.sites[k] for k in anchors])
        yield from _listed_planes(own, [piece.sites[k] for k in others])
    elif not piece.ends[0].edge_ends:
        n = piece.ends[0].source.size
        yield _Plane((0,) * len(others), (slice(0, n),), n, shape=(n,))
    else:
        ends = [end.edge_ends for end in piece.ends if end.edge_ends]
        lattice, side = ends[0].graph, ends[anchors[0]].side
        for offset, plane in _edge_planes(lattice, side):
            yield plane._replace(offsets=tuple((ends[k].side - side) * offset for k in others))


def _listed_planes(own: Array, others: Sequence[Array]) -> Iterator[_Plane]:
    elements = np.flatnonzero(own >= 0).astype(np.int32)
    chosen = slice(None) if len(elements) == len(own) else elements
    offsets = [np.where(sites >= 0, sites - own, np.int32(_NONE))[chosen] for sites in others]
    if any(len(np.unique(row[:: len(row) // 997 + 1])) > min(128, 32 + len(row) // 16) for row in offsets):
        raise Irregular
    for _ in range(4 * MOST_LAYERS):
        if not len(elements):
            return
        example = tuple(int(row[len(row) // 2]) for row in offsets)
        alike = np.ones(len(elements), bool)
        for row, offset in zip(offsets, example):
            alike &= row == offset
        members = np.flatnonzero(alike)
        sites = own[elements[members]]
        if not (sites[1:] > sites[:-1]).all():  # A site that is met again waits for another plane.
            sites, first = np.unique(sites, return_index=True)
            alike[members], members = False, members[first]
            alike[members] = True
        yield _Plane(example, sites, len(sites), elements[members])
        left = np.flatnonzero(~alike)
        elements, offsets = elements[left], [row[left] for row in offsets]
    raise Irregular


def _edge_planes(lattice: Lattice, side: int) -> Iterator[tuple[int, _Plane]]:
    """The sites at one end of a lattice's edges, by the offset from the edge's first end to its second."""
    strides = np.cumprod([1, *lattice.shape[:0:-1]])[::-1]
    for step in lattice.steps:
        origins = lattice.origins(step)
        # Along each axis an edge stays inside or wraps round: these are the distances that it may go.
        ways = [
            {move % length, move % length - length} - {-length} if wraps else {move}
            for move, length, wraps in zip(step, lattice.shape, lattice.periodic)
        ]
        for moves in itertools.product(*map(sorted, ways)):
            first, second = (
                tuple(slice(max(-m, 0), max(length - max(m, 0), 0)) for m, length in zip(way, lattice.shape))
                for way in (moves, np.negative(moves))
            )
            present, offset = origins[first], int(strides @ moves)
            if present.size and present.all():
                yield offset, _Plane((), second if side else first, present.size, shape=lattice.shape)
            elif present.any():
                sites = np.arange(lattice.n).reshape(lattice.shape)[second if side else first][present]
                yield offset, _Plane((), sites, len(sites))
