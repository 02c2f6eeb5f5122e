"""Skewed laws for response times, quantile regression and extremes."""

import numpy as np

from ppl.distributions.base import Distribution, Standardized
from ppl.distributions.continuous import LocationScale, hazard_tails, log_hazard
from ppl.distributions.supports import Interval, positive
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.functions import LOG_SQRT_2PI, log_ndtr
from ppl.expressions.special.incomplete import Tails, both_tails, from_smaller


def _log_tilted_tail(z: Tensor, shift: Tensor) -> Tensor:
    """log of exp(shift^2 / 2 - shift z) Phi(z - shift). For a large shift, Mills's ratio avoids the cancellation."""
    by_ratio = -0.5 * fn.square(z) - LOG_SQRT_2PI - fn.log(Tensor(special.INVERSE_MILLS((z - shift).node)))
    return fn.where(z < shift, by_ratio, shift * (0.5 * shift - z) + log_ndtr(z - shift))


class Wald(Distribution):
    """The inverse Gaussian with mean `mu` and shape `lam`, or `phi` = lam / mu, shifted by `alpha`."""

    def __init__(
        self, mu: Operand = None, lam: Operand = None, phi: Operand = None, alpha: Operand = 0.0
    ) -> None:
        form = self.given("mu lam", "mu phi", "lam phi", "mu", mu=mu, lam=lam, phi=phi)
        values = {"mu": mu, "lam": lam, "phi": phi}
        given = {name: self.parameter(name, values[name], positive) for name in form.split()}
        self.mu = given["mu"] if "mu" in given else given["lam"] / given["phi"]
        self.lam = self.mu * given["phi"] if form == "mu phi" else given.get("lam", as_tensor(1.0))
        self.alpha = self.parameter("alpha", alpha)
        self.support = Interval(self.alpha, closed=False)

    def log_density(self, x: Tensor) -> Tensor:
        y = x - self.alpha
        misfit = self.lam * fn.square(y / self.mu - 1) / y
        return as_tensor(0.5 * (fn.log(self.lam) - misfit) - 1.5 * fn.log(y) - LOG_SQRT_2PI)

    def tails(self, x: Tensor) -> Tails:
        root = fn.sqrt(self.lam / (x - self.alpha))
        z = root * ((x - self.alpha) / self.mu - 1)
        reflected = _log_tilted_tail(z, 2 * (z + root))  # exp(2 lam / mu) Phi(-z - 2 root)
        return from_smaller(fn.logaddexp(log_ndtr(z), reflected), special.logdiffexp(log_ndtr(-z), reflected))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        # One of the two roots of a quadratic in a chi-squared draw: Michael, Schucany and Haas (1976).
        w = self.mu * fn.square(rng.normal(shape)) / (2 * self.lam)
        ratio = 1 + w + fn.sqrt(w * (w + 2))
        return self.alpha + self.mu * fn.where(rng.uniform(shape) * (1 + ratio) < ratio, 1 / ratio, ratio)


class ExGaussian(LocationScale):
    """The sum of a normal, with mean `mu` and standard deviation `sigma`, and an exponential with mean `nu`."""

    def __init__(self, mu: Operand = 0.0, sigma: Operand = 1.0, nu: Operand = None) -> None:
        self.given("nu", nu=nu)
        self.location = self.parameter("mu", mu)
        self.scale = self.parameter("sigma", sigma, positive)
        self.rate = self.scale / self.parameter("nu", nu, positive)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return fn.log(self.rate) + _log_tilted_tail(z, self.rate)

    def standard_tails(self, z: Tensor) -> Tails:
        # The mass that the exponential takes from below z to above it.
        carried = _log_tilted_tail(z, self.rate)
        return from_smaller(special.logdiffexp(log_ndtr(z), carried), fn.logaddexp(log_ndtr(-z), carried))

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.normal(shape) + rng.exponential(shape) / self.rate


class AsymmetricLaplace(LocationScale):
    """It falls from `mu` at the rate `b` / `kappa` below, and `b` * `kappa` above.

    In place of `kappa`, give the probability `q` below `mu`, which is then that quantile.
    """

    def __init__(self, kappa: Operand = None, mu: Operand = 0.0, b: Operand = 1.0, q: Operand = None) -> None:
        if self.given("kappa", "q", kappa=kappa, q=q) == "q":
            self.log_odds = fn.log(q := self.parameter("q", q, Interval(0, 1, closed=False))) - fn.log1p(-q)
        else:
            self.log_odds = 2 * fn.log(self.parameter("kappa", kappa, positive))
        self.kappa = fn.exp(0.5 * self.log_odds)
        self.log_below, self.log_above = -fn.softplus(-self.log_odds), -fn.softplus(self.log_odds)
        self.location = self.parameter("mu", mu)
        self.scale = special.reciprocal(self.parameter("b", b, positive))

    def _decay(self, z: Tensor) -> Tensor:
        return z * fn.where(z < 0, 1 / self.kappa, -self.kappa)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return self._decay(z) + (0.5 * self.log_odds + self.log_above)

    def standard_tails(self, z: Tensor) -> Tails:
        return both_tails(z < 0, self._decay(z) + fn.where(z < 0, self.log_below, self.log_above))

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        below = (lower - self.log_below) * self.kappa
        return fn.where(below < 0, below, (self.log_above - upper) / self.kappa)


class GenExtreme(LocationScale):
    """The generalised extreme value law, with location `mu`, scale `sigma` and shape `xi`.

    A positive `xi` gives a heavy upper tail, as in Coles (2001). With `scipy`, it has SciPy's opposite sign.
    """

    SERIES_BELOW = 1e-3
    """Where xi times z is smaller, a series joins the formula smoothly to Gumbel's at xi = 0."""

    def __init__(
        self, mu: Operand = 0.0, sigma: Operand = 1.0, xi: Operand = 0.0, scipy: bool = False
    ) -> None:
        self.location = self.parameter("mu", mu)
        self.scale = self.parameter("sigma", sigma, positive)
        self.xi = -self.parameter("xi", xi) if scipy else self.parameter("xi", xi)
        self.support = self._between_ends(self.location, self.scale)

    def _between_ends(self, location: Operand, scale: Operand) -> Interval:
        """The support, if the sign of xi is known. Otherwise all numbers, of which some have no density."""
        (low, high), end = bounds(self.xi.node), location - scale / self.xi
        return Interval(end if low > 0 else None, end if high < 0 else None, closed=False)

    def _as_gumbel(self, z: Tensor) -> Tensor:
        u = self.xi * z
        series = z * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5))))
        return fn.where(abs(u) < self.SERIES_BELOW, series, fn.log1p(u) / self.xi)

    def standard_log_density(self, z: Tensor) -> Tensor:
        t = self._as_gumbel(z)
        return fn.where(self.xi * z > -1, -(1 + self.xi) * t - fn.exp(-t), -np.inf)

    def standard_tails(self, z: Tensor) -> Tails:
        inside, (upper, lower) = self.xi * z > -1, hazard_tails(-self._as_gumbel(z))
        beyond = fn.where(z < 0, -np.inf, 0.0), fn.where(z < 0, 0.0, -np.inf)
        return fn.where(inside, lower, beyond[0]), fn.where(inside, upper, beyond[1])

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        t = -log_hazard(upper, lower)
        u = self.xi * t
        series = t * (1 + u * (1 / 2 + u * (1 / 6 + u * (1 / 24 + u / 120))))
        return fn.where(abs(u) < self.SERIES_BELOW, series, fn.expm1(u) / self.xi)

    def standardized(self) -> Standardized:
        result = super().standardized()
        result.standard.support = self._between_ends(0.0, 1.0)
        return result
