"""Kawasaki's move (Phys. Rev. 145, 224, 1966): two sites exchange their values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import OK, Pairwise, Stream, below, inline
from ppl.samplers.discrete.chances import HEAT_BATH, METROPOLIS, byte_buffer, happens, random_bytes
from ppl.samplers.discrete.local import local_move
from ppl.samplers.discrete.moves import Move, PairwiseSampler
from ppl.samplers.discrete.neighbours import adjacency, local_terms, penalty, scale_tables, score, total_score


@dataclass(frozen=True)
class Swap(PairwiseSampler):
    """An iteration offers one exchange for each site: between any two, or only between `neighbours`.

    If the model has no term in the field's total, each value keeps the count that it has at the start: the
    draws are conditional on those counts. If it fixes or penalises a total, other moves join in, and the
    draws follow the model. `conserve` overrides that choice.
    """

    neighbours: bool = False
    conserve: bool | None = None

    def moves(self, form: Pairwise) -> list[Move]:
        conserve = not form.has_total if self.conserve is None else bool(self.conserve)
        work = adjacency(form) | {
            "neighbours": bool(self.neighbours),
            "conserve": conserve,
            "bytes": byte_buffer(form.graph.n),
        }
        if self.neighbours and not form.graph.n_edges:
            raise ValueError("it has no edges, so no neighbours to swap. Use Swap(neighbours=False).")
        work["edges"] = np.array(form.graph.edges if self.neighbours else np.zeros((0, 2), np.int64))
        swaps = Move("swaps at fixed counts" if conserve else "swaps", sweep_swaps, work, counts_gain=True)
        return [swaps] if conserve else [swaps, local_move(form, HEAT_BATH)]


@inline
def _pair_terms(work: Any, x: Any, i: int, j: int) -> Any:
    return local_terms(work, x, i, x[i], -1) + local_terms(work, x, j, x[j], i)


def sweep_swaps(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    scale_tables(work)
    form, q, total, noise = (
        work.form,
        work.tables.shape[1],
        total_score(work, x),
        random_bytes(work.bytes, rng),
    )
    for attempt in range(work.n):
        if work.neighbours:
            edge = below(rng, len(work.edges))
            i, j = work.edges[edge, 0], work.edges[edge, 1]
        else:
            i, j = below(rng, work.n), below(rng, work.n)
        a: Any = np.int64(x[i])
        b: Any = np.int64(x[j])
        c, d = b, a
        if not work.conserve and below(rng, 2):  # Other pairs keep a total too, as 0 + 2 = 1 + 1.
            c, d = below(rng, q), below(rng, q)
        if i == j or (a == c and b == d):
            continue
        after = total + (score(form, i, c) - score(form, i, a)) + (score(form, j, d) - score(form, j, b))
        before = _pair_terms(work, x, i, j) + penalty(form, total)
        x[i], x[j] = c, d
        gain = _pair_terms(work, x, i, j) + penalty(form, after) - before
        if happens(METROPOLIS, gain, noise[attempt], rng):
            total = after
            chain.gain += gain
        else:
            x[i], x[j] = a, b
    return OK
