"""Where the right-hand side of a differential equation jumps or bends, as read from its graph.

Each such place is a zero of a switching function g(t, y, parameters). Steps are made to end there, since
error control sees only the times that a step samples, and would miss a pulse between them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node, const, dependents, walk
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.ode.system import System, derivative
from ppl.expressions.special.functions import NDTR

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
    branch: (
        Tensor | None
    )  # Changes when it does. None if nothing switches, and the place is only worth a visit.
    jumps: bool  # Whether the slope can be discontinuous there.


def _between_integers(x: Tensor, jumps: bool = True) -> Switch:
    below = fn.floor(x)
    return Switch([x - below, x - below - 1], below if jumps else None, jumps)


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
        return _between_integers(x / math.pi + 0.5 * (op is ops.sin), jumps=False)
    if timed and (op is ops.exp or op in _CENTRED):
        return Switch([x + 1 if op is ops.exp else x], None, False)
    return None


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

    def crossing_adjoint(self, t: Tensor, y: Tensor, h: Tensor, adjoint: Tensor) -> list[Tensor] | None:
        """The adjoints of y and the parameters, given that of the time of a switch within a short step h of t.

        That time moves by -dg / (dg/dt). Switches that coincide, as where one pulse ends and the next
        begins, share it equally. The result is None if no switch can move.
        """
        system = self.system
        functions = [g for switch in self._switches.values() if switch.jumps for g in switch.functions]
        movable = dependents(walk(g.node for g in functions), [system.state, *system.parameters])
        moving = {g.node: self._speed(g).node for g in functions if g.node in movable}
        if not moving:
            return None
        values, speeds = system.at([*moving], t, y), system.at([*moving.values()], t, y)
        here = [abs(g) < 4 * h * abs(speed) for g, speed in zip(values, speeds)]
        share = adjoint / sum(mask.sum() for mask in here)
        seeds = [fn.where(mask, -share / speed, 0.0).node for mask, speed in zip(here, speeds)]
        return system.pulled_back(dict(zip(moving, seeds)), t, y)[1:]
