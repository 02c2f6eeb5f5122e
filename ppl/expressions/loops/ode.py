"""`ppl.odeint`: Dormand and Prince's (1980) Runge-Kutta pair of orders 5 and 4, with error control.

One attempted step is an expression, which a loop repeats. Steps end exactly on the output times. The
gradient runs back over the accepted steps, so it is that of the computed solution, and its cost does not
grow with the number of parameters.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import first
from ppl.expressions.graph.gradient import pull_back
from ppl.expressions.graph.node import Node, folded, substitute, value_of
from ppl.expressions.loops.bodies import (
    Body,
    Looping,
    Unrolled,
    is_short,
    is_worth_unrolling,
    packed,
    part_of,
    tracer,
)
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate, diff
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_node, as_tensor
from ppl.native.memory import Array

_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

# A row of the tape: the time, the step to try next, the step that led here, how many output times are behind,
# whether that step was good (1), too long (0) or hopeless (-1), then the state and its slope.
TIME, NEXT_STEP, STEP, OUTPUTS, VERDICT, STATE = range(6)


@dataclass(frozen=True)
class Solution(Looping):
    """The state at each output time. Arguments: the first row, the times, then the parameters.

    The body attempts a step, from a row to the next. `slope` is of the time, the state and the parameters.
    """

    slope: Body
    attempts: int
    fallible = True

    def tape(self, row: Array, times: Array, *parameters: Array) -> tuple[list[tuple[Array, Array]], Array]:
        """For a batch: the rows before and after each attempt, and which members reached the end."""
        batch = max(map(len, (row, times, *parameters)))
        row = np.broadcast_to(row, (batch, row.shape[1])).copy()
        steps: list[tuple[Array, Array]] = []
        while (going := (row[:, OUTPUTS] < times.shape[1]) & (row[:, VERDICT] >= 0)).any():
            if len(steps) == self.attempts:
                break
            new = self.body.evaluate(row, times, *parameters)[0].copy()
            new[~going, VERDICT] = np.minimum(row[~going, VERDICT], 0)
            steps.append((row, new))
            row = np.where(new[:, VERDICT, None] > 0, new, row)
            row[:, [NEXT_STEP, VERDICT]] = new[:, [NEXT_STEP, VERDICT]]
        return steps, row[:, OUTPUTS] == times.shape[1]

    def evaluate(self, node: Node, *values: Any) -> Array:
        steps, finished = self.tape(*values)
        states = np.empty((len(finished), *node.shape))
        for old, new in steps:
            (good,) = np.nonzero(new[:, VERDICT] > 0)
            states[good, old[good, OUTPUTS].astype(int)] = new[good, STATE : STATE + node.shape[1]]
        return np.where(finished[:, None, None], states, np.nan)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        flat, n = _adjoints(node, adjoint), node.shape[1]
        if index == 0:
            deposit = movement.Deposit(movement.contiguous((n,), STATE), part_of(flat, 0, (n,)))
            return movement.accumulate(node.args[0].shape, [deposit])
        start = n + sum(arg.size for arg in node.args[2:index])
        return part_of(flat, start, node.args[index].shape) if index > 1 else None


@dataclass(frozen=True)
class SolutionAdjoint(Looping):
    """The adjoints of the first state and of the parameters, end to end.

    Arguments: the solution, its adjoint, then its own arguments. The body goes back over one step: it takes
    the adjoints so far, the rows before and after, the solution's adjoint and the parameters.
    """

    def evaluate(self, node: Node, *values: Any) -> Array:
        solver = node.args[0].op
        assert isinstance(solver, Solution)
        steps, finished = solver.tape(*values[2:])
        totals = np.zeros((1, node.size))
        for old, new in reversed(steps):
            earlier = self.body.evaluate(totals, old, new, values[1], *values[4:])[0]
            totals = np.where(new[:, VERDICT, None] > 0, earlier, totals)
        return np.where(finished[:, None], totals, np.nan)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        raise NotImplementedError("odeint has no second derivatives.")


def odeint(
    function: Callable[..., Operand],
    y0: Operand,
    times: Operand,
    *,
    t0: Operand = None,
    args: Sequence[Any] = (),
    rtol: float = 1e-6,
    atol: float = 1e-9,
    max_steps: int = 10_000,
) -> Tensor:
    """Solve dy/dt = function(t, y, *args) from y(t0) = y0, and return y at each of `times`, as rows.

    `t0` is by default the first of `times`, which must not decrease. `function` may use any variable of
    the model. The system must not be stiff: a solve that needs more than `max_steps` steps, besides one for
    each output time, rejects the point and is counted.
    """
    start, ends = as_tensor(y0, "y0 of odeint"), as_tensor(times, "times of odeint")
    if ends.ndim != 1 or not ends.size or not start.size:
        raise ValueError(
            f"odeint needs a vector of times and a state, not shapes {ends.shape} and {start.shape}."
        )
    origin = ends[0] if t0 is None else as_tensor(t0, "t0 of odeint")
    if origin.shape:
        raise ValueError(f"odeint's t0 must be one number, but has shape {origin.shape}.")
    gaps = diff(concatenate([origin[None], ends]))
    if gaps.node.constant and (bad := ~((value_of(gaps.node) >= 0) & np.isfinite(value_of(gaps.node)))).any():
        found = first(bad, value_of(ends.node))
        raise ValueError(f"odeint's times must be finite and never decrease from t0 on, but have {found}.")
    if not (0 <= rtol < 1 and 0 < atol < math.inf and 0 < operator.index(max_steps) <= 10**7):
        raise ValueError(
            f"odeint needs 0 <= rtol < 1, atol > 0 and max_steps from 1 to 10 million, not {rtol}, {atol} and "
            f"{max_steps}."
        )
    time, state = tracer(()), tracer((start.size,))
    rate = as_node(function(Tensor(time), Tensor(state).reshape(start.shape), *args), "slope of odeint")
    if rate.shape != start.shape:
        raise ValueError(f"odeint's function returns shape {rate.shape}, but y0 has {start.shape}.")
    slope, parameters = Body.closing([time, state], [ops.to_float(movement.reshape(rate, state.shape))])

    def at(t: Tensor, y: Tensor) -> Tensor:
        return Tensor(slope.at([t.node, y.node, *parameters])[0])

    # The solver holds the times fixed. Moving one moves the state along its slope, which these zeros add.
    y, fixed = start.reshape(-1), fn.stop_gradient(origin)
    y = y if origin.node.constant else y - at(fixed, y) * (origin - fixed)
    header = [fixed, (ends[-1] - fixed) / 100, as_tensor(np.zeros(3))]
    row = packed([part.node for part in (*header, y, fn.stop_gradient(at(fixed, y)))])
    op = Solution(_attempt(slope, ends.size, rtol, atol), slope, max_steps + ends.size)
    states = Tensor(folded(Node(op, (row, ends.node, *parameters), (ends.size, y.size), "float")))
    if states.node.constant and np.isnan(value_of(states.node)).any():
        raise ValueError("odeint failed: the solution is not finite, or needs more than max_steps steps.")
    if not ends.node.constant:
        slopes = scan(lambda _, x: (None, at(*x)), None, (ends, states))[1]
        states = states + fn.stop_gradient(slopes) * (ends - fn.stop_gradient(ends))[:, None]
    return states.reshape(ends.size, *start.shape)


def _combined(weights: Sequence[float], h: Tensor, slopes: Sequence[Tensor], start: Operand) -> Tensor:
    """The newest slope comes last, so that one multiply-add is all that waits for it."""
    return functools.reduce(
        operator.add, [(w * h) * k for w, k in zip(weights, slopes) if w], as_tensor(start)
    )


def _stages(slope: Body, t: Tensor, y: Tensor, h: Tensor, slopes: list[Tensor]) -> Tensor:
    """The state after a step. `slopes` starts with the one at y, and gains the rest."""
    for weights in _STAGES:
        state = _combined(weights, h, slopes, y)
        slopes.append(_slope(slope, t + round(math.fsum(weights), 14) * h, state))
    return state


def _slope(slope: Body, t: Tensor, y: Tensor) -> Tensor:
    return Tensor(slope.at([t.node, y.node, *slope.inputs[2:]])[0])


def _body(slope: Body, inputs: Sequence[Node], parts: Sequence[Node]) -> Body:
    """A body of these inputs and then the parameters, whose result is the parts end to end."""
    if is_worth_unrolling(parts, inputs):
        graph = Unrolled(parts, inputs, {})
        parts = [
            x for part in parts for x in (graph.elements(part) if is_short(part) else [graph.whole(part)])
        ]
    return Body.closing([*inputs, *slope.inputs[2:]], [packed(parts)])[0]


def _attempt(slope: Body, count: int, rtol: float, atol: float) -> Body:
    n = slope.results[0].size
    row, times = Tensor(tracer((STATE + 2 * n,))), Tensor(tracer((count,)))
    t, wish, y, slopes = row[TIME], row[NEXT_STEP], row[STATE : STATE + n], [row[STATE + n :]]
    target = Tensor(movement.take(times.node, row[OUTPUTS].node))
    arrives = target - t <= wish
    h = fn.where(arrives, target - t, wish)
    state = _stages(slope, t, y, h, slopes)
    scale = 1 / (atol + rtol * fn.maximum(abs(y), abs(state)))
    # The sum of squares, not their mean, so that a quiet part of a large system cannot hide an error.
    error = fn.square(_combined(_ERROR, h, slopes, 0) * scale).sum()
    good = error <= 1
    factor = 0.9 * fn.exp(-0.1 * fn.log(error))
    proposed = h * fn.where(factor > 0.2, fn.where(factor < 5, factor, 5.0), 0.2)
    following = fn.where(good & arrives & (proposed < wish), wish, proposed)
    hopeless = ~(h >= 0) | (~good & (t + following == t))
    verdict = fn.where(hopeless, -1.0, fn.where(good, 1.0, 0.0))
    parts = [
        fn.where(arrives, target, t + h),
        following,
        h,
        row[OUTPUTS] + arrives,
        verdict,
        state,
        slopes[-1],
    ]
    return _body(slope, [row.node, times.node], [part.node for part in parts])


@functools.lru_cache(maxsize=1)  # The arguments of one node ask in turn.
def _adjoints(node: Node, adjoint: Node) -> Node:
    assert isinstance(node.op, Solution)
    slope, n = node.op.slope, node.shape[1]
    variables = slope.inputs[1:]
    inputs = [tracer((sum(x.size for x in variables),)), *(tracer(node.args[0].shape) for _ in range(2))]
    inputs.append(tracer(node.shape))
    totals, old, new, seeds = map(Tensor, inputs)
    y = Tensor(variables[0])
    state = _stages(slope, old[TIME], y, new[STEP], [_slope(slope, old[TIME], y)])
    direct = Tensor(movement.take(seeds.node, (old[OUTPUTS] * n + np.arange(n)).node))
    seed = totals[:n] + fn.where(new[OUTPUTS] > old[OUTPUTS], direct, 0.0)
    found = pull_back({state.node: seed.node}, variables)
    earlier, *terms = substitute(found, {y.node: old[STATE : STATE + n].node})
    parts, start = [earlier], n
    for term in terms:
        parts.append(ops.add(part_of(totals.node, start, term.shape), term))
        start += term.size
    return Node(
        SolutionAdjoint(_body(slope, inputs, parts)), (node, adjoint, *node.args), totals.shape, "float"
    )
