"""Whether constraints split a block's states into classes that a sampler's moves do not join.

A pairwise form can often be proved safe. Any other block is put to a test of our own: find other states without
regard to the chain, and try to walk from each to the chain's state by the moves that the sampler makes. The test
only ever adds a warning.
"""

import math

import numpy as np

from ppl.plugin import Array, Pairwise, Stream, Target, below, metropolis
from ppl.plugin.discrete import Sites, commit_if, conditionals, current_choice, load_sites, propose
from ppl.plugin.lowlevel import entry, new_stream
from ppl.samplers.discrete.moves import Unsuitable

VIOLATION = 1e15
"""In the test, what a broken constraint takes from the log-density. All finite terms are as nothing beside it."""
BARRIER = 12.0
"""A loss of log-density, beyond the log of the number of sites, that a run is unlikely ever to accept."""
LIKELY = -4.0
"""The least log-density, relative to the chain's state, of another that the chain should not miss."""


def _allowed_totals(form: Pairwise) -> Array | None:
    """The totals that the form allows, or None if it allows all."""
    constrained = form.has_total and form.counted and np.isinf(form.penalty).any()
    return np.flatnonzero(np.isfinite(form.penalty)) if constrained else None


def _has_wide_gap(form: Pairwise, totals: Array) -> bool:
    return bool((np.diff(totals) > np.ptp(form.scores, axis=1).max()).any())


def require_free_total(form: Pairwise) -> None:
    """Refuse a constraint on the total that no change of one site can get round."""
    totals = _allowed_totals(form)
    if totals is not None and (len(totals) == 1 or _has_wide_gap(form, totals)):
        raise Unsuitable("its total is fixed, and a change of one site cannot keep it. Use 'swap'.")


def may_trap(form: Pairwise) -> bool:
    """False if sweeps and swaps are sure to join all the allowed states."""
    totals, pairs, values = _allowed_totals(form), np.isfinite(form.tables).all(0), np.isfinite(form.site)
    if not pairs.all():
        # A value that may lie at any site and next to any other, as a vacancy may, joins all states.
        free = values[values.sum(1) > 1].all(0)  # A site that is pinned to one value never has to change.
        return totals is not None or not ((pairs & pairs.T).all(0) & free).any()
    if totals is None:
        return False
    if not (np.diff(totals) > 1).any() and np.isfinite(form.penalty[[0, -1]]).any():
        return False  # A bound on one side: every site can move away from it.
    even = np.ptp(np.diff(np.sort(form.scores))) == 0 and (form.q == 2 or values.all())
    return _has_wide_gap(form, totals) or not even


def seems_connected(target: Target, paired: bool, hard: bool) -> bool:
    """False if a state was found that the moves do not join to the chain's.

    If `hard`, any allowed state counts, only hard constraints bar the way, and to find no state is a failure too.
    Otherwise only likely states count, and a steep loss of log-density bars the way.
    """
    sites, rng, stream = conditionals(target), np.random.default_rng(0), new_stream(np.random.SeedSequence(0))
    sites.floor, position = -VIOLATION if hard else -1e6, target.position.astype(float)
    goal, found = (position - sites.lowest).astype(np.int64), not hard
    patience, barrier = 60 + 2000 // sites.n, VIOLATION / 2 if hard else BARRIER + math.log(sites.n)
    for trial in range(min(6 + 4000 // sites.n, 120)):
        start = rng.integers(sites.choices, dtype=np.int64)
        if trial % 3 == 1:  # A shuffle keeps the counts of the values, which a search would seldom meet.
            start = np.concatenate([rng.permutation(goal[part.slice]) for part in target.parts])
        elif trial % 3 == 2:  # From nearby, a search succeeds even if the block is large.
            start = np.where(rng.random(sites.n) < 4 / sites.n, start, goal)
        if _search(sites, position, start, hard, patience, stream):
            found, other = True, (sites.numbers[: sites.n] - sites.lowest).astype(np.int64)
            ends = [goal] if hard else [goal, _relabelled(goal, other, target)]
            if not any(_walk(sites, end, start, paired, barrier, patience, stream) for end in ends):
                return False
    return found


def _relabelled(state: Array, like: Array, target: Target) -> Array:
    """With each variable's values permuted, as the samplers can, so that it best matches another state."""
    from scipy.optimize import linear_sum_assignment

    parts = []
    for part in target.parts:
        (own, rows), (theirs, columns) = (
            np.unique(x[part.slice], return_inverse=True) for x in (state, like)
        )
        matches = np.zeros((len(own), len(theirs)))
        np.add.at(matches, (rows, columns), 1)
        old, new = linear_sum_assignment(matches, maximize=True)
        own[old] = theirs[new]
        parts.append(own[rows])
    return np.concatenate(parts)


@entry
def _search(sites: Sites, position: Array, start: Array, hard: bool, sweeps: int, rng: Stream) -> bool:
    """Go to `start`, and from there by Metropolis to a state that counts. If `hard`, it sees only the violations."""
    load_sites(sites, position)
    level = 0.0
    for step in range(sweeps * sites.n):
        i, searching = step % sites.n, step >= sites.n
        if searching and level > LIKELY:
            return True
        change = propose(sites, i, below(rng, sites.choices[i]) if searching else start[i])
        change = np.rint(change / VIOLATION) * 1000 if hard else change
        accepted = metropolis(change, rng)[0] if searching else change > -math.inf
        commit_if(sites, accepted)
        level += change if accepted else 0.0
    return False


@entry
def _walk(
    sites: Sites, goal: Array, astray: Array, paired: bool, barrier: float, patience: int, rng: Stream
) -> bool:
    """Move the sites that differ from the goal, until none does or progress stops. `astray` is scratch for them."""
    fewest, rounds, last_progress = sites.n + 1, 0, 0
    while rounds < last_progress + patience:
        count, rounds = 0, rounds + 1
        for k in range(sites.n):  # In both directions by turns, since a chain of constraints may need either.
            astray[count] = i = k if rounds % 2 else sites.n - 1 - k
            count += current_choice(sites, i) != goal[i]
        if count == 0:
            return True
        if count < fewest:
            fewest, last_progress = count, rounds
        for k in range(count):
            i, j = astray[k], astray[below(rng, count)]
            old = current_choice(sites, i)
            for attempt in range(4):  # To the goal and then to any value; each alone and then with a partner.
                change = propose(sites, i, goal[i] if attempt < 2 else below(rng, sites.choices[i]))
                if attempt % 2 and paired:
                    swap = old < sites.choices[j] and below(rng, 2) == 0
                    other = goal[j] if below(rng, 2) else old if swap else below(rng, sites.choices[j])
                    change = propose(sites, j, other)
                commit_if(sites, change > -barrier)
                if change > -barrier:
                    break
    return False
