"""Hamiltonian dynamics in whitened coordinates, on rows of `state.rows` given by their addresses.

A whitened move z is the move `scale * B z` of the position. B is symmetric: the identity, a dense
matrix, or the identity plus a few weighted outer products. Momenta are standard normal, so the
mass matrix is the inverse of `diag(scale) B B diag(scale)`.
"""

import math
from typing import TypeAlias

import numba
import numpy as np

from ppl import plugin
from ppl.plugin import Array, Stream, Target, inline, jit
from ppl.plugin.lowlevel import VECTOR_WIDTH, address, aligned, padded, pointer, sum_vector, zero_vector
from ppl.plugin.lowlevel import load_vector as load
from ppl.plugin.lowlevel import store_vector as store
from ppl.samplers.adaptation.metric import GROUP
from ppl.samplers.nuts.state import NUTSState, Tuning

GRADIENT, FORCE, MIXED, FIRST_FREE = range(4)
"""The rows that the integrator uses. Rows are padded with zeros to whole vectors."""
Point: TypeAlias = tuple[int, int, int]
"""The rows of a position, its momentum, and the momentum half a step ahead."""


@inline
def row(state: NUTSState, index: int) -> int:
    return address(state.rows) + 8 * state.width * index  # type: ignore[no-any-return]


@inline
def copy_row(state: NUTSState, destination: int, source: int) -> None:
    for i in range(0, state.width, VECTOR_WIDTH):
        store(destination, i, load(source, i))


@inline
def evaluate_at(target: Target, position: int, gradient: int) -> float:
    point = numba.carray(pointer(position, np.float64), target.dim)
    return plugin.log_density_and_gradient(
        target, point, numba.carray(pointer(gradient, np.float64), target.dim)
    )


@inline
def _mix_dense(state: NUTSState, tuning: Tuning, source: int, out: int) -> None:
    """The matrix is stored as panels of eight columns, so that each panel's sum stays in registers."""
    numbers, panel, count = pointer(source, np.float64), address(tuning.basis), len(tuning.basis)
    for i in range(0, state.width, VECTOR_WIDTH):
        s = t = u = v = zero_vector()
        for k in range(0, count, GROUP):
            s, t = s + numbers[k] * load(panel, 0), t + numbers[k + 1] * load(panel, VECTOR_WIDTH)
            u = u + numbers[k + 2] * load(panel, 2 * VECTOR_WIDTH)
            v = v + numbers[k + 3] * load(panel, 3 * VECTOR_WIDTH)
            panel += 8 * GROUP * VECTOR_WIDTH
        store(out, i, (s + t) + (u + v))


@jit
def _mix_low_rank(state: NUTSState, tuning: Tuning, source: int, out: int) -> None:
    width, weights = state.width, pointer(address(tuning.weights), np.float64)
    for k in range(0, len(tuning.basis), GROUP):
        first = address(tuning.basis) + 8 * width * k
        second, third, fourth = first + 8 * width, first + 16 * width, first + 24 * width
        s = t = u = v = zero_vector()
        for i in range(0, width, VECTOR_WIDTH):
            x = load(source, i)
            s, t = s + x * load(first, i), t + x * load(second, i)
            u, v = u + x * load(third, i), v + x * load(fourth, i)
        a, b = weights[k] * sum_vector(s), weights[k + 1] * sum_vector(t)
        c, d = weights[k + 2] * sum_vector(u), weights[k + 3] * sum_vector(v)
        before = out if k else source
        for i in range(0, width, VECTOR_WIDTH):
            total = load(before, i) + a * load(first, i) + b * load(second, i)
            store(out, i, total + c * load(third, i) + d * load(fourth, i))


@inline
def _mix(state: NUTSState, tuning: Tuning, source: int) -> int:
    """The row that holds B times the source."""
    if len(tuning.basis) == 0:
        return source
    out = row(state, MIXED)
    if tuning.weights.size:
        _mix_low_rank(state, tuning, source, out)
    else:
        _mix_dense(state, tuning, source, out)
    return out


def laid_out(directions: Array, stretches: Array, dense: bool) -> tuple[Array, Array]:
    """The `basis` and `weights` of the B that stretches these orthonormal rows. A dense one has no weights.

    The basis is padded with rows of zeros to a multiple of GROUP.
    """
    rank, dim = directions.shape
    basis = aligned((-(-(dim if dense else rank) // GROUP) * GROUP, padded(dim)))
    if not dense:
        basis[:rank, :dim] = directions
        return basis, np.append(stretches - 1, np.zeros(len(basis) - rank))
    basis[:dim, :dim] = (directions.T * (stretches - 1)) @ directions + np.eye(dim)
    basis.ravel()[:] = basis.reshape(len(basis), -1, VECTOR_WIDTH).swapaxes(0, 1).ravel()
    return basis, np.empty(0)


@inline
def whitened_force(state: NUTSState, tuning: Tuning, gradient: int) -> int:
    """The row that holds the gradient in whitened coordinates."""
    scale, force = address(tuning.scale), row(state, FORCE)
    for i in range(0, state.width, VECTOR_WIDTH):
        store(force, i, load(scale, i) * load(gradient, i))
    return _mix(state, tuning, force)


@inline
def draw_momentum(state: NUTSState, target: Target, rng: Stream, momentum: int) -> float:
    """Returns the kinetic energy."""
    numbers, squares = pointer(momentum, np.float64), 0.0
    for i in range(target.dim):
        numbers[i] = value = plugin.normal(rng)
        squares += value * value
    return squares / 2


@inline
def set_step(state: NUTSState, step_size: float, frequency: float) -> None:
    """Choose the lengths of the half kick and the drift, which in the plain leapfrog are h / 2 and h.

    This fitted leapfrog is our own. It is exact because a kick, a drift and the same kick are reversible and
    keep volume whatever their lengths. These lengths follow a Gaussian of the given frequency without error,
    so the energy error comes only from how far the whitened density is from that.
    """
    state.step_size = step_size
    angle = frequency * step_size
    state.kick = math.tan(angle / 2) / frequency if angle else step_size / 2
    state.drift = math.sin(angle) / frequency if angle else step_size


@jit
def leapfrog(
    state: NUTSState, tuning: Tuning, target: Target, sign: float, start: Point, end: Point, gradient: int
) -> tuple[float, float]:
    """One step. The two points may share rows. Returns the log-density and the energy, and writes the gradient."""
    scale, drift, kick = address(tuning.scale), sign * state.drift, sign * state.kick
    (origin, _, midway), (position, momentum, ahead) = start, end
    velocity = _mix(state, tuning, midway)
    for i in range(0, state.width, VECTOR_WIDTH):
        store(position, i, load(origin, i) + drift * load(scale, i) * load(velocity, i))
    log_density = evaluate_at(target, position, gradient)
    force, squares = whitened_force(state, tuning, gradient), zero_vector()
    for i in range(0, state.width, VECTOR_WIDTH):
        push = kick * load(force, i)
        now = load(midway, i) + push
        store(momentum, i, now)
        store(ahead, i, now + push)
        squares += now * now
    state.n_steps += 1
    return log_density, sum_vector(squares) / 2 - log_density
