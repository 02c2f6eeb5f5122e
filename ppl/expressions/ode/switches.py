"""Where the right-hand side of a differential equation jumps or bends, as read from its graph.

Each such place is a zero of a switching function g(t, y, parameters). Steps are made to end there, since
error control sees only the times that a step samples, and would miss a pulse between them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ppl.expressions.external import Call
from ppl.expressions.graph import ops
from ppl.expressions.graph.gradient import pull_back
from ppl.expressions.graph.movement import Accumulate, Read, accumulate, broadcast
from ppl.expressions.graph.node import Node, const, dependents, evaluate, inputs_of, substitute, walk
from ppl.expressions.loops.bodies import Body, tracer
from ppl.expressions.loops.recurrence import Scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.ode.methods import Span
from ppl.expressions.ode.system import System, derivative, finite_or_zero
from ppl.expressions.special.functions import NDTR
from ppl.native.memory import Array

TABULATED, VISITS = 10_001, 101

# Smooth pulses and ramps are built from these, and are centred where the argument is zero.
_CENTRED = {
    ops.square,
    ops.power,
    ops.expit,
    ops.softplus,
    ops.tanh,
    NDTR,
    ops.TABLE["erf"],
    ops.TABLE["erfc"],
}


class Switch(NamedTuple):
    functions: list[Tensor]  # It switches at a zero of any of these.
    branch: Tensor | None  # Its value changes at the switch. None for a place that steps need only visit.
    jumps: bool  # Whether the slope can be discontinuous there.


def _between_integers(x: Tensor) -> Switch:
    below = fn.floor(x)
    return Switch([x - below, x - below - 1], below, True)


def _switch(node: Node, timed: bool) -> Switch | None:
    """The switch in one operation, if it has any. `timed` says that it does not depend on the state."""
    op, (x, *others) = node.op, map(Tensor, node.args)
    if all(arg.dtype != "float" for arg in node.args):
        return None
    if op in (ops.less, ops.less_equal, ops.sign):
        return Switch([x - others[0] if others else x], Tensor(node), True)
    if op in (ops.floor, ops.to_int, ops.rint, ops.remainder):
        return _between_integers(x / others[0] if others else x + 0.5 if op is ops.rint else x)
    if op in (ops.maximum, ops.minimum, ops.absolute):
        gap = x - others[0] if others else x
        return Switch([gap], None if timed else gap < 0, False)
    if timed and op in (ops.sin, ops.cos):  # Their extremes.
        turns = x / math.pi + 0.5 * (op is ops.sin)
        return Switch([turns - fn.rint(turns) + k for k in (-1, 0, 1)], None, False)
    if timed and (op is ops.exp or op in _CENTRED):
        return Switch([x + 1 if op is ops.exp else x], None, False)
    return None


def hidden_pulse_times(slope: Body, start: float, end: float) -> Array:
    """Times to visit for the sake of an `external` or a `scan` that reads the time, whose switches cannot be seen.

    One that reads nothing else is tabulated, and visited wherever it starts or stops rising or falling.
    Any other is visited at regular intervals.
    """
    time, order = slope.inputs[0], walk(slope.results)
    timed, found = dependents(order, [time]), [np.zeros(0)]
    opaque = [node for node in order if node in timed and isinstance(node.op, Call | Scan)]
    for node in opaque:
        if inputs_of([node]) == [time]:
            grid = np.linspace(start, end, TABULATED)
            trend = np.sign(np.diff(np.nan_to_num(evaluate([node], {time: grid}, batched=True)[0]), axis=0))
            found.append(grid[1:-1][(trend[1:] != trend[:-1]).any(1)])
        else:
            found.append(np.linspace(start, end, VISITS))
    return np.concatenate(found)


def _least(x: Tensor) -> Tensor:
    x = x.reshape(-1)
    while (half := -(-x.size // 2)) < x.size:
        x = fn.minimum(x[:half], x[-half:])
    return x[0]


class Switches:
    def __init__(self, system: System) -> None:
        self.system = system
        order = walk([system.rate])
        self._of_state = dependents(order, [system.state])
        varying = dependents(order, [system.time, system.state])
        self._switches = {
            node: switch
            for node in order
            if node in varying and node.args and node.size
            if (switch := _switch(node, node not in self._of_state))
        }
        self.branches = [s.branch.node for s in self._switches.values() if s.branch is not None]

    def _speed(self, g: Tensor) -> Tensor:
        """dg/dt along the solution."""
        return Tensor(derivative(g.node, {self.system.time: const(1.0), self.system.state: self.system.rate}))

    def _waits(self, switches: list[Switch], t: Tensor, y: Tensor) -> Iterator[Tensor]:
        """The time until each function is zero, by one step of Newton's method."""
        waits = [(-g / self._speed(g)).node for switch in switches for g in switch.functions]
        return iter(self.system.at(waits, t, y))

    def time_to_next(self, kind: str, t: Tensor, y: Tensor, beyond: Tensor | float) -> Tensor:
        """The least wait above `beyond` for a "landmark" or a "timed" switch, or for "any" that has branches."""
        chosen = [
            switch
            for node, switch in self._switches.items()
            if (switch.branch is None) == (kind == "landmark")
            if kind != "timed" or node not in self._of_state
        ]
        least = as_tensor(np.inf)
        for k, wait in enumerate(self._waits(chosen, t, y)):
            wait = _least(fn.where(wait > beyond, wait, np.inf))
            least = fn.minimum(least, wait) if k else wait
        return least

    def crossed(self, t: Tensor, y: Tensor, later: Tensor, state: Tensor) -> Tensor:
        """Whether any switch is on different branches at two points."""
        pairs = zip(self.system.at(self.branches, t, y), self.system.at(self.branches, later, state))
        return as_tensor(sum((a != b).sum() for a, b in pairs)) > 0

    def crossing_adjoint(
        self, span: Span, y: Tensor, state: Tensor, seed: Tensor, delay: Tensor
    ) -> list[Tensor]:
        """The adjoints of y and the parameters that arise because a short step, from y to `state`, crosses a switch.

        `seed` is the adjoint of the state, and `delay` that of the time of the crossing, which moves by
        -dg / (dg/dt). The result is empty if no switch can move.
        """
        system, t = self.system, span.start
        jumps = {node: switch for node, switch in self._switches.items() if switch.jumps}
        functions = [(node, g.node) for node, switch in jumps.items() for g in switch.functions]
        movable = dependents(walk(g for _, g in functions), [system.state, *system.parameters])
        if not any(g in movable for _, g in functions):
            return []
        values = system.at([g for _, g in functions], t, y)
        speeds = system.at([self._speed(Tensor(g)).node for _, g in functions], t, y)
        here = [abs(g) < 4 * span.length * abs(speed) for g, speed in zip(values, speeds)]
        # Switches may coincide, as equal lags do. Each takes its own linear effect, and they share the rest.
        effects = self._effects([*jumps], span, y, state, seed)
        own = [fn.where(mask, effects[node], 0.0) for (node, _), mask in zip(functions, here)]
        share = (delay - sum(part.sum() for part in own)) / sum(mask.sum() for mask in here)
        seeds: dict[Node, Node] = {}
        for (_, g), mask, part, speed in zip(functions, here, own, speeds):
            seeds[g] = ops.add(seeds.get(g, 0), fn.where(mask, -(part + share) / speed, 0.0).node)
        return system.pulled_back(seeds, t, y)[1:]

    def _effects(
        self, nodes: list[Node], span: Span, y: Tensor, state: Tensor, seed: Tensor
    ) -> dict[Node, Tensor]:
        """How much each element of some switches lowers `seed @ slope` as it flips, to first order."""
        system = self.system
        shifts, stand_in = {node: tracer(node.shape) for node in nodes}, tracer(seed.shape)
        found = pull_back({_relaxed(system.rate, shifts): stand_in}, [*shifts.values()], sparse=True)
        known = {shift: broadcast(const(0.0), shift.shape) for shift in shifts.values()}
        known.update({system.time: span.start.node, system.state: y.node, stand_in: seed.node})
        pairs = zip(
            substitute(found, known), system.at(nodes, span.start, y), system.at(nodes, span.end, state)
        )
        return {
            node: finite_or_zero(Tensor(slope) * (before.astype(float) - after))
            for node, (slope, before, after) in zip(nodes, pairs)
        }


def _relaxed(root: Node, shifts: dict[Node, Node]) -> Node:
    """The root with shifts added to some nodes, and with conditions as numbers, so that it has a slope in them."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        op, args = node.op, [new.get(arg, arg) for arg in node.args]
        if node in shifts:
            new[node] = ops.add(node, shifts[node])
        elif not any(arg in new for arg in node.args):
            continue
        elif op is ops.where:
            change = ops.strong_multiply(ops.subtract(args[0], node.args[0]), ops.subtract(*node.args[1:]))
            new[node] = ops.add(ops.where(node.args[0], *args[1:]), change)
        elif op in _LOGIC:
            new[node] = _LOGIC[op](*map(Tensor, args)).node
        elif isinstance(op, Accumulate):
            new[node] = accumulate(node.shape, op.split(args))
        elif isinstance(op, ops.Elementwise) or (isinstance(op, Read) and len(args) == 1):
            new[node] = op.rebuild(node, args)
    return new.get(root, root)


_LOGIC: dict[object, Callable[..., Tensor]] = {
    ops.logical_and: lambda a, b: a * b,
    ops.logical_or: lambda a, b: 1 - (1 - a) * (1 - b),
    ops.logical_not: lambda a: 1 - a,
    ops.to_int: lambda a: a,
}
