"""What a compiled step can ask of its target."""

import math

from ppl.compiler.program import invoke
from ppl.engine.target import Target
from ppl.native.jit import inline
from ppl.native.memory import Array
from ppl.native.random import Stream, uniform

OK = 1
"""What a kernel returns. Numba turns an exception into 0, which therefore cannot mean success."""


@inline
def log_density(target: Target, position: Array) -> float:
    """The block's log-density up to a constant. Never NaN: -inf is a point to reject."""
    return invoke(target.density, position, 0)


@inline
def log_density_and_gradient(target: Target, position: Array, gradient: Array) -> float:
    """As `log_density`, and writes the gradient, which means nothing where the value is -inf."""
    return invoke(target.gradient, position, gradient)


@inline
def log_likelihood(target: Target, position: Array) -> float:
    """As `log_density`, without the priors of the block's own variables."""
    return invoke(target.likelihood, position, 0)


@inline
def stopped(target: Target) -> bool:
    """Whether to return at once: the run was interrupted or has failed, and discards this iteration."""
    return target.control.stop


@inline
def acceptance_probability(log_ratio: float) -> float:
    """min(1, exp(log_ratio)), and 0 for NaN."""
    return 1.0 if log_ratio >= 0 else math.exp(log_ratio) if log_ratio > -700 else 0.0


@inline
def metropolis(log_ratio: float, rng: Stream) -> tuple[bool, float]:
    """Whether to accept a move with this log Metropolis-Hastings ratio, and the probability of that."""
    probability = acceptance_probability(log_ratio)
    return uniform(rng) < probability, probability
