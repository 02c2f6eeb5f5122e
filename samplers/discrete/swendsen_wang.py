"""Swendsen and Wang's sweep (Phys. Rev. Lett. 58, 86, 1987): bond the edges, then move every cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.plugin import OK, Array, State, Stream, Target, Workspace, below, inline, jit
from ppl.plugin.discrete import FormState, Lattice
from ppl.plugin.lowlevel import address, pointer, trailing_zeros
from ppl.samplers.discrete.acceptance import BOND, HEAT_BATH, accepts, byte_buffer, random_bytes
from ppl.samplers.discrete.clusters import choose_reflection, embed_edge, require_clusters
from ppl.samplers.discrete.moves import Move, MoveSampler, MoveState, Structure
from ppl.samplers.discrete.neighbours import edge_runs, is_flat, oriented, row
from ppl.samplers.discrete.union_find import gather, union

RARELY = 16
"""Where warm-up finds that clusters add little, a sweep may run only once in this many."""
RARELY_ON_A_LADDER = 256
"""It replaces `RARELY` after warm-up under tempering, where swaps between rungs already move frozen domains."""
FEWEST_TRIALS = 4
"""Warm-up judges clusters after `RARELY` sweeps divided by the number of copies, but after no fewer than this."""


class _Embedding(Workspace):
    """The Ising model of the current reflection, by side and pair of values."""

    strengths: Array
    tables: Array
    reflection: Array
    bonds: Array
    edge_fields: Array


class _Clusters(Workspace):
    form: FormState
    spins: _Embedding
    potts: bool  # Whether the pair terms are those of a ferromagnetic Potts model, at positive strengths.
    runs: Array  # From `edge_runs`. The first `rows` of them lie along the rows of a lattice.
    rows: int
    copies: int
    rarely: int
    parents: Array  # A union-find forest.
    fields: Array  # On each site's spin; then, at a root, on its cluster.
    labels: Array
    noise: Array


class _SwendsenWang(MoveState):
    clusters: _Clusters
    least_size: float
    tuned: int = 0  # Sweeps of warm-up, and the mean size of the clusters that they moved.
    mean_size: float = 0.0


@dataclass(frozen=True)
class SwendsenWang(MoveSampler):
    """Right for couplings of either sign and for site terms; quick where neither frustrates the clusters."""

    def bytes_per_element(self, is_field: bool) -> int:
        return 16

    def moves(self, block: Structure) -> list[Move]:
        return [cluster_sweep(block)]


def cluster_sweep(block: Structure, least_size: float = 0.0) -> Move:
    """It becomes rare if warm-up finds that the clusters that move are smaller than `least_size`."""
    require_clusters(block)
    form, n = block.form, block.position.size
    tables, runs = oriented(form), edge_runs(form.graph)
    equal, unequal = form.tables[:, :1, :1], form.tables[:, :1, -1:]
    potts = form.q > 2 and np.array_equal(form.tables, np.where(np.eye(form.q), equal, unequal))
    along_rows = (runs[:, 1] - runs[:, 0] == 1) & isinstance(form.graph, Lattice)
    spins = _Embedding(
        strengths=form.strengths,
        tables=tables,
        reflection=np.zeros(form.q, np.uint8),
        bonds=np.zeros_like(tables),
        edge_fields=np.zeros_like(tables),
    )
    clusters = _Clusters(
        form=form.state(),
        spins=spins,
        potts=bool(potts and ((equal - unequal)[:, 0] * form.weights >= 0).all()),
        runs=runs[np.argsort(~along_rows, kind="stable")],
        rows=int(along_rows.sum()),
        copies=block.copies,
        rarely=RARELY_ON_A_LADDER if block.target.takes_swaps else RARELY,
        parents=np.zeros(n, np.uint32),
        fields=np.zeros(n),
        labels=byte_buffer(n),
        noise=byte_buffer(form.graph.n_edges),
    )
    state = _SwendsenWang(position=block.position, clusters=clusters, least_size=least_size)
    return Move("Swendsen-Wang", sweep_clusters, state, _summary if least_size else None)


def _summary(targets: Sequence[Target], states: Sequence[State]) -> dict[str, Array]:
    return {"cluster_reach": np.array([state.mean_size for state in states])}


@inline
def _grow(clusters: _Clusters, x: Array, layer: int, asymmetric: bool, rng: Stream) -> None:
    """Bond the edges of one layer, and add their fields to those of the sites."""
    runs, fields, spins, q = clusters.runs, clusters.fields, clusters.spins, clusters.spins.reflection.size
    noise, parents = random_bytes(clusters.noise, rng), pointer(address(clusters.parents), np.uint32)
    weights, varied = row(clusters.form.weights, layer), clusters.form.weights.shape[1] > 1
    bonds = pointer(address(spins.bonds) + 16 * layer * q * q, np.float64)
    for run in range(len(runs)):
        u, v, edge, length = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        bonded = np.uint64(0)
        for k in range(length - 1, -1, -1):
            cost = weights[(edge + k) * varied] * bonds[x[u + k] * q + x[v + k]]
            bonded = bonded + bonded + np.uint64(accepts(BOND, cost, noise[edge + k], rng))
        if layer == 0 and run < clusters.rows:  # Each site is still alone, and can join the one before.
            parent = np.int64(parents[u])
            for k in range(length):
                parent = parent if bonded >> np.uint64(k) & np.uint64(1) else v + k
                parents[v + k] = parent
        else:
            while bonded:
                bit = np.int64(trailing_zeros(bonded))
                union(parents, u + bit, v + bit)
                bonded &= bonded - np.uint64(1)
        for k in range(length if asymmetric else 0):
            weight, a, b = weights[(edge + k) * varied], x[u + k], x[v + k]
            fields[u + k] += weight * spins.edge_fields[2 * layer, a, b]
            fields[v + k] += weight * spins.edge_fields[2 * layer + 1, b, a]


@jit
def _embed(spins: _Embedding, rng: Stream) -> bool:
    """Choose a reflection, and tabulate the bonds and fields. Returns whether any field is not zero."""
    reflection, asymmetric = spins.reflection, False
    choose_reflection(reflection, reflection.size, rng)
    for side in range(len(spins.tables)):
        half = spins.strengths[side // 2] / 2
        for a in range(reflection.size):
            for b in range(reflection.size):
                cost, field = embed_edge(spins.tables, side, a, b, reflection)
                spins.bonds[side, a, b], spins.edge_fields[side, a, b] = half * cost, half * field
                asymmetric |= field != 0
    return asymmetric


@jit
def _bond_equal_values(spins: _Embedding) -> None:
    """The Potts model's own bonds, after which a cluster may take any value."""
    for side in range(len(spins.tables)):
        cost = spins.strengths[side // 2] * (spins.tables[side, 0, 0] - spins.tables[side, 0, 1])
        for a in range(spins.reflection.size):
            for b in range(spins.reflection.size):
                spins.bonds[side, a, b] = cost if a == b else 0.0


@jit
def _learn_size(clusters: _Clusters, labels: Array, state: _SwendsenWang) -> None:
    """Average the size of the moved cluster that holds a site: roughly, how many local sweeps this one saves.

    The largest cluster of each copy does not count, since moving it only renames the values.
    """
    sizes, squares, length = clusters.fields, 0.0, clusters.fields.size // clusters.copies
    for i in range(sizes.size):
        sizes[i] = 1.0
    gather(clusters.parents, sizes)
    for first in range(0, sizes.size, length):
        largest = first
        for i in range(first, first + length):
            if clusters.parents[i] == i:
                squares += 2 * sizes[i] ** 2 * (labels[i] != 0)
                largest = i if sizes[i] > sizes[largest] else largest
        squares -= 2 * sizes[largest] ** 2 * (labels[largest] != 0)
    state.tuned += 1
    state.mean_size += (squares / sizes.size - state.mean_size) * 4 / (state.tuned + 3)


def sweep_clusters(state: _SwendsenWang, target: Target, rng: Stream) -> int:
    x, n, clusters = pointer(address(state.position), np.uint8), target.dim, state.clusters
    judged = state.tuned >= max(RARELY // clusters.copies, FEWEST_TRIALS)
    if (
        judged
        and state.mean_size < state.least_size
        and below(rng, RARELY if target.tune else clusters.rarely)
    ):
        return OK
    parents, fields, spins = clusters.parents, clusters.fields, clusters.spins
    reflection, site = spins.reflection, clusters.form.site
    asymmetric, flat = _embed(spins, rng), is_flat(site)
    recolour = clusters.potts and flat
    for layer in range(len(clusters.form.weights)):
        recolour &= spins.strengths[layer] >= 0
    if recolour:
        _bond_equal_values(spins)
    in_field = not recolour and (asymmetric or not flat)
    for i in range(n):
        parents[i] = i
    for i in range(n if in_field else 0):
        fields[i] = row(site, i)[reflection[x[i]]] - row(site, i)[x[i]]
    for layer in range(len(clusters.form.weights)):
        _grow(clusters, x, layer, in_field and asymmetric, rng)
    labels = random_bytes(clusters.labels, rng)
    if in_field:
        gather(parents, fields)
    for i in range(n if in_field or recolour else 0):
        if parents[i] == i:
            labels[i] = (
                below(rng, reflection.size) if recolour else accepts(HEAT_BATH, fields[i], labels[i], rng)
            )
    keep = 255 if recolour else 1
    for i in range(n):
        label = labels[i] = labels[parents[i]] & keep
        x[i] = label if recolour else x[i] ^ (x[i] ^ reflection[x[i]]) * label
    if state.least_size and target.tune:
        _learn_size(clusters, labels, state)
    return OK
