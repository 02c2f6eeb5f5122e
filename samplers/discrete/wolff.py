"""Wolff's move (Phys. Rev. Lett. 62, 361, 1989): grow one cluster from a random site, and reflect it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import OK, Pairwise, State, Stream, Target, below, inline, random_bits, stopped, uniform
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.chances import BOND, happens
from ppl.samplers.discrete.clusters import require_clusters, split
from ppl.samplers.discrete.moves import Move, PairwiseSampler
from ppl.samplers.discrete.neighbours import adjacency, is_flat, row, scale_tables


@dataclass(frozen=True)
class Wolff(PairwiseSampler):
    """An iteration grows `clusters` clusters, or at random one more, since a fixed number can be periodic.

    By default warm-up finds how many cover the field once, and fixes that. To stop when they have covered
    it would favour large clusters, and bias the draws.
    """

    clusters: int | None = None

    def __post_init__(self) -> None:
        if self.clusters is not None and not (
            isinstance(self.clusters, int | np.integer) and self.clusters > 0
        ):
            raise ValueError(f"Wolff's clusters must be a positive integer or None: got {self.clusters!r}.")

    def moves(self, form: Pairwise) -> list[Move]:
        require_clusters(form)
        n, values = form.graph.n, np.arange(form.q)
        mirrors = (values[:, None] - values) % form.q
        work = adjacency(form) | {
            "mirrors": mirrors.astype(np.uint8),
            # Two neighbouring reflections generate them all.
            "tilted": any(not np.array_equal(form.tables, form.tables[:, m][..., m]) for m in mirrors[:2]),
            "clusters": self.clusters or 0,
            "members": np.zeros(n + 1, np.uint32),
            "outside": np.ones(n, np.uint8),
        }
        return [Move("Wolff", flip_clusters, work)]

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        counts = [self.clusters or int(state["chain"]["clusters"]) for state in states]
        return super().report(targets, states) | {"clusters": np.array(counts)}


@inline
def _flip_cluster(work: Any, x: Any, pulled: bool, rng: Stream) -> int:
    """Grow a cluster, reflect it if its pull allows, and return its size."""
    first, others, weights, sides = work.first, work.others, work.weights, work.sides
    members, outside, tables, site, q = (
        work.members,
        work.outside,
        work.scaled,
        work.form.site,
        len(work.mirrors),
    )
    members[0] = below(rng, work.n)
    shift = 1 if q <= 2 else 2 * np.int64(x[members[0]]) + 1 + below(rng, q - 1)  # To any value but its own.
    mirror = pointer(address(work.mirrors) + shift % q * q, np.uint8)
    outside[members[0]] = 0
    done, size, pull, noise = np.uint64(0), np.uint64(1), 0.0, np.uint64(0)
    while done < size:
        i = members[done]
        done += np.uint64(1)
        own, begin, end = x[i], first[i], first[np.uint64(i + 1)]
        for edge in range(begin, end):
            noise = noise >> np.uint64(8) if (edge - begin) & np.uint64(7) else random_bits(rng)
            other = others[edge]
            cost = weights[edge] / 2 * split(tables, sides[edge], own, x[other], mirror)[0]
            joins = np.uint8(happens(BOND, cost, np.uint8(noise), rng)) & outside[other]
            members[size] = other
            outside[other] ^= joins
            size += np.uint64(joins)
        if pulled:
            pull += row(site, i)[mirror[own]] - row(site, i)[own]
            for edge in range(begin, end):
                pull += weights[edge] / 2 * split(tables, sides[edge], own, x[others[edge]], mirror)[1]
    accepted = pull >= 0 or uniform(rng) < np.exp(pull)
    for member in range(size):
        i = members[member]
        outside[i] = 1
        if accepted:
            x[i] = mirror[x[i]]
    return np.int64(size)  # type: ignore[return-value]


def flip_clusters(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    scale_tables(work)
    pulled = work.tilted or not is_flat(work.form.site)
    learning = chain.tune and not work.clusters
    goal, extra = work.clusters or int(chain.clusters), below(rng, 2)
    count = visited = 0
    while True:
        if visited >= work.n if learning else count >= goal:
            if not extra:
                break
            extra = 0
        visited += _flip_cluster(work, x, pulled, rng)
        count += 1
        if stopped(chain):
            return OK
    if learning:  # Averages that soon forget the start, where clusters may be of quite another size.
        chain.tuned += 1
        weight = 8 / (chain.tuned + 7)
        chain.reach += weight * (visited - chain.reach)
        chain.visits += weight * (count - chain.visits)
        chain.clusters = max(1.0, work.n * chain.visits / chain.reach)
    return OK
