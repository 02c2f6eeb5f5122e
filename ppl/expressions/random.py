"""Random draws as expressions, so that a draw is written once and runs both under NumPy and compiled.

Every draw's first argument is the Input `STREAM`. Compiled code binds it to a stream of
`ppl.native.random`; `evaluate_draws` gives it a NumPy Generator. A draw is new each time that it runs,
so nothing that depends on `STREAM` may be hoisted out of a loop or kept between calls.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph.movement import broadcast
from ppl.expressions.graph.node import DType, Node, Shape, evaluate, placeholder
from ppl.expressions.graph.routines import Routine, compiled
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_node, as_tensor
from ppl.native import random as native
from ppl.native.jit import jit
from ppl.native.memory import Array, Floats
from ppl.native.random import Stream

STREAM = placeholder("<random stream>", (4,))

LARGEST_EXACT = 2.0**53
"""Beyond this a float cannot hold every whole number, and a count is as good as normal."""


class Batch(NamedTuple):
    """The value of `STREAM` for the batched evaluator."""

    generator: np.random.Generator
    size: int


def evaluate_draws(
    roots: Sequence[Node], inputs: Mapping[Node, Any], generator: np.random.Generator, size: int
) -> list[Array]:
    """`size` independent values of each root, on a new first axis. Inputs have it too, or one of 1."""
    values = evaluate(roots, {**inputs, STREAM: Batch(generator, size)}, batched=True)
    return [np.broadcast_to(value, (size, *root.shape)) for root, value in zip(roots, values)]


class Random:
    """Makes independent draws. Two with the same label make the same ones, so one graph shares one."""

    def __init__(self, label: str = "") -> None:
        self._keys = zip(itertools.repeat(label), itertools.count())

    def _draw(self, law: str, shape: Shape, dtype: DType, *parameters: Operand) -> Tensor:
        args = [broadcast(as_node(parameter), shape) for parameter in parameters]
        return Tensor(Node(Draw(law, next(self._keys)), (STREAM, *args), shape, dtype))

    def uniform(self, shape: Shape = ()) -> Tensor:
        """Uniform on the open interval (0, 1)."""
        return self._draw("uniform", shape, "float")

    def normal(self, shape: Shape = ()) -> Tensor:
        return self._draw("normal", shape, "float")

    def exponential(self, shape: Shape = ()) -> Tensor:
        return -fn.log(self.uniform(shape))

    def log_gamma(self, alpha: Operand, shape: Shape = ()) -> Tensor:
        """The log of a gamma draw of rate 1. For a small alpha the draw itself would underflow."""
        alpha = as_tensor(alpha)
        small = alpha < 1  # Gamma(a) is Gamma(a + 1) * U^(1 / a).
        larger = self._draw("gamma", shape, "float", fn.where(small, alpha + 1, alpha))
        return fn.log(larger) - fn.where(small, self.exponential(shape) / alpha, 0.0)

    def gamma(self, alpha: Operand, shape: Shape = ()) -> Tensor:
        """Gamma with rate 1."""
        return fn.exp(self.log_gamma(alpha, shape))

    def poisson(self, mu: Operand, shape: Shape = ()) -> Tensor:
        return self._draw("poisson", shape, "int", mu)

    def binomial(self, n: Operand, p: Operand, shape: Shape = ()) -> Tensor:
        return self._draw("binomial", shape, "int", n, p)

    def von_mises(self, kappa: Operand, shape: Shape = ()) -> Tensor:
        """An angle about zero."""
        return self._draw("von_mises", shape, "float", kappa)


@dataclass(frozen=True)
class Draw(Routine):
    """Arguments: `STREAM`, then parameters of the result's shape. Invalid parameters give NaN."""

    law: str
    key: tuple[str, int]  # Keeps equal draws apart, since equal expressions are one node.

    def evaluate(self, node: Node, *values: Any) -> Array:
        (generator, size), *parameters = values
        return np.asarray(_LAWS[self.law][0](generator, (size, *node.shape), *parameters), float)

    def address(self, node: Node) -> int:
        return compiled(_LAWS[self.law][1])

    def sizes(self, node: Node) -> tuple[int, ...]:
        return (node.size,)


def _numpy_gamma(generator: np.random.Generator, size: Shape, alpha: Array) -> Array:
    return generator.standard_gamma(np.where(alpha >= 1, alpha, np.nan), size)


def _numpy_poisson(generator: np.random.Generator, size: Shape, mu: Array) -> Array:
    exact = (mu >= 0) & (mu < LARGEST_EXACT)
    draws = generator.poisson(np.where(exact, mu, 0), size)
    if exact.all():
        return draws
    return np.where(exact, draws, mu * (1 + generator.standard_normal(size) / np.sqrt(mu)))


def _numpy_binomial(generator: np.random.Generator, size: Shape, n: Array, p: Array) -> Array:
    valid = (n >= 0) & (n < 2.0**63) & (p >= 0) & (p <= 1)
    draws = generator.binomial(np.where(valid, n, 0).astype(np.int64), np.where(valid, p, 0), size)
    return np.where(valid, draws, np.nan)


def _numpy_von_mises(generator: np.random.Generator, size: Shape, kappa: Array) -> Array:
    return generator.vonmises(0.0, np.where(kappa >= 0, kappa, np.nan), size)


@jit
def _gamma(rng: Stream, alpha: float) -> float:
    """Marsaglia and Tsang (2000), for alpha of at least 1."""
    if not 1 <= alpha < math.inf:
        return math.nan
    centre = alpha - 1 / 3
    while True:
        z = native.normal(rng)
        cube = (1 + z / math.sqrt(9 * centre)) ** 3
        if cube > 0:
            u = native.uniform(rng)
            if u < 1 - 0.0331 * z**4 or math.log(u) < z * z / 2 + centre * (1 - cube + math.log(cube)):
                return centre * cube


@jit
def _binomial(rng: Stream, n: float, p: float) -> float:
    """How many of n uniforms lie below p. Drawing their median halves the question (Knuth, 3.4.1)."""
    if not (0 <= n < 2.0**63 and 0 <= p <= 1):
        return math.nan
    count = 0.0
    while n > 24:
        rank = np.floor(n / 2) + 1
        below = _gamma(rng, rank)
        median = below / (below + _gamma(rng, n + 1 - rank))
        if median < p:
            count, n, p = count + rank, n - rank, (p - median) / (1 - median)
        else:
            n, p = rank - 1, p / median
    for _ in range(int(n)):
        count += native.uniform(rng) < p
    return count


@jit
def _poisson(rng: Stream, mu: float) -> float:
    """How many arrivals come before time mu. A gamma draw skips most of them (Knuth, 3.4.1)."""
    if not 0 <= mu < LARGEST_EXACT:
        return mu * (1 + native.normal(rng) / math.sqrt(mu))
    count = 0.0
    while mu > 24:
        skipped = np.floor(0.875 * mu)
        time = _gamma(rng, skipped)
        if time >= mu:
            return count + _binomial(rng, skipped - 1, mu / time)
        count, mu = count + skipped, mu - time
    product, limit = native.uniform(rng), math.exp(-mu)
    while product > limit:
        count, product = count + 1, product * native.uniform(rng)
    return count


@jit
def _von_mises(rng: Stream, kappa: float) -> float:
    """Rejection from a uniform, or from the normal that 1 - cos(x) >= 2 x^2 / pi^2 gives."""
    if not 0 <= kappa < math.inf:
        return math.nan
    while True:
        z = native.normal(rng) if kappa > 0.5 else 0.0
        x = math.pi * (z / math.sqrt(4 * kappa) if kappa > 0.5 else 2 * native.uniform(rng) - 1)
        if abs(x) <= math.pi and native.exponential(rng) > 2 * kappa * math.sin(x / 2) ** 2 - z * z / 2:
            return x


def _standard(draw: Callable[[Stream], float]) -> Callable[..., int]:
    def fill(out: Floats, rng: Stream, size: int) -> int:
        for i in range(size):
            out[i] = draw(rng)
        return 0

    return fill


def _with_parameter(draw: Callable[[Stream, float], float]) -> Callable[..., int]:
    def fill(out: Floats, rng: Stream, parameter: Floats, size: int) -> int:
        for i in range(size):
            out[i] = draw(rng, parameter[i])
        return 0

    return fill


def _fill_binomial(out: Floats, rng: Stream, n: Floats, p: Floats, size: int) -> int:
    for i in range(size):
        out[i] = _binomial(rng, n[i], p[i])
    return 0


# Each law by NumPy and compiled. NumPy's uniform can be 0, so it is moved to the middle of its cell.
_LAWS: dict[str, tuple[Callable[..., Array], Callable[..., int]]] = {
    "uniform": (
        lambda generator, size: (generator.integers(2**52, size=size) + 0.5) / 2**52,
        _standard(native.uniform),
    ),
    "normal": (lambda generator, size: generator.standard_normal(size), _standard(native.normal)),
    "gamma": (_numpy_gamma, _with_parameter(_gamma)),
    "poisson": (_numpy_poisson, _with_parameter(_poisson)),
    "binomial": (_numpy_binomial, _fill_binomial),
    "von_mises": (_numpy_von_mises, _with_parameter(_von_mises)),
}
