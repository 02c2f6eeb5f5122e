"""The pairwise form by site and by run of edges, for the moves that graph on any graph."""

from collections.abc import Iterator

import numpy as np

from ppl.plugin import Array, Pairwise, Workspace, inline, jit
from ppl.plugin.discrete import FormState, Graph, Lattice
from ppl.plugin.lowlevel import address, pointer

LONGEST_RUN = 64  # A bit for each edge of a run fits in a word.


def oriented(form: Pairwise) -> Array:
    """`tables[side, own value, other value]`. Sides 2k and 2k + 1 see layer k from an edge's two ends."""
    return np.stack([form.tables, form.tables.transpose(0, 2, 1)], axis=1).reshape(-1, form.q, form.q).copy()


class Adjacency(Workspace):
    """Site i's edges are `first[i]` to `first[i + 1]`, each with its other end, its weight and its side."""

    form: FormState
    first: Array
    others: Array
    weights: Array
    sides: Array
    tables: Array  # By side.
    scaled: Array  # The same times their strengths, after `scale_tables`.


def edges_by_site(form: Pairwise) -> dict[str, Array]:
    """The arrays of an `Adjacency` that all replicas share."""
    graph = form.graph
    layers, edges = np.nonzero(np.broadcast_to(form.weights, (len(form.weights), graph.n_edges)))
    ends = graph.edges[edges]
    order = np.argsort(ends.ravel(), kind="stable")
    return {
        "first": np.append(0, np.cumsum(np.bincount(ends.ravel(), minlength=graph.n))).astype(np.uint64),
        "others": ends.ravel()[order ^ 1].astype(np.uint32),
        "weights": form.weights[layers, edges % max(form.weights.shape[1], 1)][order // 2],
        "sides": (2 * layers[order // 2] + order % 2).astype(np.uint32),
        "tables": oriented(form),
    }


def edge_runs(graph: Lattice | Graph) -> Array:
    """Rows (u, v, e, length): edge e + k joins u + k to v + k. A lattice needs a few for each of its rows."""
    runs, done = [], 0
    for u, v in _ends(graph):
        breaks = np.ones(len(u), bool)
        breaks[1:] = (np.diff(u) != 1) | (np.diff(v) != 1)
        breaks[::LONGEST_RUN] = True
        heads = np.flatnonzero(breaks)
        runs.append(np.stack([u[heads], v[heads], done + heads, np.diff(heads, append=len(u))], axis=1))
        done += len(u)
    return np.concatenate(runs)


def _ends(graph: Lattice | Graph) -> Iterator[tuple[Array, Array]]:
    if isinstance(graph, Graph):
        yield graph.edges[:, 0], graph.edges[:, 1]
        return
    sites = np.arange(graph.n, dtype=np.int32).reshape(graph.shape)
    for step in graph.steps:
        origins = graph.origins(step)
        yield sites[origins], np.roll(sites, np.negative(step), tuple(range(sites.ndim)))[origins]


@inline
def row(table: Array, index: int) -> Array:
    """A pointer to a row of a table that has a single one if all are alike."""
    start: Array = pointer(
        address(table) + np.int64(index) * (len(table) > 1) * 8 * table.shape[1], np.float64
    )
    return start


@jit
def is_flat(site: Array) -> bool:
    """Whether the site terms favour no value anywhere."""
    for i in range(site.shape[0]):
        for value in range(1, site.shape[1]):
            if site[i, value] != site[i, 0]:
                return False
    return True


@jit
def scale_tables(graph: Adjacency) -> None:
    """Fold the strengths into `graph.scaled`. At strength zero, a forbidden pair is allowed."""
    size = graph.tables.shape[1] ** 2
    tables, scaled = pointer(address(graph.tables), np.float64), pointer(address(graph.scaled), np.float64)
    for side in range(len(graph.tables)):
        strength = graph.form.strengths[side // 2]
        for place in range(side * size, (side + 1) * size):
            scaled[place] = strength * tables[place] if strength != 0 else 0.0


@inline
def local_terms(graph: Adjacency, x: Array, i: int, value: int, skip: int) -> float:
    """Site i's own term and those of its edges, but for any to site `skip`, if it took a value."""
    total: float = row(graph.form.site, i)[value]
    for edge in range(graph.first[np.uint64(i)], graph.first[np.uint64(i + 1)]):
        other = graph.others[edge]
        if other != skip:
            total += graph.weights[edge] * graph.scaled[graph.sides[edge], np.uint64(value), x[other]]
    return total


@inline
def score(form: FormState, i: int, value: int) -> float:
    """What a site's value adds to the total."""
    return float(row(form.scores, i)[value]) if len(form.scores) else 0.0


@jit
def total_score(form: FormState, x: Array, n: int) -> float:
    total = 0.0
    for i in range(n if len(form.scores) else 0):
        total += score(form, i, x[i])
    return total


@inline
def penalty(form: FormState, total: float) -> float:
    return float(form.penalty[int(total)] if form.counted else form.penalty[0] * total * total)
