"""Gaussian processes: kernels, and functions drawn from them, exactly or in a Hilbert-space approximation."""

from ppl.gp.kernels import (
    Constant,
    ExpQuad,
    Kernel,
    Linear,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RatQuad,
    WhiteNoise,
)
from ppl.gp.processes import Marginal, exact, hilbert

__all__ = [
    "Constant",
    "ExpQuad",
    "Kernel",
    "Linear",
    "Marginal",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RatQuad",
    "WhiteNoise",
    "exact",
    "hilbert",
]
