"""Events whose exact probability depends on a gain in log-density, decided mostly by one random byte."""

import math
from typing import Any

import numpy as np

from ppl.plugin import Array, Stream, inline, jit, random_bits, uniform
from ppl.plugin.lowlevel import address, pointer

HEAT_BATH, METROPOLIS, BOND = range(3)

EAGERNESS = 7 / 8
"""Metropolis accepts this share of what it could. In a fixed order, a rule that accepts some moves surely
can trap a chain in a cycle: on a ring of spins, it never meets most states."""

with np.errstate(divide="ignore"):
    _u = np.arange(257) / 256
    # The gain at which each rule's chance reaches 0, 1/256, ..., 1.
    _STEPS = np.stack(
        [np.log(_u / (1 - _u)), np.where(_u < EAGERNESS, np.log(_u / EAGERNESS), np.inf), -np.log(1 - _u)]
    )


@jit
def chance(rule: int, gain: float) -> float:
    """The probability of a move that adds `gain`, or of a bond that costs `gain` to break."""
    if rule == HEAT_BATH:
        return 1 / (1 + math.exp(-gain))
    if rule == METROPOLIS:
        return EAGERNESS * math.exp(min(gain, 0.0))
    return -math.expm1(-gain)


@inline
def happens(rule: int, gain: float, byte: Any, rng: Stream) -> Any:
    """True with probability `chance`. `byte` starts a uniform number, whose rest is drawn if needed."""
    steps = pointer(address(_STEPS) + 8 * 257 * rule, np.float64)
    surely = gain > steps[np.int64(byte) + 1]
    if (gain > steps[byte]) != surely:
        return byte + uniform(rng) < 256 * chance(rule, gain)
    return surely


def byte_buffer(count: int) -> Array:
    return np.zeros(count // 8 + 1, np.uint64)


@inline
def random_bytes(buffer: Array, rng: Stream) -> Any:
    """Fill a `byte_buffer`, and point to its bytes."""
    for word in range(buffer.size):
        buffer[word] = random_bits(rng)
    return pointer(address(buffer), np.uint8)
