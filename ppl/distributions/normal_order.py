"""The probability that independent normal values with unit variance are in increasing order.

Their differences are normal, with mean d and the tridiagonal covariance T = (-1, 2, -1). Inverting the Laplace
transform of the event that all are positive gives, for any c > 0 and with t = c + iu,

    P = integral over u of exp(t . d + t . T t / 2) / prod(2 pi t).

T joins only neighbours, so this is a chain of one-dimensional integrals, in which the trapezoid rule converges
exponentially. With c at the saddle point the terms do not cancel, so P has a small relative error however small it is.
This way of computing it is our own.
"""

import math
from typing import TypeAlias

import numpy as np

from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import diff, moveaxis
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

Pair: TypeAlias = tuple[Tensor, Tensor]
PERIOD = 22
"""The nodes are 2 pi / PERIOD apart. With c of at least 1, the trapezoid rule's error is about exp(-PERIOD)."""
WIDEST_GAP = 9.5
"""Neighbours that are further apart than this are always in order, so they are moved closer."""


def log_normal_order(means: Tensor) -> Tensor:
    """log P(X[0] < X[1] < ...) along the last axis."""
    count, gaps = means.shape[-1], diff(means, axis=-1)
    neighbours = np.eye(count - 1, k=1) + np.eye(count - 1, k=-1)
    c = _saddle_point(fn.stop_gradient(gaps), neighbours)
    pull = 2 * c - c @ neighbours
    tilted = fn.minimum(gaps + pull, WIDEST_GAP)

    # The integrand at -u is the conjugate of that at u, so only u >= 0 is held, as real and imaginary parts.
    u = np.arange(0, 4 * math.sqrt(count), 2 * math.pi / PERIOD)
    weights = np.where(u > 0, 1, 0.5) / PERIOD
    same, opposite = (weights[:, None] * np.exp(-0.5 * (u[:, None] + sign * u) ** 2) for sign in (-1, 1))
    # Each difference has the factor exp(iu tilted) / (c + iu). Scaling it by c exp(tilted) prevents underflow.
    own_c, own_gap = (moveaxis(x, -1, 0)[..., None] for x in (c, tilted))
    size = own_c * fn.exp(own_gap) / (own_c**2 + u**2)
    cos, sin = fn.cos(own_gap * u), fn.sin(own_gap * u)
    real, imaginary = size * (own_c * cos + u * sin), size * (own_c * sin - u * cos)

    end = np.exp(-0.5 * u**2)
    last = real[0] * end, imaginary[0] * end
    for k in range(1, count - 1):
        a, b = last[0] @ (same + opposite), last[1] @ (same - opposite)
        last = a * real[k] - b * imaginary[k], a * imaginary[k] + b * real[k]
    return fn.log(last[0] @ (2 * weights * end)) + (c * (tilted - pull / 2) - fn.log(c) - tilted).sum(-1)


def _saddle_point(gaps: Tensor, neighbours: Array) -> Tensor:
    """About the c for which d + T c = 1 / c, but at least 1. Any c gives the same P, so it needs no gradient.

    This is Jacobi's iteration, with the momentum that is best for T. Each step divides the error by exp(pi / count).
    """
    count = len(neighbours) + 1
    momentum = 2 / (1 + math.sin(math.pi / count)) - 1

    def step(state: Pair, _: None) -> tuple[Pair, None]:
        c, before = state
        rest = c @ neighbours - gaps
        solved = (rest + fn.sqrt(rest**2 + 8)) / 4
        return (fn.maximum(solved + momentum * (solved - before), 1.0), c), None

    return fn.stop_gradient(scan(step, (np.ones(gaps.shape),) * 2, length=5 * count)[0][0])
