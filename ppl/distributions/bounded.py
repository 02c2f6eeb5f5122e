"""Continuous distributions on the positive numbers, the unit interval and the circle."""

import functools
import math
from dataclasses import replace

from ppl.distributions.base import Distribution, Standardized
from ppl.distributions.continuous import Normal, hazard_tails, log_hazard
from ppl.distributions.supports import Interval, circle, nonnegative, positive, unit_interval, wrapped
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.incomplete import Tails, beta_tails, both_tails, from_smaller, gamma_tails


def _with_edges(support: Interval, *shapes: Tensor) -> Interval:
    """Close an edge only if a known shape gives it a density above 0. Otherwise data there are an error."""
    closed = [shape.node.constant and bool((value_of(shape.node) <= 1).any()) for shape in shapes]
    return replace(support, closed=(closed[0], closed[-1]))


def _log_gamma_moments(alpha: Tensor) -> tuple[Tensor, Tensor]:
    """The mode of the log of a Gamma(alpha, 1) variable, and the inverse of the curvature there."""
    return fn.log(alpha), 1 / alpha


class LogNormal(Distribution):
    """exp of a normal with mean `mu`, and standard deviation `sigma` or precision `tau`."""

    support = positive

    def __init__(self, mu: Operand = 0.0, sigma: Operand = None, tau: Operand = None) -> None:
        self.normal = Normal(self.parameter("mu", mu), self.declare_scale(sigma, "tau", tau))

    def log_density(self, x: Tensor) -> Tensor:
        return self.normal.log_density(fn.log(x)) - fn.log(x)

    def tails(self, x: Tensor) -> Tails:
        return self.normal.tails(fn.log(x))

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return fn.exp(self.normal.quantile(lower, upper))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        return self.normal.draw(rng, shape)

    def standardized(self) -> Standardized:
        standard, to_log, from_log = self.normal.standardized()
        return Standardized(standard, lambda z: fn.exp(to_log(z)), lambda x: from_log(fn.log(x)))

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        return self.normal.location, self.normal.scale


class Gamma(Distribution):
    """Shape `alpha` and rate `beta`, or mean `mu` and standard deviation `sigma`."""

    def __init__(
        self, alpha: Operand = None, beta: Operand = None, mu: Operand = None, sigma: Operand = None
    ) -> None:
        if self.given("alpha beta", "mu sigma", alpha=alpha, beta=beta, mu=mu, sigma=sigma) == "mu sigma":
            mu, sigma = self.parameter("mu", mu, positive), self.parameter("sigma", sigma, positive)
            self.alpha, self.beta = fn.square(mu / sigma), mu / fn.square(sigma)
        else:
            self.alpha = self.parameter("alpha", alpha, positive)
            self.beta = self.parameter("beta", beta, positive)
        self.support = _with_edges(nonnegative, self.alpha)

    def log_density(self, x: Tensor) -> Tensor:
        normaliser = self.alpha * special.log_factors(self.beta) - fn.gammaln(self.alpha)
        return as_tensor(fn.xlogy(self.alpha - 1, x) - self.beta * x + normaliser)

    def tails(self, x: Tensor) -> Tails:
        return gamma_tails(self.alpha, self.beta * x)

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        return rng.log_gamma(self.alpha, shape) - fn.log(self.beta)

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, variance = _log_gamma_moments(self.alpha)
        return mean - fn.log(self.beta), fn.sqrt(variance)


class ChiSquared(Gamma):
    """`nu` degrees of freedom."""

    def __init__(self, nu: Operand) -> None:
        self.alpha, self.beta = self.parameter("nu", nu, positive) / 2, as_tensor(0.5)
        self.support = _with_edges(nonnegative, self.alpha)


class InverseGamma(Distribution):
    """Shape `alpha` and scale `beta`, or mean `mu` and standard deviation `sigma`."""

    support = positive

    def __init__(
        self, alpha: Operand = None, beta: Operand = None, mu: Operand = None, sigma: Operand = None
    ) -> None:
        form = self.given("alpha beta", "alpha", "mu sigma", alpha=alpha, beta=beta, mu=mu, sigma=sigma)
        if form == "mu sigma":
            mu, sigma = self.parameter("mu", mu, positive), self.parameter("sigma", sigma, positive)
            self.alpha = 2 + fn.square(mu / sigma)
            self.beta = mu * (self.alpha - 1)
        else:
            self.alpha = self.parameter("alpha", alpha, positive)
            self.beta = self.parameter("beta", 1.0 if beta is None else beta, positive)

    def log_density(self, x: Tensor) -> Tensor:
        normaliser = self.alpha * fn.log(self.beta) - fn.gammaln(self.alpha)
        # The gradient of the second form stays finite where x overflows.
        inverse = 1 / x if x.node.constant else fn.exp(-fn.log(x))
        return as_tensor(normaliser - (self.alpha + 1) * fn.log(x) - self.beta * inverse)

    def tails(self, x: Tensor) -> Tails:
        return gamma_tails(self.alpha, self.beta / x)[::-1]

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        return fn.log(self.beta) - rng.log_gamma(self.alpha, shape)

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, variance = _log_gamma_moments(self.alpha)
        return fn.log(self.beta) - mean, fn.sqrt(variance)


class Weibull(Distribution):
    """Shape `alpha` and scale `beta`."""

    def __init__(self, alpha: Operand, beta: Operand) -> None:
        self.alpha = self.parameter("alpha", alpha, positive)
        self.beta = self.parameter("beta", beta, positive)
        self.support = _with_edges(nonnegative, self.alpha)

    def _log_hazard(self, x: Tensor) -> Tensor:
        return self.alpha * (fn.log(x) - fn.log(self.beta))

    def log_density(self, x: Tensor) -> Tensor:
        normaliser = fn.log(self.alpha) - self.alpha * fn.log(self.beta)
        return fn.xlogy(self.alpha - 1, x) - fn.exp(self._log_hazard(x)) + normaliser

    def tails(self, x: Tensor) -> Tails:
        return hazard_tails(self._log_hazard(x))

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return fn.exp(fn.log(self.beta) + log_hazard(lower, upper) / self.alpha)

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        return fn.log(self.beta) + fn.log(-fn.log1p(-rng.uniform(shape))) / self.alpha

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        return fn.log(self.beta) - 0.5 / self.alpha, 1.2 / self.alpha


class Pareto(Distribution):
    """Tail index `alpha`, from `m` upwards."""

    def __init__(self, alpha: Operand, m: Operand) -> None:
        self.alpha, self.m = self.parameter("alpha", alpha, positive), self.parameter("m", m, positive)
        self.support = Interval(self.m)

    def log_density(self, x: Tensor) -> Tensor:
        return fn.log(self.alpha) + self.alpha * fn.log(self.m) - (self.alpha + 1) * fn.log(x)

    def tails(self, x: Tensor) -> Tails:
        return both_tails(False, -self.alpha * fn.log1p((x - self.m) / self.m))

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return self.m * fn.exp(-upper / self.alpha)

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        log_ratio = -fn.log1p(-rng.uniform(shape)) / self.alpha  # Of x to m.
        return fn.log(self.m) + log_ratio + special.log1mexp(-log_ratio)


class Beta(Distribution):
    """Shapes `alpha` and `beta`; or mean `mu`, with standard deviation `sigma` or `nu` = alpha + beta."""

    def __init__(
        self,
        alpha: Operand = None,
        beta: Operand = None,
        mu: Operand = None,
        sigma: Operand = None,
        nu: Operand = None,
    ) -> None:
        form = self.given(
            "alpha beta", "mu sigma", "mu nu", alpha=alpha, beta=beta, mu=mu, sigma=sigma, nu=nu
        )
        if form == "alpha beta":
            self.alpha = self.parameter("alpha", alpha, positive)
            self.beta = self.parameter("beta", beta, positive)
        else:
            mu = self.parameter("mu", mu, Interval(0, 1, closed=False))
            if form == "mu nu":
                nu = self.parameter("nu", nu, positive)
            else:
                widest = fn.sqrt(mu * (1 - mu))
                nu = fn.square(widest / self.parameter("sigma", sigma, Interval(0, widest, closed=False))) - 1
            self.alpha, self.beta = mu * nu, (1 - mu) * nu
        self.support = _with_edges(unit_interval, self.alpha, self.beta)

    def log_density(self, x: Tensor) -> Tensor:
        a, b = self.alpha, self.beta
        # The guarded form costs twice as much, so it is kept for where it is computed once.
        once = all(shape.node.constant for shape in (a, b)) or not (a.shape or b.shape)
        normaliser = special.log_beta(a, b) if once else fn.gammaln(a) + fn.gammaln(b) - fn.gammaln(a + b)
        return fn.xlogy(a - 1, x) + fn.xlog1py(b - 1, -x) - normaliser

    def tails(self, x: Tensor) -> Tails:
        return beta_tails(self.alpha, self.beta, x, 1 - x)

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        return rng.log_gamma(self.alpha, shape) - rng.log_gamma(self.beta, shape)

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        (first, spread), (second, other) = map(_log_gamma_moments, (self.alpha, self.beta))
        return first - second, fn.sqrt(spread + other)


class VonMises(Distribution):
    """An angle from -pi to pi, with mean direction `mu` and concentration `kappa`."""

    support = circle

    def __init__(self, mu: Operand = 0.0, kappa: Operand = 1.0) -> None:
        self.mu, self.kappa = self.parameter("mu", mu), self.parameter("kappa", kappa, nonnegative)

    def _peak(self) -> Tensor:
        return -fn.log(math.tau * special.i0e(self.kappa))

    def log_density(self, x: Tensor) -> Tensor:
        half, centre = x / 2, self.mu / 2
        if x.node.constant and not centre.shape:  # The data's sines are then taken once, not at every step.
            chord = fn.sin(half) * fn.cos(centre) - fn.cos(half) * fn.sin(centre)
        else:
            chord = fn.sin(half - centre)
        return self._peak() - 2 * self.kappa * fn.square(chord)

    def tails(self, x: Tensor) -> Tails:
        mu = wrapped(self.mu)
        lower, upper = self._arc(-math.pi - mu, x - mu), self._arc(x - mu, math.pi - mu)
        return from_smaller(lower, upper)

    def _arc(self, start: Tensor, end: Tensor) -> Tensor:
        """The log of the mass between two angles from the mode, by quadrature on each monotone half turn."""
        points, weights = special.legendre_rule()
        kappa, pieces = self.kappa, []
        for turn in range(-2, 2):
            edges = (turn * math.pi, (turn + 1) * math.pi)
            a, b = (fn.where(t < edges[1], fn.maximum(t, edges[0]), edges[1]) for t in (start, end))
            near = edges[1] - b if turn % 2 else a - edges[0]  # From the mode to the piece's highest point.
            depth = fn.square(fn.sin(near / 2))
            last = fn.minimum(depth + 20 / kappa, 1.0)  # Beyond it the density has fallen by exp(-40).
            reach = fn.stop_gradient(2 * fn.arctan2(fn.sqrt(last), fn.sqrt(1 - last)) - near)
            length = fn.where((last < 1) & (reach < b - a), reach, b - a)
            depths = fn.square(fn.sin((near[..., None] + length[..., None] * points) / 2))
            mean = reductions.sum(weights * fn.exp(2 * kappa[..., None] * (depth[..., None] - depths)), -1)
            pieces.append((length * mean, -2 * kappa * depth))
        heights = [fn.where(size > 0, height, -math.inf) for size, height in pieces]
        top = fn.stop_gradient(functools.reduce(fn.maximum, heights))
        total = sum(fn.strong_multiply(size, fn.exp(height - top)) for size, height in pieces)
        return self._peak() + top + fn.log(total)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return wrapped(self.mu + rng.von_mises(self.kappa, shape))
