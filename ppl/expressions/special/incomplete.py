"""The incomplete beta and gamma functions as logs of both tails, with gradients in every argument.

One continued fraction serves all. It is a rational function, so a complex step gives its derivatives to
rounding (Squire and Trapp, 1998); the powers and log-gammas in front of it are ordinary expressions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor, lift
from ppl.expressions.special.functions import log1mexp, log_beta, log_poisson
from ppl.native.jit import c_function, entry, jit
from ppl.native.memory import Array

Tails: TypeAlias = tuple[Tensor, Tensor]
"""log P(X <= x) and log P(X > x)."""

_VALUE, _BY_A, _BY_B, _BY_X = range(4)
_STEP = 1e-100
_MOST_TERMS = 1_000_000  # Enough at the mean for arguments up to 2^53.


@jit
def _sum_fraction(a: Any, b: Any, x: Any, y: Any) -> Any:
    """DiDonato and Morris's fraction (1992, BFRAC), summed by Steed's method. It never forms 1 - x."""
    gap = a * y - b * x + 1
    total = a * gap / (a + 1)
    ratio = term = total
    for m in range(1, _MOST_TERMS):
        inverse = 1 / (a + (2 * m - 1))
        shared = m * (b - m) * x * inverse
        numerator = shared * (a + (m - 1)) * inverse * (a + b + (m - 1)) * x
        denominator = m + shared + (a + m) / (a + (2 * m + 1)) * (gap + m * (1 + y))
        following = 1 / (denominator if m == 1 else denominator + numerator * ratio)
        term = numerator * following * (1 if m == 1 else -ratio * term)
        ratio, total = following, total + term
        if not (abs(term.real) > 1e-16 * abs(total.real) or abs(term.imag) > 1e-16 * abs(total.imag)):
            return total
    return total * math.nan


@jit
def _fraction_part(a: float, b: float, x: float, y: float, part: float) -> float:
    # A branch that is not taken may pass anything.
    if not (0 < a < math.inf and 0 < b < math.inf and 0 <= x <= 1 and 0 <= y < math.inf):
        return math.nan
    if not a * y - b * x + 1 > 0:
        return math.nan
    if part == _VALUE:
        return float(_sum_fraction(a, b, x, y))
    by_a, by_b, by_x = _STEP * (part == _BY_A), _STEP * (part == _BY_B), _STEP * (part == _BY_X)
    stepped = _sum_fraction(complex(a, by_a), complex(b, by_b), complex(x, by_x), complex(y, -by_x))
    return float(stepped.imag / _STEP)


@entry
def _fill(arguments: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = _fraction_part(
            arguments[0, i], arguments[1, i], arguments[2, i], arguments[3, i], arguments[4, i]
        )


def _by_numpy(*values: Array) -> Array:
    arguments = np.array(np.broadcast_arrays(*values), float, order="C")
    out = np.empty(arguments.shape[1:])
    _fill(arguments.reshape(5, -1), out.reshape(-1))
    return out


def _address() -> int:
    return c_function(_fraction_part, numba.float64(*[numba.float64] * 5))


def _derivative(part: int, low: float = 0.0, high: float = 0.0) -> Callable[..., Node]:
    """A derivative, times `low` where x < 1/2 and `high` elsewhere."""

    def derivative(_: Node, a: Node, b: Node, x: Node, y: Node, __: Node) -> Node:
        return ops.multiply(ops.where(ops.less(x, 0.5), low, high), _fraction_derivative(a, b, x, y, part))

    return derivative


# x and y move together, so the smaller, which holds the digits, takes the whole derivative.
_DERIVATIVES = (
    _derivative(_BY_A, 1, 1),
    _derivative(_BY_B, 1, 1),
    _derivative(_BY_X, low=1),
    _derivative(_BY_X, high=-1),
    None,
)
_fraction_derivative = ops.Elementwise("beta_fraction_derivative", _by_numpy, scalar=_address)
_fraction = lift(ops.Elementwise("beta_fraction", _by_numpy, _DERIVATIVES, scalar=_address))


def beta_fraction(lower: Tensor, a: Operand, b: Operand, x: Operand, y: Operand) -> Tensor:
    """x^a y^b / B(a, b) over a tail of Beta(a, b) at x = 1 - y: the lower where `lower` holds."""
    pairs = ((a, b), (b, a), (x, y), (y, x))
    return _fraction(*(fn.where(lower, one, other) for one, other in pairs), _VALUE)


def both_tails(lower: Operand, tail: Tensor) -> Tails:
    """Both tails from the log of one: the lower where `lower` holds, and the upper elsewhere."""
    other = log1mexp(tail)
    return fn.where(lower, tail, other), fn.where(lower, other, tail)


def from_smaller(lower: Tensor, upper: Tensor) -> Tails:
    """Both tails from whichever is the smaller, since a log near zero has lost its digits."""
    return both_tails(lower < upper, fn.where(lower < upper, lower, upper))


def beta_tails(a: Operand, b: Operand, x: Tensor, y: Tensor) -> Tails:
    """The tails of Beta(a, b) at x, given y = 1 - x too: the caller often knows it to more digits."""
    lower = x * (b + 1) < y * (a + 1)  # The side on which the fraction converges quickly.
    small = x < 0.5
    powers = a * fn.where(small, fn.log(x), fn.log1p(-y)) + b * fn.where(small, fn.log1p(-x), fn.log(y))
    return both_tails(lower, powers - log_beta(a, b) - fn.log(beta_fraction(lower, a, b, x, y)))


def gamma_tails(a: Tensor, x: Tensor) -> Tails:
    """The tails of Gamma(a, 1) at x: those of Beta(a, b) at x / b, for a b that is as good as infinite."""
    lower, huge = x < a + 1, 2.0**128
    fraction = beta_fraction(lower, a, huge, x / huge, 1.0)
    return both_tails(lower, log_poisson(a, x) + fn.log(a / fraction))


def _regularised(tails: Callable[..., Tails], side: int, *operands: Operand) -> Tensor:
    return fn.exp(tails(*map(as_tensor, operands))[side])


for _side, _suffix in enumerate(("", "c")):
    SPELLINGS["gammainc" + _suffix] = functools.partial(_regularised, gamma_tails, _side)
    SPELLINGS["betainc" + _suffix] = functools.partial(
        _regularised, lambda a, b, x: beta_tails(a, b, x, 1 - x), _side
    )
