"""The right-hand side of a differential equation, and its derivatives, at any time and state."""

import functools
from collections.abc import Sequence

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.gradient import pull_back, push_forward
from ppl.expressions.graph.movement import Accumulate, Read
from ppl.expressions.graph.node import Node, calls_python, evaluate, substitute, walk
from ppl.expressions.loops.bodies import Body, tracer
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.native.memory import Array

_ARITHMETIC = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.square)

PROBES = 128
DIFFERENCE = 1e-7
"""The step of a finite difference, where an exact derivative is not to be had."""


def generic_direction(x: Tensor, index: int) -> Tensor:
    """A fixed perturbation of x on its own scale. The weights are irregular, so that their effects do not cancel."""
    weights = np.random.default_rng(index).uniform(0.5, 1, x.shape)
    return fn.stop_gradient(weights * fn.maximum(abs(x), 1.0))


def finite_or_zero(x: Tensor) -> Tensor:
    return Tensor(ops.finite_or_zero(x.node))


class System:
    """dy/dt = f(t, y, parameters), from a body with those inputs.

    `directions` stand for a perturbation of each parameter.
    """

    def __init__(self, slope: Body) -> None:
        self.time, self.state, *self.parameters = slope.inputs
        self.rate = slope.results[0]
        self.size = self.state.size
        self.directions = [tracer(parameter.shape) for parameter in self.parameters]
        used = [node.op for node in walk([self.rate]) if node.args]
        self.differentiable = all(op.differentiable for op in used)
        self.polynomial = all(op in _ARITHMETIC or isinstance(op, Read | Accumulate) for op in used)
        self.pinned = [self.state]
        """The inputs that may hold zeros that no parameter can move, as an empty compartment does."""
        self._sensitivity = tracer(self.state.shape)

    @functools.cached_property
    def regrowing(self) -> Array:
        """Which components are like populations: at zero they stay there, and from any other value they can grow.

        Such a one matters however far it falls. This is judged at random positive arguments, which a user's
        Python function is not asked to bear.
        """
        if calls_python([self.rate]):
            return np.zeros(self.size, bool)
        rng = np.random.default_rng(0)
        values = {
            x: 10 ** rng.uniform(-3, 3, (PROBES, *x.shape)) * (x.dtype == "float")
            for x in (self.time, self.state, *self.parameters)
        }
        values[self.state] *= (present := rng.random((PROBES, self.size)) < 0.7)
        (rates,) = evaluate([self.rate], values, batched=True)
        return np.asarray(((rates > 0) & present).any(0) & ~((abs(rates) > 0) & ~present).any(0))

    def at(self, nodes: Sequence[Node], t: Tensor, y: Tensor) -> list[Tensor]:
        """Expressions in the body's inputs, at another time and state."""
        return [*map(Tensor, substitute(nodes, {self.time: t.node, self.state: y.node}))]

    def slope(self, t: Tensor, y: Tensor) -> Tensor:
        return self.at([self.rate], t, y)[0]

    def slopes(self, t: Tensor, y: Tensor, v: Tensor) -> list[Tensor]:
        """The slopes of the state and of its sensitivity v along the directions."""
        known = {self.time: t.node, self.state: y.node, self._sensitivity: v.node}
        return [*map(Tensor, substitute([self.rate, self._variation], known))]

    @functools.cached_property
    def _variation(self) -> Node:
        if not self.differentiable:
            return as_tensor(np.zeros(self.size)).node
        moves = {self.state: self._sensitivity, **dict(zip(self.parameters, self.directions))}
        return derivative(self.rate, {x: move for x, move in moves.items() if x.dtype == "float"})

    def pulled_back(self, seeds: dict[Node, Node], t: Tensor, y: Tensor) -> list[Tensor]:
        """The adjoints of the time, the state and each parameter, given those of expressions in them."""
        stand_ins = {node: tracer(node.shape) for node in seeds}
        found = pull_back(stand_ins, [self.time, self.state, *self.parameters], True, self.pinned)
        known = {self.time: t.node, self.state: y.node, **{stand_ins[node]: seeds[node] for node in seeds}}
        return [*map(Tensor, substitute(found, known))]

    def jacobian(self, t: Tensor, y: Tensor) -> Tensor:
        """df/dy. An infinite element, as of a square root at zero, is left out."""

        def row(_: None, unit: Tensor) -> tuple[None, Tensor]:
            return None, self.pulled_back({self.rate: unit.node}, t, y)[1]

        def column(_: None, unit: Tensor) -> tuple[None, Tensor]:
            step = DIFFERENCE * fn.maximum((abs(y) * unit).sum(), DIFFERENCE)
            return None, (self.slope(t, y + step * unit) - self.slope(t, y)) / step

        matrix = scan(row if self.differentiable else column, None, np.eye(self.size))[1]
        return finite_or_zero(matrix if self.differentiable else matrix.T)


def derivative(result: Node, moves: dict[Node, Node]) -> Node:
    """The directional derivative of a result as some inputs move."""
    try:
        return push_forward(result, moves)
    except NotImplementedError:
        moved = {x: ops.add(x, ops.multiply(DIFFERENCE, move)) for x, move in moves.items()}
        return ops.divide(ops.subtract(substitute([result], moved)[0], result), DIFFERENCE)
