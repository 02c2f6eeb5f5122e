"""One step of a Runge-Kutta method, and its adjoint: an explicit method, and an implicit one for stiff systems.

Both advance the state y together with its sensitivity v to one fixed perturbation of all parameters.
See Hairer and Wanner, Solving Ordinary Differential Equations II, sections IV.2 and IV.8.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.gradient import pull_back
from ppl.expressions.graph.node import Node, const, substitute
from ppl.expressions.linalg.functions import solve
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.ode.system import System, finite_or_zero


class Span(NamedTuple):
    """A step in time. `end` is `start + length`, but exactly the output time where it reaches one."""

    start: Tensor
    length: Tensor
    end: Tensor

    def at(self, share: float) -> Tensor:
        return self.end if share == 1 else self.start + share * self.length


class Step(NamedTuple):
    """Each list has an entry for y and one for v."""

    values: list[Tensor]
    slopes: list[Tensor]
    errors: list[Tensor]
    fastest_rate: Tensor  # An estimate of the Jacobian's spectral radius, squared.


def _combined(weights: Sequence[float], h: Tensor, slopes: Sequence[Tensor], start: Operand) -> Tensor:
    """start + h * sum(w * k). The newest slope is added last, so that only one multiply-add has to wait for it."""
    *older, (weight, newest) = [(w, k) for w, k in zip(weights, slopes) if w]
    known = start + h * sum(w * k for w, k in older) if older else start
    return as_tensor(known) + (weight * h) * newest


class DormandPrince:
    """The explicit pair of orders 5 and 4 of Dormand and Prince (1980)."""

    NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
    STAGES = (
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    )
    ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

    def step(self, system: System, span: Span, values: list[Tensor], slopes: list[Tensor]) -> Step:
        histories, stages = [[slope] for slope in slopes], []
        for node, weights in zip(self.NODES, self.STAGES):
            stages.append([_combined(weights, span.length, ks, x) for ks, x in zip(histories, values)])
            for ks, slope in zip(histories, system.slopes(span.at(node), *stages[-1])):
                ks.append(slope)
        # The last two stages are at one time, so their difference quotient measures the Jacobian.
        rise = sum(fn.square(ks[-1] - ks[-2]).sum() for ks in histories)
        run = sum(fn.square(a - b).sum() for a, b in zip(*stages[-2:]))
        errors = [_combined(self.ERROR, span.length, ks, 0) for ks in histories]
        return Step(stages[-1], [ks[-1] for ks in histories], errors, as_tensor(rise) / run)

    def adjoint(self, system: System, span: Span, y: Tensor, seed: Tensor) -> list[Tensor]:
        """The adjoints of the time, of y and of the parameters, given that of the state after the step."""
        shift, start = Tensor(system.time), Tensor(system.state)
        span = Span(span.start + shift, span.length, span.end + shift)
        slopes = [system.slope(span.start, start)]
        for node, weights in zip(self.NODES, self.STAGES):
            state = _combined(weights, span.length, slopes, start)
            slopes.append(system.slope(span.at(node), state))
        found = pull_back(
            {state.node: seed.node}, [system.time, system.state, *system.parameters], pinned=system.pinned
        )
        known = {system.time: const(0.0), system.state: y.node}
        return [*map(Tensor, substitute(found, known, _unguarded if system.polynomial else None))]


def _unguarded(node: Node) -> Node:
    """On an accepted step a polynomial's derivatives are finite, so its products need no guard against 0 * inf."""
    return ops.multiply(*node.args) if node.op is ops.strong_multiply else node


class Radau:
    """The implicit Radau IIA method of order 5, which is L-stable, with an error estimate of order 3."""

    NODES = np.array([(4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1])
    # Collocation: row i integrates the quadratic through the three slopes from 0 to node i.
    STAGES = (NODES[:, None] ** [1, 2, 3] / [1, 2, 3]) @ np.linalg.inv(NODES[:, None] ** [0, 1, 2])
    ERROR = np.array([-13 - 7 * math.sqrt(6), -13 + 7 * math.sqrt(6), -1]) / 3
    REAL_EIGENVALUE = 3 + 3 ** (2 / 3) - 3 ** (1 / 3)  # Of the inverse of STAGES.
    NEWTON_ITERATIONS = 4

    def step(self, system: System, span: Span, values: list[Tensor], slopes: list[Tensor]) -> Step:
        h = span.length
        increments, correction, jacobians = self._stages(system, span, stack(values))
        ends = [x + increments[k, -1] for k, x in enumerate(values)]
        raw = h * stack(slopes) + (increments * self.ERROR[:, None]).sum(1)
        # Solving with this matrix damps the stiff components of the estimate, as the method does their error.
        errors = solve(self.REAL_EIGENVALUE * np.eye(system.size) - h * jacobians[0], raw.T).T
        errors = abs(errors) + abs(correction).sum(1)  # An unconverged iteration is an error too.
        fastest = abs((jacobians[-1] * jacobians[-1].T).sum())  # The sum of the squared eigenvalues.
        return Step(ends, system.slopes(span.end, *ends), [errors[0], errors[1]], fastest)

    def adjoint(self, system: System, span: Span, y: Tensor, seed: Tensor) -> list[Tensor]:
        """By the implicit function theorem, which needs no derivative of Newton's iteration."""
        increments, _, jacobians = self._stages(system, span, y[None])
        last = (np.array([0, 0, 1.0])[:, None] * seed).reshape(-1)
        multipliers = solve(self._newton_matrix(span, jacobians).T, last).reshape(3, system.size)
        seeds = span.length * (self.STAGES.T @ multipliers)
        parts = [
            system.pulled_back({system.rate: seeds[i].node}, span.at(node), y + increments[0, i])
            for i, node in enumerate(self.NODES)
        ]
        time, earlier, *terms = (a + b + c for a, b, c in zip(*parts))
        return [time, seed + earlier, *terms]

    def _newton_matrix(self, span: Span, jacobians: Tensor) -> Tensor:
        blocks = self.STAGES[:, None, :, None] * jacobians.swapaxes(0, 1)[None]
        size = 3 * jacobians.shape[-1]
        return as_tensor(np.eye(size) - span.length * blocks.reshape(size, size))

    def _stages(self, system: System, span: Span, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Solve the stage equations for the rows of `values`, which are y and perhaps v, by Newton's method.

        Returns each row's increments to the three stages, their last correction, and the stages' Jacobians.
        """
        times, n = stack([span.at(node) for node in self.NODES]), system.size

        def linearise(_: None, stage: tuple[Tensor, Tensor]) -> tuple[None, tuple[Tensor, Tensor]]:
            t, (y, *v) = stage
            slopes = system.slopes(t, y, *v) if v else [system.slope(t, y)]
            slopes[1:] = map(finite_or_zero, slopes[1:])
            return None, (stack(slopes), system.jacobian(t, y))

        def iterate(carry: tuple[Tensor, ...], _: None) -> tuple[tuple[Tensor, ...], None]:
            stages = (values[:, None] + carry[0]).swapaxes(0, 1)
            slopes, jacobians = scan(linearise, None, (times, stages))[1]
            integrals = (self.STAGES @ slopes.reshape(3, -1)).reshape(slopes.shape).swapaxes(0, 1)
            residual = (span.length * integrals - carry[0]).reshape(len(values), -1)
            correction = solve(self._newton_matrix(span, jacobians), residual.T).T.reshape(carry[0].shape)
            return (carry[0] + correction, correction, jacobians), None

        zeros = np.zeros((len(values), 3, n))
        start = zeros, zeros, np.zeros((3, n, n))
        increments, correction, jacobians = scan(iterate, start, length=self.NEWTON_ITERATIONS)[0]
        return increments, correction, jacobians


Method = DormandPrince | Radau
