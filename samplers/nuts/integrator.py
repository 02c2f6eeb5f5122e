"""Hamiltonian dynamics in whitened coordinates, on rows of `state.rows` given by their addresses.

A whitened move z is the move `scale * B z` of the position. B is symmetric: the identity, a dense
matrix, or the identity plus a few weighted outer products. Momenta are standard normal.
"""

import math
from typing import Any

import numba
import numpy as np

from ppl import plugin
from ppl.plugin import VECTOR_WIDTH, Stream, address, inline, jit, pointer, sum_vector, zero_vector
from ppl.plugin import load_vector as load
from ppl.plugin import store_vector as store

SCALE, GRADIENT, FORCE, MIXED, FIRST_FREE = range(5)
"""The rows that the integrator uses. Rows are padded with zeros to whole vectors."""
GROUP = 4
"""The rows of `state.basis` are taken this many at a time, and padded with rows of zeros."""


@inline
def row(state: Any, index: int) -> int:
    return address(state.rows) + 8 * state.width * index  # type: ignore[no-any-return]


@inline
def copy_row(state: Any, destination: int, source: int) -> None:
    for i in range(0, state.width, VECTOR_WIDTH):
        store(destination, i, load(source, i))


@inline
def evaluate_at(target: Any, position: int, gradient: int) -> float:
    point = numba.carray(pointer(position, np.float64), target.dim)
    return plugin.log_density_and_gradient(
        target, point, numba.carray(pointer(gradient, np.float64), target.dim)
    )


@jit
def _mix(state: Any, source: int) -> int:
    """The row that holds B times the source."""
    width, out, dense = state.width, row(state, MIXED), state.weights.size == 0
    for i in range(0, width, VECTOR_WIDTH):
        store(out, i, zero_vector() if dense else load(source, i))
    for k in range(0, len(state.basis), GROUP):
        first = address(state.basis) + 8 * width * k
        second, third, fourth = first + 8 * width, first + 16 * width, first + 24 * width
        if dense:
            numbers = pointer(source, np.float64)
            a, b, c, d = numbers[k], numbers[k + 1], numbers[k + 2], numbers[k + 3]
        else:
            s = t = u = v = zero_vector()
            for i in range(0, width, VECTOR_WIDTH):
                x = load(source, i)
                s, t = s + x * load(first, i), t + x * load(second, i)
                u, v = u + x * load(third, i), v + x * load(fourth, i)
            weights = pointer(address(state.weights), np.float64)
            a, b = weights[k] * sum_vector(s), weights[k + 1] * sum_vector(t)
            c, d = weights[k + 2] * sum_vector(u), weights[k + 3] * sum_vector(v)
        for i in range(0, width, VECTOR_WIDTH):
            change = a * load(first, i) + b * load(second, i) + (c * load(third, i) + d * load(fourth, i))
            store(out, i, load(out, i) + change)
    return out


@inline
def whitened_force(state: Any, gradient: int) -> int:
    """The row that holds the gradient in whitened coordinates."""
    scale, force = row(state, SCALE), row(state, FORCE)
    for i in range(0, state.width, VECTOR_WIDTH):
        store(force, i, load(scale, i) * load(gradient, i))
    return _mix(state, force) if len(state.basis) else force


@inline
def draw_momentum(state: Any, target: Any, rng: Stream, momentum: int) -> float:
    """Returns the kinetic energy."""
    numbers, squares = pointer(momentum, np.float64), 0.0
    for i in range(target.dim):
        numbers[i] = value = plugin.normal(rng)
        squares += value * value
    return squares / 2


@inline
def set_step(state: Any, step_size: float) -> None:
    """Choose the lengths of the half kick and the drift, which in the plain leapfrog are h / 2 and h.

    Any lengths are reversible and keep volume. These make the step an exact rotation for a Gaussian of
    the given frequency, so the energy error comes only from how far the whitened density is from that.
    """
    state.step_size = step_size
    angle = state.frequency * step_size
    state.kick = math.tan(angle / 2) / state.frequency if angle else step_size / 2
    state.drift = math.sin(angle) / state.frequency if angle else step_size


@inline
def leapfrog(
    state: Any, target: Any, sign: float, position: int, ahead: int, gradient: int, momentum: int
) -> tuple[float, float]:
    """Advance a position, and the momentum half a step `ahead` of it. Write the gradient and momentum there.

    Returns the log-density and the energy.
    """
    scale, drift, kick = row(state, SCALE), sign * state.drift, sign * state.kick
    velocity = _mix(state, ahead) if len(state.basis) else ahead
    for i in range(0, state.width, VECTOR_WIDTH):
        store(position, i, load(position, i) + drift * load(scale, i) * load(velocity, i))
    log_density = evaluate_at(target, position, gradient)
    force, squares = whitened_force(state, gradient), zero_vector()
    for i in range(0, state.width, VECTOR_WIDTH):
        push = kick * load(force, i)
        now = load(ahead, i) + push
        store(momentum, i, now)
        store(ahead, i, now + push)
        squares += now * now
    return log_density, sum_vector(squares) / 2 - log_density
