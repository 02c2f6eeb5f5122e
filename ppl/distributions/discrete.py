"""Distributions of counts and other whole numbers."""

import math

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import (
    Integers,
    Interval,
    counts,
    integers,
    nonnegative,
    positive,
    unit_interval,
)
from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.incomplete import Tails, beta_tails, both_tails, from_smaller, gamma_tails

LARGE_COUNT = 1e5
"""Beyond this, k log k rounds by more than 1e-10, and densities take a slower form that does not cancel."""


def _large(*values: Tensor) -> bool:
    return any(value.node.constant and (value_of(value.node) > LARGE_COUNT).any() for value in values)


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    if _large(n, k):
        return -fn.log1p(n) - special.log_beta(k + 1, n - k + 1)
    return fn.gammaln(n + 1) - fn.gammaln(k + 1) - fn.gammaln(n - k + 1)


class Trials(Distribution):
    """Independent trials that succeed with probability `p`. `logit` is its log-odds, where the graph has them."""

    def declare_probability(self, p: Operand, logit_p: Operand) -> None:
        if self.given("p", "logit_p", p=p, logit_p=logit_p) == "p":
            self.p = self.parameter("p", p, unit_interval)
            self.logit = special.argument_of(ops.expit, self.p)
        else:
            self.logit = self.parameter("logit_p", logit_p)
            self.p = fn.expit(self.logit)

    def logs(self) -> tuple[Tensor, Tensor]:
        """log(p) and log(1 - p)."""
        if self.logit is None:
            return special.log_probabilities(self.p)
        return -fn.softplus(-self.logit), -fn.softplus(self.logit)

    def failure(self) -> Tensor:
        return special.complement(self.p) if self.logit is None else fn.expit(-self.logit)


class Bernoulli(Trials):
    """1 with probability `p`, or with log-odds `logit_p`; else 0."""

    support = Integers(0, 1)

    def __init__(self, p: Operand = None, logit_p: Operand = None) -> None:
        self.declare_probability(p, logit_p)

    def log_density(self, x: Tensor) -> Tensor:
        if self.p.shape and not self.p.node.constant:  # One special function a row, not one for each outcome.
            if self.logit is not None:
                return -fn.softplus((1 - 2 * x) * self.logit)
            if (probit := special.argument_of(special.NDTR, self.p)) is not None:
                return special.log_ndtr((2 * x - 1) * probit)
        return fn.where(x, *self.logs())

    def tails(self, x: Tensor) -> Tails:
        return self.logs()[::-1]

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return fn.astype(rng.uniform(shape) < self.p, int)


class Binomial(Trials):
    """Successes in `n` trials, each with probability `p` or log-odds `logit_p`."""

    def __init__(self, n: Operand, p: Operand = None, logit_p: Operand = None) -> None:
        self.n = self.parameter("n", n, counts)
        self.declare_probability(p, logit_p)
        self.support = Integers(0, self.n)

    def log_density(self, x: Tensor) -> Tensor:
        n = self.n
        if _large(n, x):
            both = special.log_poisson(x, n * self.p) + special.log_poisson(n - x, n * self.failure())
            return both - special.log_poisson(n, n)
        if self.logit is not None and self.logit.shape:
            # Counted from the likelier outcome, so that one softplus serves and nothing cancels.
            rarer, size = fn.where(self.logit < 0, x, n - x), special.magnitude(self.logit)
            return _log_choose(n, x) - rarer * size - n * fn.softplus(-size)
        success, failure = self.logs()
        return _log_choose(n, x) + fn.strong_multiply(x, success) + fn.strong_multiply(n - x, failure)

    def tails(self, x: Tensor) -> Tails:
        return beta_tails(self.n - x, x + 1, self.failure(), self.p)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.binomial(self.n, self.p, shape)


class BetaBinomial(Distribution):
    """Successes in `n` trials that share a probability drawn from Beta(`alpha`, `beta`)."""

    MOST_TERMS = 10**8

    def __init__(self, alpha: Operand, beta: Operand, n: Operand) -> None:
        self.alpha = self.parameter("alpha", alpha, positive)
        self.beta = self.parameter("beta", beta, positive)
        self.n = self.parameter("n", n, counts)
        self.support = Integers(0, self.n)

    def log_density(self, x: Tensor) -> Tensor:
        a, b, n = self.alpha, self.beta, self.n
        binomial = _log_choose(n, x) - x * fn.log1p(b / a) - (n - x) * fn.log1p(a / b)
        excess = special.rising_excess
        return binomial + excess(a, x) + excess(b, n - x) - excess(a + b, n)

    def tails(self, x: Tensor) -> Tails:
        terms = bounds(self.n.node)[1] + 1
        if terms * math.prod(np.broadcast_shapes(x.shape, self.batch_shape)) > self.MOST_TERMS:
            raise ValueError(
                f"BetaBinomial's CDF sums n + 1 terms a row, at most {self.MOST_TERMS:g} in all, "
                f"but n can be {terms - 1:g}."
            )
        k = as_tensor(np.arange(int(terms)))
        each = BetaBinomial(
            self.alpha[..., None], self.beta[..., None], self.n[..., None]
        ).log_density_anywhere(k)
        below = k <= x[..., None]
        lower, upper = (reductions.logsumexp(fn.where(side, each, -np.inf), -1) for side in (below, ~below))
        return from_smaller(lower, upper)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        p = fn.expit(rng.log_gamma(self.alpha, shape) - rng.log_gamma(self.beta, shape))
        return rng.binomial(self.n, p, shape)


class Poisson(Distribution):
    """Mean `mu`."""

    support = counts

    def __init__(self, mu: Operand) -> None:
        self.mu = self.parameter("mu", mu, nonnegative)

    def log_density(self, x: Tensor) -> Tensor:
        if _large(x, self.mu):
            return special.log_poisson(x, self.mu)
        return fn.strong_multiply(x, special.log_factors(self.mu)) - self.mu - fn.gammaln(x + 1)

    def tails(self, x: Tensor) -> Tails:
        if x.node.constant and not value_of(x.node).any():  # As in a hurdle.
            return both_tails(True, -self.mu)
        return gamma_tails(x + 1, self.mu)[::-1]

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.poisson(self.mu, shape)

    def draw_positive(self, rng: Random, shape: Shape) -> Tensor:
        """A draw given that it is not 0: the first arrival of a process on (0, 1), then those after it."""
        waited = -fn.log1p(rng.uniform(shape) * fn.expm1(-self.mu))
        return 1 + rng.poisson(fn.maximum(self.mu - waited, 0.0), shape)


class NegativeBinomial(Distribution):
    """Mean `mu` and variance mu + mu^2 / `alpha`; or the failures before `n` successes of probability `p`."""

    support = counts

    def __init__(
        self, mu: Operand = None, alpha: Operand = None, p: Operand = None, n: Operand = None
    ) -> None:
        self.given("mu alpha", "p n", "mu n", "p alpha", mu=mu, alpha=alpha, p=p, n=n)
        mean = (
            self.parameter("mu", mu, nonnegative)
            if p is None
            else self.parameter("p", p, _POSITIVE_PROBABILITY)
        )
        self.alpha = (
            self.parameter("alpha", alpha, positive) if n is None else self.parameter("n", n, positive)
        )
        self.mu = mean if p is None else self.alpha * (1 - mean) / mean

    def log_density(self, x: Tensor) -> Tensor:
        # Written as a Poisson's terms plus corrections, so that no digits are lost as alpha grows.
        mu, alpha = self.mu, self.alpha
        spread = fn.log1p(mu * (1 / alpha))
        if _large(x):  # For huge counts those terms nearly cancel, so a beta function is used.
            choices = -fn.log(alpha + x) - special.log_beta(alpha, x + 1)
            return choices - alpha * spread - fn.strong_multiply(x, fn.log1p(alpha / mu))
        poisson = fn.strong_multiply(x, special.log_factors(mu)) - fn.gammaln(x + 1)
        return poisson - (alpha + x) * spread + special.rising_excess(alpha, x)

    def tails(self, x: Tensor) -> Tails:
        mu, alpha = self.mu, self.alpha
        if x.node.constant and not value_of(x.node).any():
            return both_tails(True, -alpha * fn.log1p(mu * (1 / alpha)))
        return beta_tails(alpha, x + 1, alpha / (alpha + mu), mu / (alpha + mu))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.poisson(rng.gamma(self.alpha, shape) * (self.mu / self.alpha), shape)

    def draw_positive(self, rng: Random, shape: Shape) -> Tensor:
        """As for a Poisson. The time of the first arrival also informs the gamma-distributed rate."""
        alpha, span = self.alpha, self.mu / self.alpha
        waited = fn.expm1(-fn.log1p(rng.uniform(shape) * fn.expm1(-alpha * fn.log1p(span))) / alpha)
        return 1 + rng.poisson(
            rng.gamma(alpha + 1, shape) * fn.maximum(span - waited, 0.0) / (1 + waited), shape
        )


_POSITIVE_PROBABILITY = Interval(0, 1, closed=(False, True))


class Geometric(Distribution):
    """The trial, counted from 1, of the first success of probability `p`."""

    support = Integers(1)

    def __init__(self, p: Operand) -> None:
        self.success, self.failure = special.log_probabilities(self.parameter("p", p, _POSITIVE_PROBABILITY))

    def log_density(self, x: Tensor) -> Tensor:
        return self.success + fn.strong_multiply(x - 1, self.failure)

    def tails(self, x: Tensor) -> Tails:
        return both_tails(False, x * self.failure)

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return fn.astype(fn.floor(upper / self.failure) + 1, int)


class DiscreteUniform(Distribution):
    """Each whole number from `lower` to `upper`, both included."""

    def __init__(self, lower: Operand, upper: Operand) -> None:
        self.lower = self.parameter("lower", lower, integers)
        self.upper = self.parameter("upper", upper, Integers(self.lower))
        self.count = self.upper - self.lower + 1
        self.support = Integers(self.lower, self.upper)

    def log_density(self, x: Tensor) -> Tensor:
        return -fn.log(self.count)

    def tails(self, x: Tensor) -> Tails:
        below, above = x - self.lower + 1, self.upper - x
        return both_tails(below < above, fn.log(fn.minimum(below, above) / self.count))

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return fn.astype(fn.minimum(self.lower + fn.floor(fn.exp(lower) * self.count), self.upper), int)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return fn.astype(self.lower + fn.floor(rng.uniform(shape) * self.count), int)


class DiscreteFlat(Distribution):
    """The improper weight 1 on each whole number, from `lower` to `upper` if they are given. A factor shapes it."""

    proper = False

    def __init__(self, lower: Operand = None, upper: Operand = None) -> None:
        if lower is not None:
            lower = self.parameter("lower", lower, integers, infinite=True)
        if upper is not None:
            upper = self.parameter("upper", upper, Integers(lower), infinite=True)
        self.support = Integers(lower, upper)

    def log_density(self, x: Tensor) -> Tensor:
        return as_tensor(0.0)
