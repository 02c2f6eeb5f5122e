"""Accepting a move, or bonding an edge, with its exact probability, at the usual cost of one random byte."""

import math

import numpy as np

from ppl.plugin import Array, Stream, inline, jit, random_bits, uniform
from ppl.plugin.lowlevel import address, pointer

HEAT_BATH, METROPOLIS, BOND = range(3)

LAZINESS = 7 / 8
"""Metropolis's probability of acceptance is multiplied by this factor, which is our own choice.

It is exact, since it scales a move and its reverse alike, and so cancels from the equation of detailed balance.
It is needed because sites are swept in a fixed order. Plain Metropolis accepts a flip that costs nothing with
certainty, so a sweep can be deterministic: on a ring of spins, the chain then never reaches most states."""

with np.errstate(divide="ignore"):
    _u = np.arange(257) / 256
    # The change at which each rule's probability reaches 0, 1/256, ..., 1.
    _QUANTILES = np.stack(
        [np.log(_u / (1 - _u)), np.where(_u < LAZINESS, np.log(_u / LAZINESS), np.inf), -np.log(1 - _u)]
    )


@jit
def probability(rule: int, change: float) -> float:
    """Of a move that adds `change` to the log-density, or of a bond that costs `change` to break."""
    if rule == HEAT_BATH:
        return 1 / (1 + math.exp(-change))
    if rule == METROPOLIS:
        return LAZINESS * math.exp(min(change, 0.0))
    return -math.expm1(-change)


@inline
def accepts(rule: int, change: float, byte: int, rng: Stream) -> bool:
    """True with that `probability`. `byte` is the first 8 bits of a uniform, whose rest is drawn only on a tie."""
    quantiles = pointer(address(_QUANTILES) + 8 * 257 * rule, np.float64)
    surely: bool = change > quantiles[np.int64(byte) + 1]
    if (change > quantiles[byte]) != surely:
        return byte + uniform(rng) < 256 * probability(rule, change)
    return surely


@inline
def draw_value(logs: Array, sums: Array, count: int, top: float, rng: Stream) -> int:
    """One of `count` values, by their log-weights, of which `top` is the largest. `sums` is scratch."""
    total = 0.0
    for value in range(count):
        total += math.exp(logs[value] - top) if logs[value] != top else 1.0
        sums[value] = total
    point, drawn = uniform(rng) * total, 0
    for value in range(count - 1):
        drawn += sums[value] < point
    return drawn


def byte_buffer(count: int) -> Array:
    return np.zeros(count // 8 + 1, np.uint64)


@inline
def random_bytes(buffer: Array, rng: Stream) -> Array:
    """Fill a `byte_buffer`, and point to its bytes."""
    for word in range(buffer.size):
        buffer[word] = random_bits(rng)
    noise: Array = pointer(address(buffer), np.uint8)
    return noise
