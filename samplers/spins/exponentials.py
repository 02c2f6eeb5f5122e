"""Many exponential variates at once. The logarithm is written out, since the C library's is not vectorised."""

import math

import numpy as np

from ppl.plugin import Array, Stream, inline, jit, random_bits
from ppl.plugin.lowlevel import address, pointer, simd, xoshiro

LANES = 4
U = np.uint64
_ONE, _ROOT_HALF, _TWO_TO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(U)
_SERIES = tuple(2 / k for k in range(19, 0, -2))
"""The coefficients of log((1 + s) / (1 - s)) / s in s^2, highest first. The error is below rounding for |s| up to
0.18."""


def exponential_buffer(count: int) -> Array:
    return np.zeros((2, count + 4 * LANES))


@jit
def write_exponentials(buffer: Array, count: int, rng: Stream) -> Array:
    """Write `count` variates of mean 1 to the first row of an `exponential_buffer`, and return a pointer to them.

    Three short loops are faster than one long one, whose steps would wait for each other.
    """
    values, exponents = address(buffer[0]), address(buffer[1])
    _write_mantissas(values, count, rng)
    for k in range(count):
        buffer[0, k], buffer[1, k] = _reduced(buffer[0, k] - 1)
    for offset in range(0, 8 * count, 8 * LANES):
        s = simd.load(values + offset, np.float64, LANES)
        square = s * s
        series = square * _SERIES[0] + _SERIES[1]
        for k in range(2, len(_SERIES)):
            series = series * square + _SERIES[k]
        simd.store(
            values + offset, simd.load(exponents + offset, np.float64, LANES) * -math.log(2) - s * series
        )
    start: Array = pointer(values, np.float64)
    return start


@inline
def _write_mantissas(start: int, count: int, rng: Stream) -> None:
    """Uniform floats strictly between 1 and 2, from a new stream for each lane."""
    for k in range(4 * LANES):
        pointer(start, U)[k] = random_bits(rng)
    a, b = simd.load(start, U, LANES), simd.load(start + 8 * LANES, U, LANES)
    c, d = simd.load(start + 16 * LANES, U, LANES), simd.load(start + 24 * LANES, U, LANES)
    for k in range(0, count, LANES):
        bits, a, b, c, d = xoshiro(a, b, c, d)
        simd.store(start + 8 * k, bits >> 12 | _ONE | 1)


@inline
def _reduced(x: float) -> tuple[float, float]:
    """A small s and a whole e such that x is 2^e (1 + s) / (1 - s)."""
    bits = np.float64(x).view(U)
    biased = (bits + (_ONE - _ROOT_HALF)) >> U(52)
    mantissa = U(bits - (biased << U(52)) + _ONE).view(np.float64)
    return (mantissa - 1) / (mantissa + 1), U(biased | _TWO_TO_52).view(np.float64) - (2.0**52 + 1023)
