"""When to stop: the precision that a run must reach, and how far some draws are from it."""

import math
import numbers
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import diagnostics
from ppl.native.memory import Array
from ppl.runner.job import Job, checked_count

ESS_FLOOR = 1000
"""With `mcse`. A short run that has missed a tail reports a small error, and would stop just then."""
UNKEPT_ESS = 400
"""The most asked of what is not kept, of which only a bounded number of draws is held."""


@dataclass(frozen=True, kw_only=True)
class Precision:
    """For `sample(until=...)`: go on past `draws` until the draws are this precise.

    `ess` is the least bulk and tail effective sample size, over all chains, of every element of the posterior
    group, a field's sites apart.
    `mcse` maps names to the largest Monte Carlo standard error of their means; `ess` is then at least 1,000,
    and an error of zero does not count. At `max_draws` a chain, the run stops with a warning.
    """

    ess: float | None = None
    mcse: Mapping[str, float] | None = None
    max_draws: int = 1_000_000

    def __post_init__(self) -> None:
        if self.mcse is not None and not isinstance(self.mcse, Mapping):
            raise TypeError(f"mcse maps names to errors, as in mcse={{'a': 0.01}}, but is {self.mcse!r}.")
        if self.ess is None and not self.mcse:
            raise ValueError("Precision needs a goal: ess=, mcse={name: error}, or both.")
        if self.ess is not None:
            _require_positive(self.ess, "ess")
        for name, error in (self.mcse or {}).items():
            _require_positive(error, f"mcse[{name!r}]")
        checked_count(self.max_draws, "max_draws")
        object.__setattr__(self, "mcse", self.mcse and dict(self.mcse))


def _require_positive(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")


def check_precision(until: Any, job: Job) -> None:
    if not isinstance(until, Precision):
        raise TypeError(f"until takes a ppl.Precision, such as ppl.Precision(ess=1000), not {until!r}.")
    for name in until.mcse or {}:
        if job.model.lookup(name, job.model.variables, "mcse").name not in job.keep:
            raise ValueError(f"mcse names {name!r}, whose draws are not kept. Add it to keep.")


def shortfall(
    until: Precision,
    kept: Mapping[str, Array],
    judged: Mapping[str, Array],
    unkept: Collection[str],
    continuous: Collection[str],
) -> tuple[float, str]:
    """By what factor the draws seem too few, and the goal that is furthest off. At most 1 if all are met."""
    wanted = max(until.ess or 0, ESS_FLOOR if until.mcse else 0)
    sizes = []
    for name, draws in judged.items():
        size = np.fmin(diagnostics.ess(draws), diagnostics.ess(draws, "tail"))
        goal = min(wanted, UNKEPT_ESS) if name in unkept else wanted
        # A constant element has no ESS. That is a fault only where the whole of a continuous variable is.
        if not np.isnan(size).all():
            least = float(np.nanmin(size))
            sizes.append((goal / least, f"the ESS of {name} is {least:,.0f}, of {goal:,.0f} wanted"))
        elif name in continuous and np.size(size):
            sizes.append((math.inf, f"{name} has not moved"))
    return max([*(sizes or [(math.inf, "nothing has moved")]), *_errors(until, kept)])


def _errors(until: Precision, kept: Mapping[str, Array]) -> Iterator[tuple[float, str]]:
    for name, goal in (until.mcse or {}).items():
        errors = diagnostics.mcse(kept[name])
        if not np.all(errors > 0):
            yield math.inf, f"{name} has an element that is constant or not finite, so its MCSE is unknown"
        elif np.size(errors):
            worst = float(np.max(errors))
            yield (worst / goal) ** 2, f"the MCSE of {name} is {worst:.3g}, above {goal:.3g}"


def next_length(draws: int, factor: float, until: Precision) -> int:
    """Aim a little past the goal. By small extensions, a run would stop at its first overestimate of the ESS."""
    return min(math.ceil(draws * min(max(1.1 * factor, 1.25), 4)), until.max_draws)
