"""Saying in the user's terms why the log-density is not finite: which parameter of which term left its range."""

from collections.abc import Callable

import numpy as np

from ppl.distributions.supports import Interval, Support
from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.movement import Accumulate, Read
from ppl.expressions.graph.node import Input, Node, walk
from ppl.expressions.numpy_api.tensor import as_tensor
from ppl.lowering.replica import Replica
from ppl.lowering.space import continuous
from ppl.modeling.debugging import parameter_fault

_TOTAL = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.square, ops.exp, ops.expit)
_MOVES = Input | Read | Accumulate
"""None of these operations makes NaN of finite numbers."""
_DIRECTIONS = 32
_STEPS = 2.0 ** np.arange(-30, 10)
_REACHED = 5.0  # A drop in log-density, of about three standard deviations, beyond which a search ends.


def invalid_parameter(replica: Replica) -> str | None:
    """A parameter of a distribution that is out of its range at the replica's values, if there is one."""
    space = replica.space
    for name, variable in space.model.distributed.items():
        if found := parameter_fault(variable.dist, lambda nodes: replica.evaluate(space.express(nodes))):
            return f"in {variable.noun} {name!r}, {found}"
    return None


def _always_valid(value: Node, domain: Support) -> bool:
    """Whether interval arithmetic shows that a parameter stays in its range, as a positive prior's scale does."""
    if value.constant:
        return True
    if type(domain) is not Interval or not domain.contains(as_tensor(0.0)).node.constant:
        return False
    (low, high), (least, most) = domain.bounds(), bounds(value)
    total = all(node.constant or node.op in _TOTAL or isinstance(node.op, _MOVES) for node in walk([value]))
    return total and low <= least and most <= high


def invalid_parameter_nearby(replica: Replica, log_density: Callable[[], float]) -> str | None:
    """As `invalid_parameter`, at points that a chain could reach from here. The replica is left as it was.

    It walks out along random directions in doubling steps, until the density is low or zero.
    """
    model = replica.space.model
    parameters = (
        p for v in model.distributed.values() for d in v.dist.family() for p in d.parameters.values()
    )
    if all(_always_valid(parameter.value.node, parameter.domain) for parameter in parameters):
        return None
    rng, start, level = np.random.default_rng(0), replica.reals.copy(), log_density()
    names = continuous(model)
    safe: dict[str, int] = {}  # For each variable, how many of the shortest steps have proved harmless.
    try:
        for attempt in range(_DIRECTIONS if names else 0):
            moved = (
                "" if attempt % 4 == 3 else names[rng.integers(len(names))]
            )  # One variable, or "" for all.
            direction = np.zeros(start.size)
            for span in (replica.slices[name] for name in ([moved] if moved else names)):
                direction[span] = rng.normal(size=span.stop - span.start)
            skipped = safe.get(moved, 0)
            for k, step in enumerate(_STEPS[skipped:] * rng.uniform(1, 2), skipped):
                replica.reals[:] = start + step * direction
                if not (value := log_density()) > level - _REACHED:
                    safe[moved] = max(k - 3, 0)
                    break
            if not np.isfinite(value) and (found := invalid_parameter(replica)):
                return found
        return None
    finally:
        replica.reals[:] = start
