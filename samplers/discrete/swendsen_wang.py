"""Swendsen and Wang's sweep (Phys. Rev. Lett. 58, 86, 1987): bond the edges, then move every cluster."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ppl.plugin import OK, Pairwise, Stream, below, inline, jit
from ppl.plugin.discrete import Lattice
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.chances import BOND, HEAT_BATH, byte_buffer, happens, random_bytes
from ppl.samplers.discrete.clusters import choose_mirror, require_clusters, split
from ppl.samplers.discrete.moves import Move, PairwiseSampler
from ppl.samplers.discrete.neighbours import edge_runs, is_flat, oriented, row

RARELY = 16
"""Where warm-up finds that clusters add little, a sweep may run only once in this many."""


@dataclass(frozen=True)
class SwendsenWang(PairwiseSampler):
    """Right for couplings of either sign and for site terms; quick where neither frustrates the clusters."""

    def moves(self, form: Pairwise) -> list[Move]:
        return [cluster_move(form)]


def cluster_move(form: Pairwise, least_reach: float = 0.0) -> Move:
    """The sweep. It becomes rare if warm-up finds its reach to be under `least_reach`."""
    require_clusters(form)
    n, tables, runs = form.graph.n, oriented(form), edge_runs(form.graph)
    spins = {
        "strengths": form.strengths,
        "tables": tables,
        "mirror": np.zeros(form.q, np.uint8),
        "bonds": np.zeros_like(tables),
        "tilts": np.zeros_like(tables),
    }
    corners = form.tables[:, :1, -1:]
    contrasts = form.tables[:, :1, :1] - corners
    potts = np.array_equal(form.tables, np.where(np.eye(form.q), form.tables[:, :1, :1], corners))
    along_rows = (runs[:, 1] - runs[:, 0] == 1) & isinstance(form.graph, Lattice)
    work = {
        "n": n,
        "site": form.site,
        "weights": form.weights,
        "spins": spins,
        "least_reach": float(least_reach),
        "potts": bool(potts and form.q > 2 and (contrasts[:, 0] * form.weights >= 0).all()),
        "runs": runs[np.argsort(~along_rows, kind="stable")],
        "rows": int(along_rows.sum()),
        "parents": np.zeros(n, np.uint32),
        "pulls": np.zeros(n),
        "labels": byte_buffer(n),
        "bytes": byte_buffer(form.graph.n_edges),
    }
    return Move("Swendsen-Wang", sweep_clusters, work)


@inline
def _root(parents: Any, site: Any) -> Any:
    root = parents[parents[parents[site]]]  # Nearly always far enough, so the loop is well predicted.
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    return root


@inline
def _join(parents: Any, u: Any, v: Any) -> None:
    """Merge two sites' clusters. A parent never comes after its child."""
    first, second = _root(parents, u), _root(parents, v)
    parents[max(first, second)] = parents[u] = parents[v] = min(first, second)


@inline
def _grow(work: Any, x: Any, layer: int, tilted: bool, rng: Stream) -> None:
    """Bond the edges of one layer, and add their tilts to the sites' pulls."""
    runs, pulls, spins, q = work.runs, work.pulls, work.spins, work.spins.mirror.size
    noise, parents = random_bytes(work.bytes, rng), pointer(address(work.parents), np.uint32)
    weights, varied = row(work.weights, layer), work.weights.shape[1] > 1
    bonds = pointer(address(spins.bonds) + 16 * layer * q * q, np.float64)
    for run in range(len(runs)):
        u, v, edge, length = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        bonded = np.uint64(0)
        for k in range(length - 1, -1, -1):
            cost = weights[(edge + k) * varied] * bonds[x[u + k] * q + x[v + k]]
            bonded = bonded + bonded + np.uint64(happens(BOND, cost, noise[edge + k], rng))
        if layer == 0 and run < work.rows:  # Each site is still alone, and can simply follow the one before.
            parent = np.int64(parents[u])
            for k in range(length):
                parent = parent if bonded >> np.uint64(k) & np.uint64(1) else v + k
                parents[v + k] = parent
        else:
            while bonded:
                bit = np.int64(trailing_zeros(bonded))
                _join(parents, u + bit, v + bit)
                bonded &= bonded - np.uint64(1)
        for k in range(length if tilted else 0):
            weight, a, b = weights[(edge + k) * varied], x[u + k], x[v + k]
            pulls[u + k] += weight * spins.tilts[2 * layer, a, b]
            pulls[v + k] += weight * spins.tilts[2 * layer + 1, b, a]


@jit
def _embed(spins: Any, rng: Stream) -> bool:
    """Choose a reflection, and tabulate the bonds and tilts. Returns whether any tilt is not zero."""
    mirror, tilted = spins.mirror, False
    choose_mirror(mirror, rng)
    for side in range(len(spins.tables)):
        half = spins.strengths[side // 2] / 2
        for a in range(mirror.size):
            for b in range(mirror.size):
                cost, tilt = split(spins.tables, side, a, b, mirror)
                spins.bonds[side, a, b], spins.tilts[side, a, b] = half * cost, half * tilt
                tilted |= tilt != 0
    return tilted


@jit
def _bond_equal_values(spins: Any) -> None:
    """The Potts model's own bonds, after which a cluster may take any value."""
    for side in range(len(spins.tables)):
        cost = spins.strengths[side // 2] * (spins.tables[side, 0, 0] - spins.tables[side, 0, 1])
        for a in range(spins.mirror.size):
            for b in range(spins.mirror.size):
                spins.bonds[side, a, b] = cost if a == b else 0.0


@inline
def _gather(parents: Any, amounts: Any) -> None:
    """Add up each cluster's amounts at its root."""
    for i in range(parents.size - 1, 0, -1):
        if parents[i] != i:
            amounts[parents[i]] += amounts[i]


@jit
def _learn_reach(work: Any, labels: Any, chain: Any) -> None:
    """Average the size of the moved cluster that holds a site: roughly, how many local sweeps this one saves.

    The largest cluster does not count, since moving it only renames the values.
    """
    sizes, squares, largest = work.pulls, 0.0, 0
    for i in range(work.n):
        sizes[i] = 1.0
    _gather(work.parents, sizes)
    for i in range(work.n):
        if work.parents[i] == i:
            squares += 2 * sizes[i] ** 2 * (labels[i] != 0)
            largest = i if sizes[i] > sizes[largest] else largest
    squares -= 2 * sizes[largest] ** 2 * (labels[largest] != 0)
    chain.tuned += 1
    chain.reach += (squares / work.n - chain.reach) * 4 / (chain.tuned + 3)


def sweep_clusters(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    if chain.tuned >= RARELY and chain.reach < work.least_reach and below(rng, RARELY):
        return OK
    n, parents, pulls, spins, mirror = work.n, work.parents, work.pulls, work.spins, work.spins.mirror
    tilted, flat = _embed(spins, rng), is_flat(work.site)
    recolour = work.potts and flat
    for layer in range(len(work.weights)):
        recolour &= spins.strengths[layer] >= 0
    if recolour:
        _bond_equal_values(spins)
    pulled = not recolour and (tilted or not flat)
    for i in range(n):
        parents[i] = i
    for i in range(n if pulled else 0):
        pulls[i] = row(work.site, i)[mirror[x[i]]] - row(work.site, i)[x[i]]
    for layer in range(len(work.weights)):
        _grow(work, x, layer, pulled and tilted, rng)
    labels = random_bytes(work.labels, rng)
    if pulled:
        _gather(parents, pulls)
    for i in range(n if pulled or recolour else 0):
        if parents[i] == i:
            labels[i] = below(rng, mirror.size) if recolour else happens(HEAT_BATH, pulls[i], labels[i], rng)
    keep = 255 if recolour else 1
    for i in range(n):
        label = labels[i] = labels[parents[i]] & keep
        x[i] = label if recolour else x[i] ^ (x[i] ^ mirror[x[i]]) * label
    if work.least_reach and chain.tune:
        _learn_reach(work, labels, chain)
    return OK
