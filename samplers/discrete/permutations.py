"""Permuting the values at all sites at once, which carries a chain between phases that differ only in their labels.

Each independent copy of a field has a permutation of its own, which is accepted or rejected by itself.
"""

import numpy as np

from ppl.plugin import OK, Array, Handle, Stream, Target, Workspace, below, inline, jit, log_density
from ppl.plugin.copies import copy_log_densities
from ppl.plugin.discrete import FormState
from ppl.plugin.lowlevel import address, invoke, pointer
from ppl.samplers.discrete.acceptance import HEAT_BATH, accepts
from ppl.samplers.discrete.clusters import choose_reflection
from ppl.samplers.discrete.moves import Move, MoveState, Structure
from ppl.samplers.discrete.neighbours import edge_runs, is_flat, penalty, row, score


class _PairwisePermutation(MoveState, Workspace):
    form: FormState
    runs: Array
    first_runs: Array  # Where each copy's runs begin, and then where the last end.
    labels: Array  # The new value for each old one.
    changes: Array  # What that adds to a table of pair terms.


class _Permutation(MoveState, Workspace):
    starts: Array  # Where each variable begins in the position, and then where the last ends.
    lowest: Array  # Each variable's least value,
    counts: Array  # and its number of values.
    labels: Array
    proposal: Array
    by_copy: Handle | None  # From `copy_log_densities`, if there are several.
    log_densities: Array  # Of each copy: a row at the proposal, and one at the position.


def permutation(block: Structure) -> Move:
    x, parts = block.position, block.target.parts
    if block.is_pairwise:
        form, q = block.form, block.form.q
        copies, runs = 1 if form.has_total else block.copies, edge_runs(form.graph)
        owners = runs[:, 0] // (x.size // copies)
        pairwise = _PairwisePermutation(
            position=x,
            form=form.state(),
            runs=runs[np.argsort(owners, kind="stable")],
            first_runs=np.searchsorted(np.sort(owners), np.arange(copies + 1)),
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
        by_copy=copy_log_densities(block.target) if block.copies > 1 else None,
        log_densities=np.zeros((2, block.copies)),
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


@inline
def _stretch(state: _Permutation, variable: int, copy: int) -> range:
    """Where one copy of a variable lies in the position."""
    start = state.starts[variable]
    length = (state.starts[variable + 1] - start) // state.log_densities.shape[1]
    # Unsigned indices spare Numba's tests, which would cost as much as a sweep of a stencil.
    return range(np.uint64(start + copy * length), np.uint64(start + (copy + 1) * length))


@inline
def _propose(state: _Permutation, copy: int, rng: Stream) -> None:
    """Several variables are relabelled alike, or else a random half of them independently."""
    x, new, counts = state.position, state.proposal, state.counts
    alike = len(counts) == 1 or below(rng, 2) == 0
    for k in range(len(counts)):
        if k == 0 or not alike or counts[k] != counts[k - 1]:
            _choose_permutation(state.labels, counts[k], rng)
        moves, lowest, labels = alike or below(rng, 2) == 0, state.lowest[k], state.labels
        for i in _stretch(state, k, copy):
            new[i] = lowest + labels[np.uint64(np.int64(x[i]) - lowest)] if moves else np.int64(x[i])


def permute(state: _Permutation, target: Target, rng: Stream) -> int:
    """By the whole density."""
    x, new, after, before = state.position, state.proposal, state.log_densities[0], state.log_densities[1]
    for copy in range(after.size):
        _propose(state, copy, rng)
    if address(state.by_copy):
        invoke(state.by_copy, new, after)
        invoke(state.by_copy, x, before)
    else:
        after[0], before[0] = log_density(target, new), log_density(target, x)
    state.log_density_change = 0.0
    for copy in range(after.size):
        if accepts(HEAT_BATH, after[copy] - before[copy], below(rng, 256), rng):
            state.log_density_change += after[copy] - before[copy]
            for k in range(len(state.counts)):
                for i in _stretch(state, k, copy):
                    x[i] = new[i]
    return OK


@jit
def _layer_change(state: _PairwisePermutation, x: Array, layer: int, copy: int) -> float:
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
    for run in range(state.first_runs[copy], state.first_runs[copy + 1]):
        u, v, edge, length = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for k in range(length):
            weight = weights[(edge + k) * varied]
            if weight != 0:
                change += weight * changes[x[u + k], x[v + k]]
    return float(change * form.strengths[layer])


def permute_pairwise(state: _PairwisePermutation, target: Target, rng: Stream) -> int:
    """By the tables, which costs nothing where the permutation is a symmetry of theirs."""
    copies, flat, state.log_density_change = state.first_runs.size - 1, is_flat(state.form.site), 0.0
    for copy in range(copies):
        state.log_density_change += _permute_copy(state, copy, target.dim // copies, flat, rng)
    return OK


@inline
def _permute_copy(state: _PairwisePermutation, copy: int, n: int, flat: bool, rng: Stream) -> float:
    """Returns what it added to the log-density. `flat` says that no site term favours a value."""
    form, labels, site, first = state.form, state.labels, state.form.site, copy * n
    x = pointer(address(state.position) + first, np.uint8)
    _choose_permutation(labels, labels.size, rng)
    change = before = after = 0.0
    for layer in range(len(form.tables)):
        change += _layer_change(state, pointer(address(state.position), np.uint8), layer, copy)
    if (
        not flat and labels.size == 2 and len(site) == 1
    ):  # As the loop below, but as fast as the sweep that it follows.
        count = np.uint32(0)
        for i in range(n):
            count = np.uint32(count + x[i])
        change += (n - 2 * np.int64(count)) * (site[0, 1] - site[0, 0])
    elif not flat:
        for i in range(n):
            change += row(site, first + i)[labels[x[i]]] - row(site, first + i)[x[i]]
    if len(form.scores):
        for i in range(n):
            before, after = before + score(form, i, x[i]), after + score(form, i, labels[x[i]])
        change += penalty(form, after) - penalty(form, before)
    if not accepts(HEAT_BATH, change, below(rng, 256), rng):
        return 0.0
    if labels.size == 2:
        for i in range(n):
            x[i] ^= 1
    else:
        for i in range(n):
            x[i] = labels[x[i]]
    return change
