"""The map from learnt coordinates to a series with one lag, and its derivative, as compiled loops.

The series is x[t] = w[t] x[t - 1] + c[t] + q[t] e[t], with a site (h[t], b[t]) on each value. From the end,

    H[t] = h[t] + w[t + 1]^2 k[t + 1] H[t + 1],    k[t] = 1 / (1 + q[t]^2 H[t]),
    D[t] = b[t] - H[t] c[t] + w[t + 1] k[t + 1] D[t + 1],

and then from the start, e[t] = q[t] k[t] (D[t] - H[t] w[t] x[t - 1]) + sqrt(k[t]) z[t]. Scans can do the same, as
they do for more lags, but their gradient takes three times as long.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, folded
from ppl.expressions.graph.routines import Routine, compiled
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array, Floats, address_of

X, NOISE, SD, PRECISION, PULL = range(5)
"""The rows of the result: x, e, sqrt(k), H and D."""


def first_order(h: Tensor, b: Tensor, w: Tensor, c: Tensor, q: Tensor, z: Tensor) -> Tensor:
    """For series along the last axis of z."""
    args = [movement.broadcast(x.node, z.shape) for x in (h, b, w, c, q, z)]
    return Tensor(folded(Node(_FirstOrder(), args, (5, *z.shape), "float")))


@dataclass(frozen=True)
class _FirstOrder(Routine):
    """If `reverse`, the six arguments' adjoints, given also the result and its adjoint."""

    reverse: bool = False

    def sizes(self, node: Node) -> tuple[int, ...]:
        return node.args[0].size, node.shape[-1]

    def address(self, node: Node) -> int:
        return compiled(_reverse if self.reverse else _forward)

    def evaluate(self, node: Node, *values: Any) -> Array:
        """By the compiled loops, since every chain's start and each of the pilot's draws comes through here."""
        function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (len(values) + 3))(self.address(node))
        results = np.empty((max(map(len, values)), *node.shape))
        for k, result in enumerate(results):
            arrays = [result, *(np.array(value[k % len(value)], float, order="C") for value in values)]
            function(*map(address_of, arrays), *self.sizes(node))
        return results

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        whole = Node(_FirstOrder(reverse=True), (*node.args, node, adjoint), (6, *node.shape[1:]), "float")
        return Tensor(whole)[index].node


def _forward(
    out: Floats, h: Floats, b: Floats, w: Floats, c: Floats, q: Floats, z: Floats, n: int, length: int
) -> int:
    for start in range(0, n, length):
        later_precision = later_pull = x = 0.0
        for t in range(start + length - 1, start - 1, -1):
            precision = out[PRECISION * n + t] = h[t] + later_precision
            pull = out[PULL * n + t] = b[t] - precision * c[t] + later_pull
            k = 1 / (1 + q[t] * q[t] * precision)
            later_precision, later_pull = w[t] * w[t] * precision * k, w[t] * k * pull
            out[SD * n + t] = math.sqrt(k)
        for t in range(start, start + length):
            sd = out[SD * n + t]
            gain = q[t] * sd * sd
            own = gain * out[PULL * n + t] + sd * z[t]
            out[NOISE * n + t] = own - gain * out[PRECISION * n + t] * w[t] * x
            x = out[X * n + t] = w[t] * sd * sd * x + (c[t] + q[t] * own)
    return 0


def _reverse(
    out: Floats,
    h: Floats,
    b: Floats,
    w: Floats,
    c: Floats,
    q: Floats,
    z: Floats,
    rows: Floats,
    seeds: Floats,
    n: int,
    length: int,
) -> int:
    """A name that starts with d_ is an adjoint. Until the second loop, those of h and b hold those of H and D."""
    at_b, at_w, at_c, at_q, at_z = n, 2 * n, 3 * n, 4 * n, 5 * n
    for start in range(0, n, length):
        from_later = 0.0
        for t in range(start + length - 1, start - 1, -1):
            sd, precision, before = (
                rows[SD * n + t],
                rows[PRECISION * n + t],
                rows[t - 1] if t > start else 0.0,
            )
            k, pull = sd * sd, rows[PULL * n + t] - precision * w[t] * before
            d_x, seed = seeds[X * n + t] + from_later, seeds[NOISE * n + t]
            from_later = w[t] * k * d_x - w[t] * k * precision * q[t] * seed
            d_noise = seed + q[t] * d_x
            d_pull = d_noise * q[t] * k
            # k = 1 / (1 + q^2 H) passes its adjoint on to q and H, and so does sd.
            d_product = -k * (d_pull * pull + 0.5 * sd * (seeds[SD * n + t] + d_noise * z[t]))
            out[t] = seeds[PRECISION * n + t] - d_pull * w[t] * before + d_product * q[t] * q[t]
            out[at_b + t] = seeds[PULL * n + t] + d_pull
            out[at_w + t], out[at_c + t] = (d_x - d_pull * precision) * before, d_x
            out[at_q + t] = d_x * rows[NOISE * n + t] + d_noise * k * pull + 2 * d_product * q[t] * precision
            out[at_z + t] = d_noise * sd
        d_precision = d_pull = 0.0  # At first, of the step before.
        for t in range(start, start + length):
            k, precision, pull = rows[SD * n + t] ** 2, rows[PRECISION * n + t], rows[PULL * n + t]
            shrunk, earlier = w[t] * k, d_precision * w[t] * precision
            out[at_w + t] += k * (d_pull * pull + 2 * earlier)
            out[at_q + t] -= 2 * shrunk * k * (d_pull * pull + earlier) * q[t] * precision
            own = out[t] - shrunk * k * q[t] * q[t] * pull * d_pull
            d_pull = out[at_b + t] = out[at_b + t] + shrunk * d_pull
            d_precision = out[t] = (own - d_pull * c[t]) + shrunk * shrunk * d_precision
            out[at_c + t] -= d_pull * precision
    return 0
