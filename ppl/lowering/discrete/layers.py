"""Terms in two sites, gathered into as few layers as possible on one graph: the field's own if it can be."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph.node import Node, const, value_of
from ppl.lowering.discrete.products import Product, Scale, SitePart
from ppl.lowering.discrete.terms import Slot, step_to
from ppl.modeling.graphs import Graph, Lattice
from ppl.native.memory import Array

MOST_TABLES = 16
"""In one term; and four times as many in all. With more, general conditionals are quicker than layers."""
SPINS = np.array([[1.0, -1.0], [-1.0, 1.0]])


class Layer(NamedTuple):
    scale: Scale
    table: Array
    weights: Array


class _Bonds(NamedTuple):
    """Pairs of sites with a weight each, or one for all. `ends` is None for the edges of the field's graph."""

    ends: Array | None
    weights: Array


class Layers:
    """Add the products of each scale, then `place` them. What proves to be in one site goes to `site_parts`."""

    def __init__(self, raw: Node, graph: Lattice | Graph) -> None:
        self.raw, self.graph = raw, graph
        self.site_parts: dict[Scale, list[SitePart]] = defaultdict(list)
        self._bonds: dict[tuple[Scale, bytes], list[_Bonds]] = defaultdict(list)

    def add(self, scale: Scale, products: Sequence[Product]) -> bool:
        """False if some product does not fit in layers."""
        parts = [(*self._oriented(product), product.weights) for product in products]
        first = _normalised(parts[0][1])[0]
        plain = first.shape[2] == 1 and np.array_equal(first, first.swapaxes(0, 1))
        plain = plain and all(np.array_equal(_normalised(tables)[0], first) for _, tables, _ in parts)
        for ends, tables, weights in parts:
            if not plain and len(tables) == 2 and np.isfinite(tables).all():
                tables = self._as_spins(scale, ends, tables, weights)
            with np.errstate(invalid="ignore"):
                if not np.isfinite(tables).all():  # The signs go where they say what is forbidden.
                    signs = np.sign(weights[:1] if (weights * weights[0] > 0).all() else weights)
                    tables, weights = np.where(signs == 0, 0, tables * signs), np.abs(weights)
            if not (tables < np.inf).all() or not np.isfinite(weights).all():
                return False
            if not self._add_tables(scale, ends, tables, weights):
                return False
        return len(self._bonds) <= 4 * MOST_TABLES

    def _oriented(self, product: Product) -> tuple[Array | None, Array]:
        term = product.term
        assert term.ends
        (u, *_), (v, *_) = term.ends
        tables = value_of(term.table())
        if u.edge_ends and v.edge_ends and u.edge_ends.graph == v.edge_ends.graph == self.graph:
            return None, tables.swapaxes(0, 1) if u.edge_ends.side else tables
        return np.stack([u.positions(term.shape), v.positions(term.shape)]), tables

    def _listed(self, ends: Array | None) -> Array:
        return self.graph.edges.T if ends is None else ends

    def _add_sites(self, scale: Scale, sites: Array, tables: Array) -> None:
        self.site_parts[scale].append((const(tables), Slot(self.raw, (step_to(sites),)), sites.shape))

    def _as_spins(self, scale: Scale, ends: Array | None, tables: Array, weights: Array) -> Array:
        """Any table of two values is a multiple of SPINS plus a term at each end."""
        (a, b), (c, d) = tables
        for side, field in enumerate([(c - b) + (d - a), (b - c) + (d - a)]):
            if field.any():
                self._add_sites(scale, self._listed(ends)[side], np.outer([0, 0.5], field * weights))
        return np.asarray(SPINS[..., None] * ((a - b) + (d - c)) / 4)

    def _add_tables(self, scale: Scale, ends: Array | None, tables: Array, weights: Array) -> bool:
        tables, sizes = _normalised(tables)
        weights, left = weights * sizes, sizes != 0
        for _ in range(MOST_TABLES):
            if not left.any():
                break
            table = tables[..., np.argmax(left)]
            alike = (tables == table[..., None]).all((0, 1))
            self._add_bonds(scale, table, _Bonds(ends, weights * alike))
            left &= ~alike
        return not left.any()

    def _add_bonds(self, scale: Scale, table: Array, bonds: _Bonds) -> None:
        ends, weights = bonds
        if ends is not None and (loops := ends[0] == ends[1]).any():
            weights = np.broadcast_to(weights, loops.shape)
            if (used := loops & (weights != 0)).any():
                self._add_sites(scale, ends[0, used], np.outer(table.diagonal(), weights[used]))
            ends, weights = ends[:, ~loops], weights[~loops]
        if weights.any():
            self._bonds[scale, (table + 0.0).tobytes()].append(_Bonds(ends, weights))

    def place(self, q: int) -> tuple[Lattice | Graph, list[Layer]]:
        graph, tables = self.graph, [np.frombuffer(data).reshape(q, q) for _, data in self._bonds]
        placed = self._on_own_graph(tables)
        if placed is None:
            graph, placed = self._on_new_graph()
        layers: list[Layer] = []
        for (scale, _), table, (forward, backward) in zip(self._bonds, tables, placed):
            if np.array_equal(table, table.T):
                forward, backward = forward + backward, np.zeros(1)
            for layer in (Layer(scale, table, forward), Layer(scale, table.T, backward)):
                if layer.weights.any():
                    _merge(layers, layer)
        return graph, layers

    def _on_own_graph(self, tables: Sequence[Array]) -> list[list[Array]] | None:
        """For each table, the weights of the edges that run its way and of those that run against it."""
        placed = []
        for table, group in zip(tables, self._bonds.values()):
            both = [sum((weights for ends, weights in group if ends is None), np.zeros(1)), np.zeros(1)]
            if listed := [bonds for bonds in group if bonds.ends is not None]:
                if not isinstance(self.graph, Lattice):
                    return None
                # Each costs a pass over the lattice, so a loop of many small terms is taken as one.
                listed = listed if len(listed) <= MOST_TABLES else [_Bonds(*self._joined(listed))]
                if (found := _on_lattice(self.graph, listed, np.array_equal(table, table.T))) is None:
                    return None
                both = [both[0] + found[0], found[1]]
            placed.append(both)
        return placed

    def _on_new_graph(self) -> tuple[Graph, list[list[Array]]]:
        n, groups = self.graph.n, [self._joined(group) for group in self._bonds.values()]
        names = [ends.min(0).astype(np.int64) * n + ends.max(0) for ends, _ in groups]
        edges, numbers = np.unique(np.concatenate(names), return_inverse=True)
        placed = []
        for (ends, weights), own in zip(groups, np.split(numbers, np.cumsum([*map(len, names)]))):
            ways = (ends[0] < ends[1], ends[0] > ends[1])
            placed.append([np.bincount(own[way], weights[way], len(edges)) for way in ways])
        return Graph(n, np.stack(np.divmod(edges, n), axis=1)), placed

    def _joined(self, group: Sequence[_Bonds]) -> tuple[Array, Array]:
        ends = [self._listed(bonds.ends) for bonds in group]
        weights = [np.broadcast_to(bonds.weights, own.shape[1]) for bonds, own in zip(group, ends)]
        return np.concatenate(ends, axis=1), np.concatenate(weights)


def _normalised(tables: Array) -> tuple[Array, Array]:
    """Tables (on the last axis) over their largest entries, so that multiples of one table are equal."""
    finite = np.isfinite(tables)
    flat = np.where(finite, tables, 0).reshape(-1, tables.shape[2])
    sizes = np.take_along_axis(flat, np.abs(flat).argmax(0)[None], 0)[0]
    sizes = np.where(finite.all((0, 1)), sizes, np.where(sizes == 0, 1, np.abs(sizes)))
    return tables / np.where(sizes == 0, 1, sizes), sizes


def _on_lattice(lattice: Lattice, listed: Sequence[_Bonds], symmetric: bool) -> list[Array] | None:
    """The weights of the lattice's edges, forward and backward, if every pair is one of them."""
    pending = [
        (ends, w, np.broadcast_to(w != 0, ends.shape[1]).copy()) for ends, w in listed if ends is not None
    ]
    directions, counts = [], []
    for origins, ahead in _neighbours(lattice):
        both = [np.zeros(1), np.zeros(1)]
        for (ends, weights, left), way in itertools.product(pending, (0, 1)):
            here = left & (ahead[ends[way]] == ends[1 - way])
            left &= ~here
            if here.any():
                own = _by_origin(ends[way][here], weights if len(weights) == 1 else weights[here], origins)
                both[way * (not symmetric)] = both[way * (not symmetric)] + own
        directions.append(both)
        counts.append(int(np.count_nonzero(origins)))
    if any(left.any() for _, _, left in pending):
        return None
    found = []
    for planes in zip(*directions):
        alike = all(len(plane) == 1 and plane[0] == planes[0][0] for plane in planes)
        found.append(planes[0] if alike else np.concatenate([*map(np.broadcast_to, planes, counts)]))
    return found


def _by_origin(starts: Array, weights: Array, origins: Array) -> Array:
    """The weights of one direction's edges; or just one, if each edge is met once and with the same."""
    met = np.zeros_like(origins)
    met[starts] = True
    if len(weights) == 1 and len(starts) == np.count_nonzero(met) == np.count_nonzero(origins):
        return weights
    return np.asarray(np.bincount(starts, np.broadcast_to(weights, starts.shape), origins.size)[origins])


def _neighbours(lattice: Lattice) -> Iterator[tuple[Array, Array]]:
    """For each direction, which sites have an edge, and the site it leads to (or -1)."""
    sites = np.arange(lattice.n, dtype=np.int32).reshape(lattice.shape)
    for step in lattice.steps:
        origins, ahead = lattice.origins(step), np.roll(sites, np.negative(step), tuple(range(sites.ndim)))
        ahead[~origins] = -1
        yield origins.ravel(), ahead.ravel()


def _shortened(weights: Array) -> Array:
    return weights[:1].copy() if (weights == weights[0]).all() else weights


def _merge(layers: list[Layer], new: Layer) -> None:
    scale, table, weights = new.scale, new.table, _shortened(new.weights)
    if len(weights) == 1:
        table, weights = table * weights, np.ones(1)
    for index, layer in enumerate(layers):
        if layer.scale == scale and np.array_equal(layer.weights, weights):
            layers[index] = Layer(scale, layer.table + table, weights)
            return
    layers.append(Layer(scale, table, weights))
