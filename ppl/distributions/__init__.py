"""Distributions, with PyMC's class names, parameter names and order."""

from ppl.distributions.base import Distribution
from ppl.distributions.continuous import HalfNormal, Normal, Uniform

__all__ = ["Distribution", "HalfNormal", "Normal", "Uniform"]
