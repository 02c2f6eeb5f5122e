"""The normal distribution's functions as inline vector code, all from one polynomial for erfcx."""

import functools
import math

from numpy.polynomial import chebyshev

from ppl.compiler.builder import Value
from ppl.compiler.vector_math import RULES, _polynomial, exp, log
from ppl.expressions.graph import ops
from ppl.expressions.special import functions as special

_PIVOT = 3.75


@functools.cache
def _series() -> list[float]:
    """(1 + 2x) erfcx(x) in t = (x - 3.75) / (x + 3.75), to about 1e-15 (Shepherd and Laframboise, 1981)."""
    t = chebyshev.chebpts1(200)  # More points than terms, so that the samples' rounding averages out.
    x = _PIVOT * (1 + t) / (1 - t)
    fit = chebyshev.chebfit(t, (1 + 2 * x) * ops.from_scipy("erfcx")(x), 23)
    return [float(c) for c in chebyshev.cheb2poly(fit)]


def _scaled_tail(x: Value) -> Value:
    """ndtr(-|x|) exp(x^2 / 2). The builder reuses instructions, so a value and its derivative share it."""
    size = abs(x) * math.sqrt(0.5)
    return _polynomial(1.0 - 2 * _PIVOT / (size + _PIVOT), _series()) / (size * 4.0 + 2.0)


def _bell(x: Value) -> Value:
    return exp(x * x * -0.5)


def ndtr(x: Value) -> Value:
    tail = _scaled_tail(x) * _bell(x)
    return (x < 0.0).choose(tail, 1.0 - tail)


def log_ndtr(x: Value) -> Value:
    scaled = _scaled_tail(x)
    tail = scaled * _bell(x)
    rounded = 1.0 - tail  # What the rounding loses is added back, as in log1p.
    return log((x < 0.0).choose(scaled, rounded)) + (x < 0.0).choose(x * x * -0.5, (1.0 - rounded) - tail)


def inverse_mills(x: Value) -> Value:
    scaled, bell, left = _scaled_tail(x), _bell(x), x < 0.0
    return left.choose(1.0, bell) / (left.choose(scaled, 1.0 - scaled * bell) * math.sqrt(math.tau))


RULES.update({special.NDTR: ndtr, special.LOG_NDTR: log_ndtr, special.INVERSE_MILLS: inverse_mills})
