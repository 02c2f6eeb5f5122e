"""A chain's start by Pathfinder. Each chain follows a path of its own, so no disagreement between them is hidden."""

import math

import numpy as np

from ppl.plugin import OK, Callback, Target
from ppl.samplers.adaptation.pathfinder import MOST_DENSE, Approximation, approximate, evaluate
from ppl.samplers.nuts.adaptation import metric_fields
from ppl.samplers.nuts.state import Tuning

LEAST_COST, LEAST_COST_AN_ELEMENT = 1e6, 1e4
"""A start saves some hundreds of gradients, and far more time where a solver is slow far from the mode. If a gradient
takes fewer operations than these, that is less than the path's own time in Python."""
PATH_GRADIENTS = 150
RETRIES, MOST_RETRIED = 2, 50
"""Only paths in up to this many dimensions are tried again. In more, a close fit is rare and a path is costly."""
NEGLIGIBLE = 20.0
"""A later path replaces the first only if its ELBO is higher by this plus the dimension, so no real mode is lost."""


def starter(target: Target, tuning: Tuning, form: str) -> Callback | None:
    """A function of a seed that moves the chain to a draw from its approximation, or None where that would not pay.

    A close approximation also becomes the first metric, unless another `form` than the dense one was asked for.
    """
    costly = target.gradient_cost > LEAST_COST + LEAST_COST_AN_ELEMENT * target.dim
    if not (costly and target.is_whole) or target.has_init:
        return None

    def start(seed: int) -> int:
        rng = np.random.default_rng(seed % 2**64)
        if (found := _search(target, rng)) is None:
            return OK
        points = found.normal.points(rng.standard_normal((2, target.dim)))
        values, _ = evaluate(target, points)
        if values.max() > -math.inf:
            target.position[:] = points[values.argmax()]
            if _is_close(found) and form in ("auto", "dense") and target.dim <= MOST_DENSE:
                _, scale, directions, stretches = found.normal
                for name, value in metric_fields(scale, directions, stretches, True, 1.0, 2.0).items():
                    tuning[name] = value
                tuning.from_pathfinder = True
        return OK

    return Callback(start, 1)


def _is_close(found: Approximation) -> bool:
    return found.error < 1 + math.sqrt(found.normal.mean.size) / 2


def _search(target: Target, rng: np.random.Generator) -> Approximation | None:
    """An optimiser ends in a negligible mode, or strays along a ridge, more often than a chain does.

    So a second path starts near the first, and a third anywhere if there is still no close approximation.
    """
    best = approximate(target, target.position.copy(), rng, PATH_GRADIENTS)
    for retry in range(RETRIES if target.dim <= MOST_RETRIED else 0):
        if retry and best and _is_close(best):
            break
        point = rng.uniform(-2, 2, target.dim) if retry else target.position + rng.uniform(-1, 1, target.dim)
        other = approximate(target, point, rng, PATH_GRADIENTS)
        if other and (not best or other.elbo > best.elbo + NEGLIGIBLE + target.dim):
            best = other
        elif other and best and other.elbo > best.elbo - NEGLIGIBLE - target.dim:
            break  # They are about as good, so a third would gain nothing.
    return best
