"""Each elementwise operation as inline vector code. LLVM cannot vectorise a call to the C library.

exp and log are good to a few units in the last place; the gamma functions, to about 1e-14, absolute
near their zeros. Infinities, NaN and subnormal numbers behave as in NumPy.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from ppl.compiler.builder import Value
from ppl.expressions.graph import ops
from ppl.expressions.special import functions as special

LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")  # Its product with any exponent is exact.
LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, which the low bits then hold.
ONE_BITS = 1023 << 52
ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@functools.cache
def _economised(taylor: tuple[float, ...], low: float, high: float, degree: int) -> list[float]:
    """A long Taylor series as a polynomial of lower degree that is nearly the best on an interval."""
    excess = Polynomial([0.0] * (degree + 1) + list(taylor[degree + 1 :]))
    series = excess.convert(domain=(low, high), kind=Chebyshev).cutdeg(degree)
    return [a + float(b) for a, b in zip(taylor, series.convert(kind=Polynomial).coef)]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule on the even and the odd terms, as two chains that run side by side."""
    square = x * x
    even, odd = (
        functools.reduce(lambda total, c: total * square + c, part[-2::-1], x.like(part[-1]))
        for part in (coefficients[::2], coefficients[1::2])
    )
    return odd * x + even


def _bits(x: Value) -> Value:
    return x.cast("bitcast", "i64")


def _from_bits(bits: Value) -> Value:
    return bits.cast("bitcast", "double")


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """n + ROUNDER and expm1(r), where x = n log 2 + r."""
    shifted = x * (1 / math.log(2)) + ROUNDER
    n = shifted - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    series = _economised(tuple(1 / math.factorial(k + 2) for k in range(16)), -0.3467, 0.3467, 9)
    return shifted, (r * r) * _polynomial(r, series) + r


def exp(x: Value) -> Value:
    clipped = (x < -746.0).choose(-746.0, x)
    shifted, small = _reduced_exp((clipped > 710.0).choose(710.0, clipped))
    # 2^n as two factors, so that overflow and gradual underflow come out right.
    biased = _bits(shifted) + 2046
    half = biased >> 1
    first, second = _from_bits(half << 52), _from_bits((biased - half) << 52)
    return (small * first + first) * second


def _decay(x: Value) -> Value:
    """exp(-|x|), which cannot overflow and so takes fewer steps."""
    shifted, small = _reduced_exp((-abs(x) < -746.0).choose(-746.0, -abs(x)))
    scale = _from_bits((_bits(shifted) + (1023 + 64)) << 52)  # The factor 2^64 keeps it from being subnormal.
    return (small * scale + scale) * 2.0**-64


def expm1(x: Value) -> Value:
    return (abs(x) < 0.3465).choose(_reduced_exp(x)[1], exp(x) - 1.0)


def _log_ratio(s: Value) -> Value:
    """log((1 + s) / (1 - s)) for |s| up to 0.1716."""
    square = s * s
    series = _economised(tuple(2 / (2 * k + 3) for k in range(14)), 0.0, 0.0295, 6)
    return (s * square) * _polynomial(square, series) + (s + s)


def log(x: Value) -> Value:
    tiny = x < 2.0**-1022
    bits = _bits(tiny.choose(x * 2.0**54, x)) + (ONE_BITS - ROOT_HALF_BITS)
    mantissa = _from_bits((bits & ((1 << 52) - 1)) + ROOT_HALF_BITS)
    biased = _from_bits((bits >> 52) | ((1023 + 52) << 52))
    exponent = biased - tiny.choose(2.0**52 + 1023 + 54, 2.0**52 + 1023)
    result = exponent * LN2_HIGH + (exponent * LN2_LOW + _log_ratio((mantissa - 1.0) / (mantissa + 1.0)))
    edge = x.equals(0.0).choose(-math.inf, (x < 0.0).choose(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).choose(result, edge)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + lost.equals(lost).choose(lost, 0.0)


def softplus(x: Value) -> Value:
    small = _decay(x)
    halved = small > math.sqrt(2) - 1
    s = halved.choose(small - 1.0, small) / (small + halved.choose(3.0, 2.0))
    return (x > 0.0).choose(x, 0.0) + (_log_ratio(s) + halved.choose(math.log(2), 0.0))


def expit(x: Value) -> Value:
    small = _decay(x)
    return (x < 0.0).choose(small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    decay = expm1(abs(x) * -2.0)
    return (decay / (decay + 2.0)).intrinsic("copysign", x)


_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SHIFT = 8  # From here on the asymptotic series suffice.


def _shifted(x: Value) -> tuple[Value, Value, list[Value]]:
    """Whether x is small, the argument for the series, and factors whose product is x (x + 1) ... (x + 7)."""
    small = x < _SHIFT
    ends = x * (x + 7.0)
    return small, small.choose(x + _SHIFT, x), [ends, ends + 6.0, ends + 10.0, ends + 12.0]


def _reflected(
    positive: Callable[[Value], Value], mirror: Callable[[Value, Value, Value], Value]
) -> Callable[[Value], Value]:
    """A function for all x, given `mirror(f(1 - x), sin(pi x), cos(pi x))` for negative x."""

    def function(x: Value) -> Value:
        negative = x < 0.0
        value = positive(negative.choose(1.0 - x, x))

        def reflect() -> Value:
            angle = (x - x.intrinsic("roundeven")) * math.pi  # The sign that this drops cancels below.
            return mirror(value, *(x.builder.by_lane(name, [angle]) for name in ("sin", "cos")))

        return x.builder.rarely(negative, reflect, value)

    return function


def _gammaln(x: Value) -> Value:
    small, y, (a, b, c, d) = _shifted(x)
    inverse = 1.0 / y
    series = _polynomial(
        inverse * inverse, [bk / ((2 * k + 2) * (2 * k + 1)) for k, bk in enumerate(_BERNOULLI)]
    )
    stirling = (y - 0.5) * (log(y) - 1.0) + (series * inverse + (math.log(2 * math.pi) - 1) / 2)
    return (x.equals(1.0) | x.equals(2.0)).choose(0.0, stirling - log(small.choose((a * b) * (c * d), 1.0)))


def _digamma(x: Value) -> Value:
    small, y, (a, b, c, d) = _shifted(x)
    inverse = 1.0 / y
    series = _polynomial(inverse * inverse, [bk / (2 * k + 2) for k, bk in enumerate(_BERNOULLI)])
    skipped = (x * 2.0 + 7.0) * ((a + b) * (c * d) + (c + d) * (a * b)) / ((a * b) * (c * d))
    return log(y) - (series * inverse + 0.5) * inverse - small.choose(skipped, 0.0)


def _trigamma(x: Value) -> Value:
    small, y, _ = _shifted(x)
    inverse = 1.0 / y
    series = ((_polynomial(inverse * inverse, _BERNOULLI) * inverse + 0.5) * inverse + 1.0) * inverse
    skipped = functools.reduce(Value.__add__, [1.0 / ((x + k) * (x + k)) for k in range(_SHIFT)])
    return series + small.choose(skipped, 0.0)


# The normal distribution's functions all come from one polynomial for erfcx.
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


def _remainder(a: Value, b: Value) -> Value:
    rest = a.builder.by_lane("fmod", [a, b])
    return (rest.differs(0.0) & ((rest < 0.0) ^ (b < 0.0))).choose(rest + b, rest)


RULES: dict[ops.Elementwise, Callable[..., Value]] = {
    ops.add: lambda a, b: a + b,
    ops.subtract: lambda a, b: a - b,
    ops.negative: lambda x: -x,
    ops.multiply: lambda a, b: a * b,
    ops.strong_multiply: lambda a, b: a.differs(0.0).choose(a * b, 0.0),
    ops.divide: lambda a, b: a / b,
    ops.square: lambda x: x * x,
    ops.sqrt: lambda x: x.intrinsic("sqrt"),
    ops.exp: exp,
    ops.expm1: expm1,
    ops.log: log,
    ops.log1p: log1p,
    ops.softplus: softplus,
    ops.expit: expit,
    ops.tanh: tanh,
    ops.gammaln: _reflected(_gammaln, lambda f, sin, cos: log(math.pi / abs(sin)) - f),
    ops.digamma: _reflected(
        _digamma, lambda f, sin, cos: sin.equals(0.0).choose(math.nan, f - math.pi * cos / sin)
    ),
    ops.trigamma: _reflected(_trigamma, lambda f, sin, cos: math.pi**2 / (sin * sin) - f),
    special.NDTR: ndtr,
    special.LOG_NDTR: log_ndtr,
    special.INVERSE_MILLS: inverse_mills,
    ops.absolute: abs,
    ops.sign: lambda x: (x > 0.0).choose(1.0, (x < 0.0).choose(-1.0, x)),
    ops.floor: lambda x: x.intrinsic("floor"),
    ops.rint: lambda x: x.intrinsic("rint"),
    ops.remainder: _remainder,
    ops.maximum: lambda a, b: a.differs(a).choose(a, (a > b).choose(a, b)),
    ops.minimum: lambda a, b: a.differs(a).choose(a, (a < b).choose(a, b)),
    ops.where: Value.choose,
    ops.less: lambda a, b: a < b,
    ops.less_equal: lambda a, b: a <= b,
    ops.equal: Value.equals,
    ops.not_equal: Value.differs,
    ops.logical_and: lambda a, b: a & b,
    ops.logical_or: lambda a, b: a | b,
    ops.logical_not: lambda x: x ^ 1,
    ops.to_float: lambda x: x,
    ops.to_int: lambda x: x.intrinsic("trunc"),
    ops.stop_gradient: lambda x: x,
}
CONDITIONS = {ops.where: 1, ops.logical_and: 2, ops.logical_or: 2, ops.logical_not: 1}
"""How many of an operation's first arguments are conditions. All others are doubles."""
