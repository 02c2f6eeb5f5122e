"""Large neighbourhood search: the best joint change of a few sites, found by enumeration.

Under a penalty on a weighted total, as in a knapsack, single changes freeze long before the temperature is low enough
for the objective to count. Among all joint changes of 16 sites, however, many keep the total.
"""

import numpy as np

from ppl.compiler.program import Context, invoke
from ppl.lowering.replica import Replica
from ppl.native.jit import entry, inline, jit
from ppl.native.memory import Array
from ppl.native.random import Stream, below
from ppl.native.record import Handle, Workspace

SITES = 16
"""Each of this many random sites keeps its value or takes one other."""
PATIENCE, OPERATIONS = 64, 6e8
"""A search ends when this many neighbourhoods in a row have failed, or as many as cost this much."""
TRIAL_SHARE = 0.1
"""A chain gives up for good if this share of its patience brings no success at all."""
MOST_NEIGHBOURHOODS = 1024
GLANCE = 4
"""A neighbourhood is given up unless most pairs among this many of its sites interact."""


class Neighbourhoods(Workspace):
    """`improve` raises the `score` of a replica by changing its discrete fields."""

    codes: Array
    counts: Array  # Each site's number of values.
    score: Handle
    sites: Array  # All, with the chosen ones first.
    others: Array  # For each chosen site, the value that it does not hold.
    terms: Array  # What each change adds to the score, on the diagonal, and below that what each pair adds besides.
    gains: Array  # For each subset of the changes, whose bits are its index.
    patience: int
    has_helped: bool = False

    def __init__(self, replica: Replica, score: Context) -> None:
        counts = np.zeros(replica.codes.size, np.int16)
        for name, levels in replica.space.levels.items():
            counts[replica.slices[name]] = len(levels)
        size = min(SITES, counts.size)
        patience = min(PATIENCE, int(OPERATIONS / (size * (size + 1) / 2 * score.program.cost + 2**size)))
        super().__init__(
            codes=replica.codes,
            counts=counts,
            score=score,
            sites=np.arange(counts.size if patience else 0),
            others=np.zeros(size, np.uint8),
            terms=np.zeros((size, size)),
            gains=np.empty(2**size),
            patience=patience if size else 0,
        )


@inline
def _toggle(search: Neighbourhoods, subset: int) -> None:
    for k in range(search.others.size):
        if subset >> k & 1:
            site = search.sites[k]
            search.codes[site], search.others[k] = search.others[k], search.codes[site]


@jit
def _score_with(search: Neighbourhoods, subset: int) -> float:
    _toggle(search, subset)
    score: float = invoke(search.score, 0, 0)
    _toggle(search, subset)
    return score


@jit
def _fit_terms(search: Neighbourhoods, before: float) -> bool:
    """The quadratic through the changes of one site and of two. False if the sites seldom interact."""
    terms, interacting = search.terms, 0
    for j in range(len(terms)):
        if j == GLANCE and 4 * interacting <= GLANCE * (GLANCE - 1):
            return False
        terms[j, j] = _score_with(search, 1 << j) - before
        for k in range(j):
            terms[j, k] = _score_with(search, 1 << j | 1 << k) - before - terms[j, j] - terms[k, k]
            interacting += abs(terms[j, k]) > 1e-9 * (abs(terms[j, j]) + abs(terms[k, k]))
    return True


@jit
def _best_subset(terms: Array, gains: Array) -> int:
    """Each site doubles the table of subsets. What it adds to each of them is built up by doubling too."""
    gains[0], best, highest = 0.0, 0, 0.0
    for j in range(len(terms)):
        added = gains[1 << j :]
        added[0] = terms[j, j]
        for k in range(j):
            with_both, pair = added[1 << k :], terms[j, k]
            for subset in range(1 << k):
                with_both[subset] = added[subset] + pair
        for subset in range(1 << j):
            added[subset] += gains[subset]
            if added[subset] > highest:
                best, highest = 1 << j | subset, added[subset]
    return best


@entry
def improve(search: Neighbourhoods, rng: Stream) -> None:
    """The quadratic is exact for a pairwise energy. For any other it is a guess, which the score then checks."""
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
        subset = _best_subset(search.terms, search.gains) if _fit_terms(search, before) else 0
        after = _score_with(search, subset) if subset else before
        failures += 1
        if after > before + 1e-12 * (abs(before) + abs(search.terms[0, 0])):  # More than rounding.
            _toggle(search, subset)
            before, failures, search.has_helped = after, 0, True
