"""Wolff's move (Phys. Rev. Lett. 62, 361, 1989): grow one cluster from a random site, and reflect it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.plugin import (
    OK,
    Array,
    State,
    Stream,
    Target,
    Workspace,
    below,
    inline,
    metropolis,
    random_bits,
    stopped,
)
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.acceptance import BOND, accepts
from ppl.samplers.discrete.clusters import embed_edge, require_clusters
from ppl.samplers.discrete.moves import Move, MoveSampler, MoveState, Structure
from ppl.samplers.discrete.neighbours import Adjacency, is_flat, row, scale_tables
from ppl.samplers.settings import require_count


class _Growth(Workspace):
    graph: Adjacency
    reflections: Array  # A row for each.
    symmetric: bool  # Whether they all leave the pair terms as they are.
    members: Array
    outside: Array  # 1 for each site that is not in the cluster.


class _Wolff(MoveState):
    growth: _Growth
    clusters: int  # In an iteration.
    adaptive: bool
    tuned: int = 0  # Iterations of warm-up, with their mean numbers of sites visited and of clusters.
    mean_sites: float = 0.0
    mean_clusters: float = 0.0


@dataclass(frozen=True)
class Wolff(MoveSampler):
    """An iteration grows `clusters` clusters, or at random one more, since a fixed number can be periodic.

    By default warm-up finds how many cover the field once, and fixes that. To stop when they have covered
    it would favour large clusters, and bias the draws.
    """

    clusters: int | None = None

    def __post_init__(self) -> None:
        if self.clusters is not None:
            require_count(self, "clusters")

    def bytes_per_element(self, is_field: bool) -> int:
        return 76

    def moves(self, block: Structure) -> list[Move]:
        require_clusters(block)
        tables, n, values = block.form.tables, block.position.size, np.arange(block.form.q)
        reflections = (values[:, None] - values) % len(values)
        growth = _Growth(
            graph=block.adjacency,
            reflections=reflections.astype(np.uint8),
            # Two neighbouring reflections generate them all.
            symmetric=all(np.array_equal(tables, tables[:, r][..., r]) for r in reflections[:2]),
            members=np.zeros(n + 1, np.uint32),
            outside=np.ones(n, np.uint8),
        )
        state = _Wolff(
            position=block.position, growth=growth, clusters=self.clusters or 1, adaptive=not self.clusters
        )
        return [Move("Wolff", flip_clusters, state, _summary)]


def _summary(targets: Sequence[Target], states: Sequence[State]) -> dict[str, Array]:
    return {"clusters": np.array([state.clusters for state in states])}


@inline
def _flip_cluster(growth: _Growth, x: Array, in_field: bool, rng: Stream) -> int:
    """Grow a cluster, reflect it if the Metropolis rule accepts its field, and return its size."""
    graph, members, outside, q = growth.graph, growth.members, growth.outside, len(growth.reflections)
    first, others, weights, sides = graph.first, graph.others, graph.weights, graph.sides
    tables, site = graph.scaled, graph.form.site
    members[0] = below(rng, outside.size)
    shift = 1 if q <= 2 else 2 * np.int64(x[members[0]]) + 1 + below(rng, q - 1)  # To any value but its own.
    reflection = pointer(address(growth.reflections) + shift % q * q, np.uint8)
    outside[members[0]] = 0
    done, size, field, noise = np.uint64(0), np.uint64(1), 0.0, np.uint64(0)
    while done < size:
        i = members[done]
        done += np.uint64(1)
        own, begin, end = x[i], first[i], first[np.uint64(i + 1)]
        for edge in range(begin, end):
            noise = noise >> np.uint64(8) if (edge - begin) & np.uint64(7) else random_bits(rng)
            other = others[edge]
            cost = weights[edge] / 2 * embed_edge(tables, sides[edge], own, x[other], reflection)[0]
            joins = np.uint8(accepts(BOND, cost, int(np.uint8(noise)), rng)) & outside[other]
            members[size] = other
            outside[other] ^= joins
            size += np.uint64(joins)
        if in_field:
            field += row(site, i)[reflection[own]] - row(site, i)[own]
            for edge in range(begin, end):
                field += (
                    weights[edge] / 2 * embed_edge(tables, sides[edge], own, x[others[edge]], reflection)[1]
                )
    accepted = field >= 0 or metropolis(field, rng)[0]
    for member in range(size):
        i = members[member]
        outside[i] = 1
        if accepted:
            x[i] = reflection[x[i]]
    return int(np.int64(size))


def flip_clusters(state: _Wolff, target: Target, rng: Stream) -> int:
    x, growth = pointer(address(state.position), np.uint8), state.growth
    scale_tables(growth.graph)
    in_field = not (growth.symmetric and is_flat(growth.graph.form.site))
    learning, extra = target.tune and state.adaptive, below(rng, 2)
    count = visited = 0
    while True:
        if visited >= target.dim if learning else count >= state.clusters:
            if not extra:
                break
            extra = 0
        visited += _flip_cluster(growth, x, in_field, rng)
        count += 1
        if stopped(target):
            return OK
    if learning:  # These averages soon forget the start, where clusters may be of quite another size.
        state.tuned += 1
        weight = 8 / (state.tuned + 7)
        state.mean_sites += weight * (visited - state.mean_sites)
        state.mean_clusters += weight * (count - state.mean_clusters)
        state.clusters = max(1, int(target.dim * state.mean_clusters / state.mean_sites))
    return OK
