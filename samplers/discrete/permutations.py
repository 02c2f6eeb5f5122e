"""Permuting the values at all sites at once, which carries a chain between phases that differ only in their labels."""

import numpy as np

from ppl.plugin import OK, Array, Stream, Target, Workspace, below, inline, jit, log_density
from ppl.plugin.discrete import FormState
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.acceptance import HEAT_BATH, accepts
from ppl.samplers.discrete.clusters import choose_reflection
from ppl.samplers.discrete.moves import Move, MoveState, Structure
from ppl.samplers.discrete.neighbours import edge_runs, is_flat, penalty, row, score


class _PairwisePermutation(MoveState, Workspace):
    form: FormState
    runs: Array
    labels: Array  # The new value for each old one.
    changes: Array  # What that adds to a table of pair terms.


class _Permutation(MoveState, Workspace):
    starts: Array  # Where each variable begins in the position, and then where the last ends.
    lowest: Array  # Each variable's least value,
    counts: Array  # and its number of values.
    labels: Array
    proposal: Array


def permutation(block: Structure) -> Move:
    x, parts = block.position, block.target.parts
    if block.is_pairwise:
        form, q = block.form, block.form.q
        pairwise = _PairwisePermutation(
            position=x,
            form=form.state(),
            runs=edge_runs(form.graph),
            labels=np.zeros(q, np.uint8),
            changes=np.zeros((q, q)),
        )
        return Move("permutation", permute_pairwise, pairwise)
    lowest, highest = np.array([part.bounds for part in parts], np.int64).T.copy()
    state = _Permutation(
        position=x,
        starts=np.array([*(part.slice.start for part in parts), x.size]),
        lowest=lowest,
        counts=highest - lowest + 1,
        labels=np.zeros((highest - lowest).max() + 1, np.int64),
        proposal=x.copy(),
    )
    return Move("", permute, state, needs=frozenset({"log_density"}))


@inline
def _choose_permutation(labels: Array, q: int, rng: Stream) -> None:
    """A reflection, a rotation or a transposition of q values. Each is as likely as its inverse."""
    kind = 0 if q == 2 else below(rng, 3)
    if kind == 0:
        choose_reflection(labels, q, rng)
        return
    a, b = below(rng, q), below(rng, q)
    for value in range(q):
        labels[value] = (value + a) % q if kind == 1 else b if value == a else a if value == b else value


def permute(state: _Permutation, target: Target, rng: Stream) -> int:
    """By the whole density. Several variables are relabelled alike, or else a random half of them independently."""
    x, new, counts = state.position, state.proposal, state.counts
    alike = len(counts) == 1 or below(rng, 2) == 0
    for k in range(len(counts)):
        if k == 0 or not alike or counts[k] != counts[k - 1]:
            _choose_permutation(state.labels, counts[k], rng)
        moves, lowest, labels = alike or below(rng, 2) == 0, state.lowest[k], state.labels
        # Unsigned indices spare Numba's tests, which would cost as much as a sweep of a stencil.
        for i in range(np.uint64(state.starts[k]), np.uint64(state.starts[k + 1])):
            new[i] = lowest + labels[np.uint64(np.int64(x[i]) - lowest)] if moves else np.int64(x[i])
    change = log_density(target, new) - log_density(target, x)
    state.log_density_change = 0.0
    if accepts(HEAT_BATH, change, below(rng, 256), rng):
        state.log_density_change = change
        for i in range(x.size):
            x[i] = new[i]
    return OK


@jit
def _layer_change(state: _PairwisePermutation, x: Array, layer: int) -> float:
    form, labels, changes, runs = state.form, state.labels, state.changes, state.runs
    tables, weights, varied = form.tables, row(form.weights, layer), form.weights.shape[1] > 1
    symmetry, change = True, 0.0
    for a in range(labels.size):
        for b in range(labels.size):
            before, after = tables[layer, a, b], tables[layer, labels[a], labels[b]]
            changes[a, b] = 0.0 if after == before else after - before
            symmetry &= after == before
    if symmetry or form.strengths[layer] == 0:
        return 0.0
    for run in range(len(runs)):
        u, v, edge, length = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for k in range(length):
            weight = weights[(edge + k) * varied]
            if weight != 0:
                change += weight * changes[x[u + k], x[v + k]]
    return float(change * form.strengths[layer])


def permute_pairwise(state: _PairwisePermutation, target: Target, rng: Stream) -> int:
    """By the tables, which costs nothing where the permutation is a symmetry of theirs."""
    x, n = pointer(address(state.position), np.uint8), target.dim
    form, labels, site = state.form, state.labels, state.form.site
    _choose_permutation(labels, labels.size, rng)
    change = before = after = state.log_density_change = 0.0
    for layer in range(len(form.tables)):
        change += _layer_change(state, x, layer)
    if labels.size == 2 and len(site) == 1:  # As the loop below, but as fast as the sweep that it follows.
        count = np.uint32(0)
        for i in range(n):
            count = np.uint32(count + x[i])
        change += (n - 2 * np.int64(count)) * (site[0, 1] - site[0, 0])
    elif not is_flat(site):
        for i in range(n):
            change += row(site, i)[labels[x[i]]] - row(site, i)[x[i]]
    if len(form.scores):
        for i in range(n):
            before, after = before + score(form, i, x[i]), after + score(form, i, labels[x[i]])
        change += penalty(form, after) - penalty(form, before)
    if not accepts(HEAT_BATH, change, below(rng, 256), rng):
        return OK
    state.log_density_change = change
    if labels.size == 2:
        for i in range(n):
            x[i] ^= 1
    else:
        for i in range(n):
            x[i] = labels[x[i]]
    return OK
