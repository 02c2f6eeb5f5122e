"""Large neighbourhood search: the best joint change of a few sites, found by enumeration.

Under a penalty on a weighted total, as in a knapsack, single changes freeze long before the temperature is low enough
for the objective to count. Among all joint changes of 16 sites, however, many keep the total.
A quadratic score is known at all those changes from the changes of one site and of two. Any other score, such as one
with a hard constraint, is evaluated at each joint change, and so of fewer sites."""

import math

import numpy as np

from ppl.compiler.program import Context, invoke
from ppl.lowering.replica import Replica
from ppl.native.jit import entry, inline, jit
from ppl.native.memory import Array
from ppl.native.random import Stream, below
from ppl.native.record import Handle, Workspace

SITES = 16
"""Each of this many random sites keeps its value or takes one other."""
FEWEST_EVALUATED, MOST_EVALUATED = 7, 11
"""How many of them change where the score is not quadratic. A costly score gets the fewest."""
PATIENCE, OPERATIONS = 64, 6e8
"""A search ends after PATIENCE failures in a row, or after fewer if those would take more than OPERATIONS."""
TRIAL_SHARE = 0.1
"""A chain that has never had a success stops searching, in later restarts too, after this share of those failures."""
MOST_NEIGHBOURHOODS = 1024
GLANCE = 4
"""A neighbourhood is judged by this many of its sites. It is given up unless most pairs of them interact, or a hard
constraint joins some pair."""


class Neighbourhoods(Workspace):
    """`improve` raises the `score` of a replica by changing its discrete fields."""

    codes: Array
    counts: Array  # Each site's number of values.
    score: Handle
    sites: Array  # All, with the chosen ones first.
    others: Array  # For each chosen site, the value that it does not hold.
    terms: Array  # The diagonal has each change's gain in score. Below it are the interactions of pairs.
    gains: Array  # Of each subset of the changes. Bit k of the index is set if site k changes.
    evaluated: int  # How many sites change where the score is not quadratic.
    patience: int
    has_helped: bool = False

    def __init__(self, replica: Replica, score: Context) -> None:
        counts = np.zeros(replica.codes.size, np.int16)
        for name, levels in replica.space.levels.items():
            counts[replica.slices[name]] = len(levels)
        size = min(SITES, counts.size)
        patience = min(PATIENCE, int(OPERATIONS / (size * (size + 1) / 2 * score.program.cost + 2**size)))
        affordable = int(math.log2(OPERATIONS / PATIENCE / max(score.program.cost, 1)))
        super().__init__(
            codes=replica.codes,
            counts=counts,
            score=score,
            sites=np.arange(counts.size if patience else 0),
            others=np.zeros(size, np.uint8),
            terms=np.zeros((size, size)),
            gains=np.empty(2**size),
            evaluated=min(size, MOST_EVALUATED, max(affordable, FEWEST_EVALUATED)),
            patience=patience if size else 0,
        )


@inline
def _toggle(search: Neighbourhoods, subset: int) -> None:
    k = 0
    while subset >> k:
        if subset >> k & 1:
            site = search.sites[k]
            search.codes[site], search.others[k] = search.others[k], search.codes[site]
        k += 1


@jit
def _score_with(search: Neighbourhoods, subset: int) -> float:
    _toggle(search, subset)
    score: float = invoke(search.score, 0, 0)
    _toggle(search, subset)
    return score


@jit
def _fit_terms(search: Neighbourhoods, before: float) -> bool:
    """The quadratic through the changes of one site and of two. False if the sites seldom interact."""
    terms, interacting, constrained = search.terms, 0, False
    for j in range(len(terms)):
        if j == GLANCE and 4 * interacting <= GLANCE * (GLANCE - 1) and not constrained:
            return False
        terms[j, j] = _score_with(search, 1 << j) - before
        for k in range(j):
            together, apart = _score_with(search, 1 << j | 1 << k) - before, terms[j, j] + terms[k, k]
            terms[j, k] = together - apart
            interacting += abs(terms[j, k]) > 1e-9 * (abs(terms[j, j]) + abs(terms[k, k]))
            constrained |= math.isfinite(together) != math.isfinite(apart)
    return True


@jit
def _is_quadratic(search: Neighbourhoods, before: float) -> bool:
    """Whether the fitted terms predict the score when all the sites change."""
    terms, predicted, scale = search.terms, before, abs(before)
    for j in range(len(terms)):
        for k in range(j + 1):
            predicted, scale = predicted + terms[j, k], scale + abs(terms[j, k])
    return (
        math.isfinite(scale) and abs(_score_with(search, (1 << len(terms)) - 1) - predicted) <= 1e-9 * scale
    )


@jit
def _best_evaluated(search: Neighbourhoods, before: float) -> int:
    """The best subset of the first few changes. They are visited in the order of a Gray code, one change apart."""
    subset, best, highest = 0, 0, before
    for step in range(1, 1 << search.evaluated):
        _toggle(search, step & -step)
        subset, score = subset ^ (step & -step), invoke(search.score, 0, 0)
        if score > highest:
            best, highest = subset, score
    _toggle(search, subset)
    return best


@jit
def _best_subset(terms: Array, gains: Array) -> int:
    """The subset with the highest gain under the quadratic.

    The gains of the subsets whose last site is j are those of the subsets of earlier sites, plus what j adds to each.
    """
    gains[0], best, highest = 0.0, 0, 0.0
    for j in range(len(terms)):
        added = gains[1 << j :]
        added[0] = terms[j, j]
        for k in range(j):
            with_both, pair = added[1 << k :], terms[j, k]
            for subset in range(1 << k):
                with_both[subset] = added[subset] + pair
        better = 0
        for subset in range(1 << j):  # Without a branch, this loop is compiled to vector code.
            added[subset] += gains[subset]
            better += added[subset] > highest
        for subset in range(1 << j if better else 0):
            if added[subset] > highest:
                best, highest = 1 << j | subset, added[subset]
    return best


@entry
def improve(search: Neighbourhoods, rng: Stream) -> None:
    """Make the best change in one random neighbourhood after another, for as long as that raises the score."""
    sites, failures, before = search.sites, 0, invoke(search.score, 0, 0)
    for _ in range(MOST_NEIGHBOURHOODS):
        if not search.has_helped and failures >= TRIAL_SHARE * search.patience:
            search.patience = 0
        if failures >= search.patience:
            return
        for k in range(search.others.size):
            chosen = k + below(rng, sites.size - k)
            sites[k], sites[chosen] = sites[chosen], sites[k]
            count = search.counts[sites[k]]
            search.others[k] = (search.codes[sites[k]] + 1 + below(rng, count - 1)) % count
        if not _fit_terms(search, before):
            subset = 0
        elif _is_quadratic(search, before):
            subset = _best_subset(search.terms, search.gains)
        else:
            subset = _best_evaluated(search, before)
        after = _score_with(search, subset) if subset else before
        failures += 1
        if after > before + 1e-12 * (abs(before) + abs(search.terms[0, 0])):  # More than rounding.
            _toggle(search, subset)
            before, failures, search.has_helped = after, 0, True
