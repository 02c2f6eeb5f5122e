"""Random numbers for compiled code. A stream is four uint64 words of xoshiro256++ (Blackman and Vigna)."""

import math
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types

from ppl.native.jit import inline, jit
from ppl.native.memory import Array, aligned_copy

Stream: TypeAlias = Annotated[Any, types.CPointer(types.uint64)]
"""Four uint64 words: an array, or the pointer that a kernel receives."""
U = np.uint64


def new_stream(seed: np.random.SeedSequence) -> Array:
    """The state of a random stream, for a kernel's `rng`."""
    return aligned_copy(seed.generate_state(4, np.uint64))


def child(seed: np.random.SeedSequence, k: int) -> np.random.SeedSequence:
    """The k-th of `seed.spawn`, whichever thread asks and in whatever order."""
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, k))


def generators(seed: np.random.SeedSequence) -> tuple[np.random.Generator, Array]:
    """A chain's random numbers: a Generator for Python, and a stream for kernels."""
    return np.random.default_rng(child(seed, 0)), new_stream(child(seed, 1))


@inline
def xoshiro(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any, Any]:
    """64 random bits, and the next four words of a stream. Given SIMD vectors, it steps a stream in each lane."""
    total, mixed = a + d, b ^ d
    bits = (total << U(23) | total >> U(41)) + a
    return bits, a ^ mixed, a ^ b ^ c, a ^ c ^ (b << U(17)), mixed << U(45) | mixed >> U(19)


@inline
def random_bits(rng: Stream) -> Any:
    """64 random bits, as a uint64."""
    bits, rng[0], rng[1], rng[2], rng[3] = xoshiro(rng[0], rng[1], rng[2], rng[3])
    return bits


@inline
def uniform(rng: Stream) -> float:
    """Uniform on the open interval (0, 1)."""
    return float(np.int64(random_bits(rng) >> U(11)) | 1) * 2.0**-53


@inline
def below(rng: Stream, count: int) -> int:
    """Exactly uniform on 0, ..., count - 1, for a count up to 2^32 (Lemire's method)."""
    while True:
        product = (random_bits(rng) >> U(32)) * U(count)
        low = product & U(0xFFFFFFFF)
        if low >= U(count) or low >= U(1 << 32) % U(count):
            return np.int64(product >> U(32))  # type: ignore[return-value]


@inline
def exponential(rng: Stream) -> float:
    """Exponential with mean 1."""
    return -math.log(uniform(rng))


def _ziggurat(tail: float) -> Array:
    """The right edges of 256 layers of equal area under exp(-x^2 / 2) (Marsaglia and Tsang, 2000)."""
    height = math.exp(-tail * tail / 2)
    area = tail * height + math.sqrt(math.pi / 2) * math.erfc(tail / math.sqrt(2))
    edges = [area / height, tail]
    while len(edges) < 256:
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    return np.array([*edges, 0.0])


_TAIL = 3.6541528853610088
_EDGES = _ziggurat(_TAIL)
_HEIGHTS = np.exp(-(_EDGES**2) / 2)


@inline
def _ziggurat_point(rng: Stream) -> tuple[Any, float]:
    bits = random_bits(rng)
    layer = bits & U(255)
    return layer, float((np.int64(bits) >> 11) | 1) * 2.0**-52 * _EDGES[layer]


@inline
def normal(rng: Stream) -> float:
    """Standard normal."""
    layer, x = _ziggurat_point(rng)
    return x if abs(x) < _EDGES[layer + U(1)] else _normal_at_edge(rng, layer, x)


@jit
def _normal_at_edge(rng: Stream, layer: Any, x: float) -> float:
    while abs(x) >= _EDGES[layer + U(1)]:
        while layer == 0:
            excess = exponential(rng) / _TAIL
            if 2 * exponential(rng) > excess * excess:
                return math.copysign(_TAIL + excess, x)
        low, high = _HEIGHTS[layer], _HEIGHTS[layer + U(1)]
        if low + uniform(rng) * (high - low) < math.exp(-x * x / 2):
            break
        layer, x = _ziggurat_point(rng)
    return x
