"""`ppl.odeint`: adaptive Runge-Kutta steps, explicit until the system turns out to be stiff.

Steps end exactly on the output times. The gradient runs back over the accepted steps (a discrete adjoint),
so its cost does not grow with the number of parameters.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import first
from ppl.expressions.graph.finite import vouch_for
from ppl.expressions.graph.node import Node, folded, substitute, value_of, walk
from ppl.expressions.loops.bodies import Body, Looping, part_of, tracer
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate, diff
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_node, as_tensor
from ppl.expressions.ode.control import STATE, TIME, Settings, attempt, first_row, step_back
from ppl.expressions.ode.switches import hidden_pulse_times
from ppl.expressions.ode.system import System, generic_direction
from ppl.native.memory import Array


@dataclass(frozen=True)
class Stepping(Looping):
    """A loop over the solver's steps. `body` is that of the explicit method; the implicit one is built if needed."""

    slope: Body
    settings: Settings

    evaluate_compiled: ClassVar[Callable[[Node, Sequence[Array]], Array]]
    """Set by the compiler. By NumPy, a solve of thousands of small steps would take minutes."""

    def evaluate(self, node: Node, *values: Any) -> Array:
        return Stepping.evaluate_compiled(node, values)

    def cost(self, node: Node) -> float:
        """The number of steps depends on the parameters, so a few hundred are assumed."""
        return 300 * sum(own.op.cost(own) for own in walk(self.body.results) if own.args)

    def stiff_body(self) -> Body:
        raise NotImplementedError


@dataclass(frozen=True)
class Solution(Stepping):
    """The state at each output time. Arguments: the first row, the times, the parameters, their directions."""

    fallible = True

    @property
    def attempts(self) -> int:
        """`max_steps`, and allowances for the output times and for the knots of a table that the slope reads."""
        tables = [node.size for node in walk(self.slope.results) if node.constant and len(node.shape) == 1]
        return self.settings.max_steps + self.settings.outputs + 3 * max(tables, default=0)

    def stiff_body(self) -> Body:
        return attempt(self.slope, self.settings, stiff=True)

    def trivial_arguments(self, node: Node) -> list[Node]:
        row, _, *rest = node.args
        return [row, part_of(row, TIME, ()), *rest]  # Every output time is the start.

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        flat, n = _adjoints(node, adjoint), node.shape[1]
        if index == 0:
            deposit = movement.Deposit(movement.contiguous((n,), STATE), part_of(flat, 0, (n,)))
            return movement.accumulate(node.args[0].shape, [deposit])
        start = n + sum(arg.size for arg in node.args[2:index])
        return part_of(flat, start, node.args[index].shape) if 2 <= index < len(self.slope.inputs) else None


@dataclass(frozen=True)
class SolutionAdjoint(Stepping):
    """The adjoints of the first state and the parameters, end to end. Arguments: the solution, its adjoint, then
    its own arguments.
    """

    def stiff_body(self) -> Body:
        return step_back(self.slope, self.settings, stiff=True)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        raise NotImplementedError("odeint has no second derivatives.")


@functools.lru_cache(maxsize=1)  # The arguments of one node ask in turn.
def _adjoints(node: Node, adjoint: Node) -> Node:
    assert isinstance(node.op, Solution)
    slope, settings = node.op.slope, node.op.settings
    op = SolutionAdjoint(step_back(slope, settings, stiff=False), slope, settings)
    return Node(op, (node, adjoint, *node.args), op.body.results[0].shape, "float")


def odeint(
    function: Callable[..., Operand],
    y0: Operand,
    times: Operand,
    *,
    t0: Operand = None,
    args: Sequence[Any] = (),
    rtol: float = 1e-6,
    atol: float | None = None,
    max_steps: int = 10_000,
) -> Tensor:
    """Solve `dy/dt = function(t, y, *args)` from `y(t0) = y0`, and return y at each of `times`, as rows.

    `t0` is by default the first of `times`, which must not decrease. `function` may use any variable of
    the model, and may be stiff or have switches. A solve that needs more than `max_steps` steps, besides one
    for each output time, rejects the point and is counted. `rtol` and `atol` bound each step's error. `atol` is
    by default 1e-9, and less for a component that has always been smaller than 1.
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
    if not (
        0 <= rtol < 1 and (atol is None or 0 < atol < math.inf) and 0 < operator.index(max_steps) <= 10**7
    ):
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
    stops, rows = _stops(slope, origin, ends)
    settings = Settings(stops.size, rtol, atol, max_steps)
    states = Tensor(_solution(slope, parameters, fixed, y, stops, settings))[rows]
    if states.node.constant and np.isnan(value_of(states.node)).any():
        raise ValueError("odeint failed: the solution is not finite, or needs more than max_steps steps.")
    if not ends.node.constant:
        slopes = scan(lambda _, x: (None, at(*x)), None, (ends, states))[1]
        states = states + fn.stop_gradient(slopes) * (ends - fn.stop_gradient(ends))[:, None]
    return states.reshape(ends.size, *start.shape)


def _stops(slope: Body, origin: Tensor, ends: Tensor) -> tuple[Tensor, Array | slice]:
    """The times at which steps must end, and where the output times are among them."""
    if origin.node.constant and ends.node.constant:
        times = value_of(ends.node)
        if (extra := hidden_pulse_times(slope, float(origin), times[-1])).size:
            stops = np.union1d(times, extra)
            return as_tensor(stops), np.searchsorted(stops, times)
    return ends, slice(None)


def _solution(
    slope: Body, parameters: list[Node], t: Tensor, y: Tensor, times: Tensor, settings: Settings
) -> Node:
    system = System(slope)
    directions = [generic_direction(Tensor(x), k).node for k, x in enumerate(parameters, 1)]
    sensitivity = as_tensor(np.zeros(y.size)) if y.node.constant else generic_direction(y, 0)
    # The first row is built on stand-ins, since the arguments may hold the inputs of an enclosing body.
    arguments = [t.node, ops.to_float(y.node), sensitivity.node, times[-1].node]
    inputs = [tracer(x.shape) for x in arguments]
    known = zip([*inputs, *system.parameters, *system.directions], [*arguments, *parameters, *directions])
    (row,) = substitute([first_row(system, settings, *map(Tensor, inputs))], dict(known))
    op = Solution(attempt(slope, settings, stiff=False), slope, settings)
    node = folded(Node(op, (row, times.node, *parameters, *directions), (times.size, y.size), "float"))
    vouch_for(node, [*arguments, times.node, *parameters])
    return node
