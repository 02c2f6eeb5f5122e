"""Why a model's log-density is not finite at a point, in the user's terms."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import Interval
from ppl.expressions.graph.data import first
from ppl.expressions.graph.node import Node
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.variables import Likelihood, Prior, Variable
from ppl.native.memory import Array

Evaluator: TypeAlias = Callable[[Sequence[Node]], Sequence[Array]]
"""Gives the values of expressions in a model's variables, at one point."""


class Terms(dict[str, float]):
    """Each named term's log-density. `faults` says why each one that is not finite is so. Printing shows both."""

    def __init__(self, totals: Mapping[str, float], faults: Mapping[str, str]) -> None:
        super().__init__(totals)
        self.faults = dict(faults)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        rows = (
            f"{name:<{width}} {total:>12.6g}  {self.faults.get(name, '')}" for name, total in self.items()
        )
        return "\n".join(row.rstrip() for row in rows)


def parameter_fault(dist: Distribution, evaluate: Evaluator) -> str | None:
    """A parameter that is out of its range, with its element and value, if there is one."""
    for member in dist.family():
        for name, (value, domain, *_) in member.parameters.items():
            if (valid := domain.contains(value).node).constant:
                continue
            values, inside = evaluate([value.node, valid])
            if not inside.all():
                bad = domain.violations(values) if np.isfinite(values).all() else ~np.isfinite(values)
                if not bad.any():  # The range depends on another variable.
                    bad = (inside == 0).reshape(inside.shape + (1,) * domain.event_ndim)
                fault = domain.fault(*np.broadcast_arrays(bad, values))
                return f"{type(member).__name__}'s {name} must be {domain}, but {fault}"
    return None


def term_fault(variable: Variable, term: Array, evaluate: Evaluator) -> str:
    """Why a variable's term, given event by event, is not finite."""
    if isinstance(variable, Prior | Likelihood):
        if found := parameter_fault(variable.dist, evaluate):
            return found
        support = variable.dist.support
        values, inside = evaluate([variable.node, support.contains(Tensor(variable.node)).node])
        bad = (inside == 0).reshape(inside.shape + (1,) * support.event_ndim) & ~np.isnan(values)
        if isinstance(support, Interval) and support.discrete:
            bad = bad | (values % 1 > 0)
        if bad.any():
            return f"its value must be {support}, but {support.fault(bad, values)}"
        for member in variable.dist.family():
            for name, parameter in member.parameters.items():
                (values,) = evaluate([parameter.value.node])
                if (bad := np.isnan(values) if parameter.infinite else ~np.isfinite(values)).any():
                    return f"{type(member).__name__}'s {name} is {first(bad, values)}"
    bad = ~np.isfinite(term)
    return f"its log-density is {first(bad, term)}" if bad.any() else "its sum overflows"
