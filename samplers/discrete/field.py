"""The default for a field: local sweeps, clusters where they help, and a permutation of the values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import OK, Pairwise, Sampler, State, Stream, Target, below, jit
from ppl.samplers.discrete.chances import HEAT_BATH, happens
from ppl.samplers.discrete.clusters import choose_names, obstacle_to_clusters
from ppl.samplers.discrete.conditionals import Conditionals
from ppl.samplers.discrete.local import THRESHOLDS, local_move, may_trap
from ppl.samplers.discrete.moves import Move, PairwiseSampler
from ppl.samplers.discrete.neighbours import edge_runs, is_flat, penalty, row, score
from ppl.samplers.discrete.swap import Swap
from ppl.samplers.discrete.swendsen_wang import cluster_move

CHEAP_SWEEPS = 12


@dataclass(frozen=True)
class FieldSampler(PairwiseSampler):
    """A heat-bath sweep, a Swendsen-Wang sweep where one applies, and a Metropolised permutation.

    With `cluster=None`, warm-up makes the cluster sweeps rare if they move little more than single sites.
    True makes one in every iteration, and False none. A field with a term in its total gets swaps instead.
    """

    cluster: bool | None = None

    def moves(self, form: Pairwise) -> list[Move]:
        moves = Swap().moves(form) if form.has_total else [local_move(form, HEAT_BATH)]
        if self.cluster is not False and len(form.tables) and not obstacle_to_clusters(form):
            least_reach = 1.0
            if moves[0].name == THRESHOLDS:  # Dozens of these cost as much as one cluster sweep.
                moves, least_reach = moves * CHEAP_SWEEPS, min(max(form.graph.n / 1024, 1), 32)
            moves.append(cluster_move(form, 0 if self.cluster else least_reach))
        return [*moves, permutation_move(form)]

    def general(self) -> Sampler:
        return Conditionals(relabel=True)

    def suits(self, form: Pairwise) -> bool:
        return not may_trap(form)  # The general sweep changes several sites at once, and warns if it cannot.

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        report = super().report(targets, states)
        if "Swendsen-Wang" in report["path"] and self.cluster is None:
            report["cluster_reach"] = np.array([state["chain"]["reach"] for state in states])
        return report


def permutation_move(form: Pairwise) -> Move:
    """Carries a chain between phases that differ only in the names of the values."""
    work = {
        "n": form.graph.n,
        "form": form.state(),
        "runs": edge_runs(form.graph),
        "names": np.zeros(form.q, np.uint8),
        "changes": np.zeros((form.q, form.q)),
    }
    return Move("permutation", permute_values, work, counts_gain=True)


@jit
def _edge_gain(work: Any, x: Any, layer: int) -> float:
    form, names, changes, runs = work.form, work.names, work.changes, work.runs
    tables, weights, varied = form.tables, row(form.weights, layer), form.weights.shape[1] > 1
    symmetry, gain = True, 0.0
    for a in range(names.size):
        for b in range(names.size):
            before, after = tables[layer, a, b], tables[layer, names[a], names[b]]
            changes[a, b] = 0.0 if after == before else after - before
            symmetry &= after == before
    if symmetry or form.strengths[layer] == 0:
        return 0.0
    for run in range(len(runs)):
        for k in range(runs[run, 3]):
            weight = weights[(runs[run, 2] + k) * varied]
            if weight != 0:
                gain += weight * changes[x[runs[run, 0] + k], x[runs[run, 1] + k]]
    return gain * form.strengths[layer]  # type: ignore[no-any-return]


def permute_values(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    n, form, names, site = work.n, work.form, work.names, work.form.site
    choose_names(names, rng)
    gain = before = after = 0.0
    for layer in range(len(form.tables)):
        gain += _edge_gain(work, x, layer)
    if names.size == 2 and len(site) == 1:  # As the loop below, but as fast as the sweep that it follows.
        count = np.uint32(0)
        for i in range(n):
            count = np.uint32(count + x[i])
        gain += (n - 2 * np.int64(count)) * (site[0, 1] - site[0, 0])
    elif not is_flat(site):
        for i in range(n):
            gain += row(site, i)[names[x[i]]] - row(site, i)[x[i]]
    if len(form.scores):
        for i in range(n):
            before, after = before + score(form, i, x[i]), after + score(form, i, names[x[i]])
        gain += penalty(form, after) - penalty(form, before)
    if not happens(HEAT_BATH, gain, below(rng, 256), rng):
        return OK
    chain.gain += gain
    if names.size == 2:
        for i in range(n):
            x[i] ^= 1
    else:
        for i in range(n):
            x[i] = names[x[i]]
    return OK
