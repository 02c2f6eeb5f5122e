"""The sites of a field and the edges between them: regular lattices and arbitrary graphs."""

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ppl.expressions.graph.data import as_array
from ppl.expressions.numpy_api.axes import Axes, Axis, axes_of, joined
from ppl.modeling.cells import CELLS, Bond, checked_bonds, sites_in_cell
from ppl.native.memory import Array

MAX_SITES = 2**31 - 1  # Samplers number sites with 32 bits.
GRIDS = ("square", "triangular", "honeycomb")
KINDS = (*GRIDS, *CELLS)


@dataclass(frozen=True, init=False, repr=False)
class Lattice:
    """A regular grid of cells, with sites numbered in C order. `periodic` is a bool, or one for each axis.

    The `kind` "square" has any number of dimensions. "triangular" adds the diagonal (i, j)-(i + 1, j + 1)
    to a plane grid. "honeycomb" is a brick wall: it keeps the edge (i, j)-(i + 1, j) only where i + j is even.
    A periodic side of 2 joins its sites twice, as a torus does; a side of 1 has no edges along it.

    "kagome", "lieb", "bcc", "fcc", "diamond" and "pyrochlore" repeat a primitive unit cell, `shape` times. So do
    `bonds` of your own: (a, b, offset) joins site a of each cell to site b of the cell that lies `offset` away.
    Where a cell has several sites, they lie along a further, last axis of the lattice's shape.
    """

    shape: tuple[int, ...]
    periodic: tuple[bool, ...]
    kind: str
    bonds: tuple[Bond, ...] = ()
    """Those of the unit cell. The kinds in GRIDS have none."""
    cell_size: int = 1

    def __init__(
        self,
        shape: int | Iterable[int],
        *,
        periodic: bool | Sequence[bool],
        kind: str = "square",
        bonds: Iterable[Any] | None = None,
    ) -> None:
        given = shape if isinstance(shape, Iterable) else (shape,)
        sides = tuple(_count(side, "Each side of a Lattice") for side in given)
        if not sides:
            raise ValueError("A Lattice needs at least one side, as in Lattice((32, 32), periodic=True).")
        wraps = np.asarray(periodic)
        if wraps.dtype != bool or wraps.shape not in ((), (len(sides),)):
            raise ValueError(
                f"periodic must be True or False, or one for each of {len(sides)} axes: got {periodic!r}."
            )
        wraps = wraps & (np.array(sides) > 1)
        if kind not in KINDS:
            raise ValueError(f"A Lattice's kind is one of {KINDS}: got {kind!r}. A 3-D 'square' is cubic.")
        if bonds is not None and kind != "square":
            raise ValueError(f"A {kind} Lattice has bonds of its own. Give kind= or bonds=, not both.")
        ndim = len(CELLS[kind][0][2]) if kind in CELLS else 2
        if kind != "square" and len(sides) != ndim:
            raise ValueError(
                f"A {kind} Lattice has {'two' if ndim == 2 else 'three'} sides: got shape {sides}."
            )
        if kind == "honeycomb" and np.any(wraps & (np.array(sides) % 2 == 1)):
            raise ValueError(f"The periodic sides of a honeycomb Lattice must be even: got shape {sides}.")
        cell = CELLS.get(kind, ()) if bonds is None else checked_bonds(bonds, len(sides))
        size = sites_in_cell(cell)
        _count(math.prod(sides) * size, "The number of sites of a Lattice")
        vars(self).update(
            shape=sides + (size,) * (size > 1), periodic=(*wraps.tolist(), *[False] * (size > 1)), kind=kind
        )
        if cell:
            vars(self).update(cell_size=size)
            self._join(kind if bonds is None else "custom", cell)

    def _join(self, kind: str, bonds: tuple[Bond, ...]) -> None:
        for a, b, offset in bonds:
            moves = zip(offset, self.cells, self.periodic)
            if a == b and all(move % side == 0 if wraps else move == 0 for move, side, wraps in moves):
                raise ValueError(
                    f"The offset {offset} goes all the way round a lattice with sides {self.cells}, and so joins "
                    "a site to itself. Use a larger lattice."
                )
        vars(self).update(kind=kind, bonds=bonds)

    def with_bonds(self, bonds: Iterable[Any]) -> "Lattice":
        """The same sites, joined by other offsets or bonds: the graph whose edges `x.pairs(offsets=bonds)` follows."""
        checked, other = checked_bonds(bonds, len(self.cells)), copy.copy(self)
        if sites_in_cell(checked) > self.cell_size:
            raise ValueError(
                f"A bond names site {sites_in_cell(checked) - 1}, but a cell has sites 0 to {self.cell_size - 1}."
            )
        if self.cell_size > 1 and not all(isinstance(list(bond)[-1], Iterable) for bond in bonds):
            raise ValueError(
                f"A cell of this lattice has {self.cell_size} sites, so an offset alone does not say which to "
                "join. Write (site, other site, offset)."
            )
        other._join("custom", checked)
        return other

    def __repr__(self) -> str:
        wraps = self.periodic[: len(self.cells)]
        kind = "" if self.kind == "square" else f", kind={self.kind!r}"
        kind = f", bonds={list(self.bonds)}" if self.kind == "custom" else kind
        return f"Lattice({self.cells}, periodic={wraps[0] if len(set(wraps)) == 1 else wraps}{kind})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("edges", "n_edges")}

    @property
    def cells(self) -> tuple[int, ...]:
        """How many unit cells lie along each axis."""
        return self.shape[:-1] if self.cell_size > 1 else self.shape

    @property
    def n(self) -> int:
        return math.prod(self.shape)

    @property
    def nodes(self) -> Sequence[Any]:
        return range(self.n)

    @property
    def weights(self) -> Array:
        return np.broadcast_to(1.0, self.n_edges)

    @property
    def steps(self) -> tuple[tuple[int, ...], ...]:
        """The directions of the edges: one along each axis, then a triangular lattice's diagonal; or the bonds'."""
        if self.bonds:
            return tuple(dict.fromkeys(map(self._step, self.bonds)))
        axes = tuple(map(tuple, np.eye(len(self.shape), dtype=int).tolist()))
        return (*axes, (1, 1)) if self.kind == "triangular" else axes

    def _step(self, bond: Bond) -> tuple[int, ...]:
        a, b, offset = bond
        return (*offset, b - a) if self.cell_size > 1 else offset

    def origins(self, step: tuple[int, ...]) -> Array:
        """Which sites have an edge in one of the `steps`, as booleans in the lattice's shape."""
        mask = np.ones(self.shape, bool)
        for axis, (move, wraps) in enumerate(zip(step, self.periodic)):
            if move and not wraps:
                np.moveaxis(mask, axis, 0)[slice(-move, None) if move > 0 else slice(-move)] = False
        if self.cell_size > 1:
            mask &= np.isin(
                range(self.cell_size), [bond[0] for bond in self.bonds if self._step(bond) == step]
            )
        if self.kind == "honeycomb" and step == (1, 0):
            mask[::2, 1::2] = mask[1::2, ::2] = False
        return mask

    @cached_property
    def n_edges(self) -> int:
        if self.bonds:
            return sum(int(np.count_nonzero(self.origins(step))) for step in self.steps)
        counts = [
            math.prod(side - move * (not wraps) for side, move, wraps in zip(self.shape, step, self.periodic))
            for step in self.steps
        ]
        if self.kind == "honeycomb":
            counts[0] = (counts[0] + 1) // 2
        return sum(counts)

    @cached_property
    def edges(self) -> Array:
        """Rows (site, site + step): by direction in the order of `steps`, then by site. Built on demand."""
        sites, axes = np.arange(self.n).reshape(self.shape), tuple(range(len(self.shape)))
        parts = []
        for step in self.steps:
            mask = self.origins(step)
            parts.append(np.stack([sites[mask], np.roll(sites, np.negative(step), axes)[mask]], axis=1))
        return _frozen(np.concatenate(parts))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Graph:
    """Sites 0, ..., n - 1 and their `edges`, a list of pairs, in the order given. A pair listed twice counts twice.

    `weights` has a number for each edge: `ICAR` reads them, and an energy must multiply by them itself. `nodes`
    has a label for each site.
    """

    n: int
    edges: Array
    weights: Array
    nodes: Sequence[Any]

    def __init__(
        self, n: int, edges: Any = (), *, weights: ArrayLike | None = None, nodes: Iterable[Any] | None = None
    ) -> None:
        n = _count(n, "The number of sites of a Graph")
        pairs = _checked_edges(n, edges)
        numbers = (
            np.broadcast_to(1.0, len(pairs))
            if weights is None
            else as_array(weights, "weights").astype(float)
        )
        if numbers.shape != (len(pairs),):
            raise ValueError(f"The Graph has {len(pairs)} edges, but weights of shape {numbers.shape}.")
        for row in np.flatnonzero(~np.isfinite(numbers))[:1]:
            raise ValueError(f"Edge {row} of the Graph has the weight {numbers[row]}, which is not finite.")
        labels = range(n) if nodes is None else tuple(nodes)
        if len(labels) != n:
            raise ValueError(f"The Graph has {n} sites, but {len(labels)} nodes to label them.")
        for row in np.flatnonzero(pairs[:, 0] == pairs[:, 1])[:1]:
            raise ValueError(
                f"Edge {row} of the Graph joins site {labels[pairs[row, 0]]!r} to itself. Write it instead as a "
                "term in the site's own value."
            )
        labels = range(n) if nodes is None or labels == tuple(range(n)) else labels
        vars(self).update(n=n, edges=_frozen(pairs), weights=_frozen(numbers), nodes=labels)

    @classmethod
    def from_networkx(cls, graph: Any, weight: str = "weight") -> "Graph":
        """Sites follow `graph.nodes` and edges `graph.edges`. An edge with no `weight` attribute weighs 1."""
        if graph.is_directed():
            raise ValueError("A field's edges have no direction: pass graph.to_undirected().")
        sites = {node: site for site, node in enumerate(graph.nodes)}
        edges = list(graph.edges(data=weight, default=1.0))
        pairs = [(sites[u], sites[v]) for u, v, _ in edges]
        return cls(len(sites), pairs, weights=[w for _, _, w in edges], nodes=sites)

    @classmethod
    def from_sparse(cls, matrix: Any) -> "Graph":
        """One edge (i, j), i < j, for each pair that a symmetric or triangular matrix joins, row by row."""
        from scipy import sparse

        if len(axes := axes_of(matrix)) == 2:
            joined(axes[:1], axes[1:], "The adjacency matrix")
        matrix = sparse.csr_array(matrix, dtype=np.float64)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"An adjacency matrix must be square: got shape {matrix.shape}.")
        if not np.isfinite(matrix.data).all():
            raise ValueError("The adjacency matrix has entries that are NaN or infinite.")
        for site in np.flatnonzero(matrix.diagonal())[:1]:
            raise ValueError(
                f"The adjacency matrix has {matrix[site, site]} on its diagonal, at row {site}. Edges join "
                "two different sites: clear the diagonal, and write it as a term in the sites' own values."
            )
        upper, lower = sparse.triu(matrix, format="csr"), sparse.triu(matrix.T, format="csr")
        if upper.count_nonzero() and lower.count_nonzero():
            for i, j in np.transpose((upper != lower).nonzero())[:1].tolist():
                raise ValueError(
                    f"The adjacency matrix has {matrix[i, j]} at {i, j} but {matrix[j, i]} at {j, i}. "
                    "Pass a symmetric or triangular matrix, such as (A + A.T) / 2."
                )
        half = upper if upper.count_nonzero() else lower
        half.sum_duplicates()
        half.eliminate_zeros()
        return cls(matrix.shape[0], np.stack(half.tocoo().coords, axis=1), weights=half.data)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    @property
    def n_edges(self) -> int:
        return len(self.edges)

    @property
    def labelled_axes(self) -> Axes:
        return () if isinstance(self.nodes, range) else (Axis(None, list(self.nodes)),)

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha1(self.edges.tobytes() + self.weights.tobytes()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self._digest, self.nodes) == (other._digest, other.nodes)

    def __hash__(self) -> int:
        return hash((self.n, self._digest))

    def __repr__(self) -> str:
        return f"Graph({self.n} sites, {self.n_edges} edges, {self._digest[:8]})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, edges=_frozen(state["edges"]), weights=_frozen(state["weights"]))


def repeated(graph: Lattice | Graph, count: int) -> Graph:
    """Copies of a graph with no edges between them. Sites and edges are numbered copy by copy."""
    _count(count * graph.n, "The number of sites in all copies")
    edges = graph.edges + graph.n * np.arange(count)[:, None, None]
    weights = np.tile(graph.weights, count) if isinstance(graph, Graph) else None
    return Graph(count * graph.n, edges.reshape(-1, 2), weights=weights)


def _count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= MAX_SITES:
        raise ValueError(f"{what} must be an integer from 1 to {MAX_SITES:,}: got {value!r}.")
    return int(value)


def _checked_edges(n: int, edges: Any) -> Array:
    pairs = np.asarray(edges if hasattr(edges, "__array__") else list(edges))
    if pairs.size == 0:
        return np.zeros((0, 2), np.int64)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iuf":
        raise ValueError(
            f"A Graph's edges are pairs of site numbers, of shape (edges, 2): got {pairs.dtype} of shape "
            f"{pairs.shape}. Pass weights apart, and use Graph.from_networkx for sites with names."
        )
    for row in np.flatnonzero(~((pairs >= 0) & (pairs < n) & (pairs == np.floor(pairs))).all(axis=1))[:1]:
        raise ValueError(f"Edge {row} of the Graph is {pairs[row].tolist()}, but its sites are 0 to {n - 1}.")
    return np.array(pairs, np.int64, order="C")


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array
