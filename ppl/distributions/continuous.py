"""Continuous distributions."""

import math

from ppl.distributions.base import Distribution, Standardized
from ppl.distributions.supports import Interval, nonnegative, positive
from ppl.expressions import functions as fn
from ppl.expressions.tensor import Operand, Tensor

LOG_2PI = math.log(2 * math.pi)


class Normal(Distribution):
    def __init__(self, mu: Operand = 0.0, sigma: Operand = 1.0) -> None:
        self.mu = self.parameter("mu", mu)
        self.sigma = self.parameter("sigma", sigma, positive)

    def density(self, x: Tensor) -> Tensor:
        return -0.5 * fn.square((x - self.mu) / self.sigma) - fn.log(self.sigma) - 0.5 * LOG_2PI

    def standardized(self) -> Standardized:
        return Standardized(
            Normal(), lambda z: self.mu + self.sigma * z, lambda x: (x - self.mu) / self.sigma
        )


class HalfNormal(Distribution):
    support = nonnegative

    def __init__(self, sigma: Operand = 1.0) -> None:
        self.sigma = self.parameter("sigma", sigma, positive)

    def density(self, x: Tensor) -> Tensor:
        return Normal(0.0, self.sigma).density(x) + math.log(2)


class Uniform(Distribution):
    def __init__(self, lower: Operand = 0.0, upper: Operand = 1.0) -> None:
        self.lower = self.parameter("lower", lower)
        self.upper = self.parameter("upper", upper, Interval(self.lower, closed=False))
        self.support = Interval(self.lower, self.upper)

    def density(self, x: Tensor) -> Tensor:
        return -fn.log(self.upper - self.lower)
