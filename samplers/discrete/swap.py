"""Kawasaki's move (Phys. Rev. 145, 224, 1966): two sites swap their values."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, State, Stream, Target, Workspace, below, inline
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.acceptance import HEAT_BATH, METROPOLIS, accepts, byte_buffer, random_bytes
from ppl.samplers.discrete.local import local_sweep
from ppl.samplers.discrete.moves import Move, MoveSampler, MoveState, Structure, Unsuitable
from ppl.samplers.discrete.neighbours import Adjacency, local_terms, penalty, scale_tables, score, total_score

PINNING = 20.0
"""A value whose site term is this far below the site's best is as good as forbidden there."""


class _Swaps(MoveState, Workspace):
    graph: Adjacency
    edges: Array  # The pairs that may swap, or none if any two sites may.
    reach: int  # Any two means two within one stretch of this many sites, such as a copy of the field.
    conserve: bool
    noise: Array


@dataclass(frozen=True)
class Swap(MoveSampler):
    """An iteration proposes one swap for each site: between any two, or only between `neighbours`.

    Given an `init` and no term in the field's total, each value keeps the count that it starts with: the draws
    are conditional on those counts. Otherwise other moves join in, and the draws follow the model. `conserve`
    overrides that choice.
    """

    neighbours: bool = False
    conserve: bool | None = None

    def moves(self, block: Structure) -> list[Move]:
        form, x = block.form, block.position
        conserve = (
            block.target.has_init and not form.has_total if self.conserve is None else bool(self.conserve)
        )
        if conserve and not block.target.has_init:
            raise Unsuitable(
                "swaps keep the count of each value, so they need an init that has the counts you want. "
                "For the model's own law, use Swap(conserve=False)."
            )
        allowed = form.site >= form.site.max(1, keepdims=True) - PINNING
        free = allowed.sum(1) > 1
        # Single-site moves get round a pinned site, unless the counts or a total must be kept.
        passable = free if len(free) > 1 and (conserve or form.has_total) else np.ones(form.graph.n, bool)
        # Each copy keeps its own counts. Only a total over all of them calls for swaps between copies.
        field = block.target.replica.space.model.fields[block.target.names[0]]
        reach = x.size if form.has_total and not conserve else field.graph.n
        edges = np.array(form.graph.edges if self.neighbours else np.zeros((0, 2), np.int64))
        edges = edges[edges[:, 0] // reach == edges[:, 1] // reach]
        if self.neighbours and not _is_connected(edges, np.broadcast_to(passable, x.size), reach):
            raise Unsuitable(
                "its edges do not join all its sites, or do so only through sites that are pinned to one value, "
                "so swaps of neighbours cannot reach all states. Use Swap(neighbours=False)."
            )
        state = _Swaps(
            position=x,
            graph=block.adjacency,
            edges=edges,
            reach=reach,
            conserve=conserve,
            noise=byte_buffer(x.size),
        )
        if conserve:
            uneven = np.diff(np.isfinite(form.site[free]), axis=0).any()
            constrained = uneven or np.isinf(form.tables).any()
            return [Move("swaps at fixed counts", sweep_swaps, state, _doubt if constrained else None)]
        return [Move("swaps", sweep_swaps, state), local_sweep(block, HEAT_BATH)]


def _is_connected(edges: Array, among: Array, reach: int) -> bool:
    """Whether the edges between the sites of a mask join all those in each stretch of `reach` sites."""
    from scipy import sparse

    edges = edges[among[edges].all(1)]
    matrix = sparse.coo_array((np.ones(len(edges)), edges.T), (among.size, among.size))
    return bool(
        len(np.unique(sparse.csgraph.connected_components(matrix, directed=False)[1][among]))
        <= among.reshape(-1, reach).any(1).sum()
    )


def _doubt(targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
    warnings.warn(
        f"{targets[0].names[0]!r} has hard constraints, which may keep swaps from reaching all the states that have "
        "the counts of its start. Chains with one start would still agree. To tell, start each chain from another "
        "arrangement of those counts. Or fix the counts by a ppl.factor, and use the default sampler.",
        SamplingWarning,
        stacklevel=2,
    )
    return {}


@inline
def _pair_terms(graph: Adjacency, x: Array, i: int, j: int) -> float:
    return local_terms(graph, x, i, x[i], -1) + local_terms(graph, x, j, x[j], i)


def sweep_swaps(state: _Swaps, target: Target, rng: Stream) -> int:
    x, n = pointer(address(state.position), np.uint8), target.dim
    graph, form, q = state.graph, state.graph.form, state.graph.tables.shape[1]
    scale_tables(graph)
    total, noise, state.log_density_change = total_score(form, x, n), random_bytes(state.noise, rng), 0.0
    for attempt in range(n):
        if len(state.edges):
            edge = below(rng, len(state.edges))
            i, j = state.edges[edge, 0], state.edges[edge, 1]
        else:
            i, j = below(rng, n), below(rng, state.reach)
            j += 0 if state.reach == n else i - i % state.reach
        a, b = int(np.int64(x[i])), int(np.int64(x[j]))
        c, d = b, a
        if not state.conserve and below(rng, 2):  # Other pairs keep a total too, as 0 + 2 = 1 + 1.
            c, d = below(rng, q), below(rng, q)
        if i == j or (a == c and b == d):
            continue
        after = total + (score(form, i, c) - score(form, i, a)) + (score(form, j, d) - score(form, j, b))
        before = _pair_terms(graph, x, i, j) + penalty(form, total)
        x[i], x[j] = c, d
        change = _pair_terms(graph, x, i, j) + penalty(form, after) - before
        if accepts(METROPOLIS, change, noise[attempt], rng):
            total = after
            state.log_density_change += change
        else:
            x[i], x[j] = a, b
    return OK
