"""Location-scale families: each is written for its standard member, and shifted and scaled in one place."""

import copy
import math

from ppl.distributions.base import Distribution, Standardized
from ppl.distributions.supports import Interval, nonnegative, positive, real
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.functions import LOG_2, LOG_SQRT_2PI
from ppl.expressions.special.incomplete import Tails, beta_fraction, both_tails


class LocationScale(Distribution):
    """`location + scale * z`, where the `standard_` methods describe z."""

    location = as_tensor(0.0)
    scale = as_tensor(1.0)

    def standard_log_density(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def standard_tails(self, z: Tensor) -> Tails:
        raise NotImplementedError

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor | None:
        """None if there is no closed form."""
        return None

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor | None:
        """None to invert the CDF."""
        return None

    def _to_standard(self, x: Tensor) -> Tensor:
        return (x - self.location) / self.scale

    def _to_value(self, z: Tensor) -> Tensor:
        return self.location + self.scale * z

    def log_density(self, x: Tensor) -> Tensor:
        return self.standard_log_density(self._to_standard(x)) - fn.log(self.scale)

    def tails(self, x: Tensor) -> Tails:
        return self.standard_tails(self._to_standard(x))

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        z = self.standard_quantile(lower, upper)
        return super().quantile(lower, upper) if z is None else self._to_value(z)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        z = self.standard_draw(rng, shape)
        return super().draw(rng, shape) if z is None else self._to_value(z)

    def standardized(self) -> Standardized:
        standard = copy.copy(self)  # It keeps the parameters, so an invalid scale still has no density.
        standard.location, standard.scale = LocationScale.location, LocationScale.scale
        standard.support = type(self).support
        return Standardized(standard, self._to_value, self._to_standard)

    def free_location_and_scale(self) -> tuple[Tensor, Tensor] | None:
        return (self.location, self.scale) if self.support is real else None


class Symmetric(LocationScale):
    """A family whose standard member is symmetric about zero, and so is known from the law of |z|."""

    def folded_tails(self, size: Tensor) -> Tails:
        raise NotImplementedError

    def folded_quantile(self, upper: Tensor) -> Tensor | None:
        return None

    def standard_tails(self, z: Tensor) -> Tails:
        return both_tails(z < 0, self.folded_tails(special.magnitude(z))[1] - LOG_2)

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor | None:
        size = self.folded_quantile(fn.minimum(lower, upper) + LOG_2)
        return None if size is None else fn.where(lower < upper, -size, size)


class Folded(LocationScale):
    """The absolute value of a symmetric family about zero."""

    support = nonnegative
    whole: Symmetric

    def standard_log_density(self, z: Tensor) -> Tensor:
        return self.whole.standard_log_density(z) + LOG_2

    def standard_tails(self, z: Tensor) -> Tails:
        return self.whole.folded_tails(z)

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor | None:
        return self.whole.folded_quantile(upper)

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor | None:
        return abs(self.whole.draw(rng, shape))

    def free_location_and_scale(self) -> tuple[Tensor, Tensor]:
        return fn.log(self.scale) - 0.5, as_tensor(1.2)


class Normal(Symmetric):
    """Mean `mu`, and standard deviation `sigma` or precision `tau`."""

    def __init__(self, mu: Operand = 0.0, sigma: Operand = None, tau: Operand = None) -> None:
        self.location = self.mu = self.parameter("mu", mu)
        self.scale = self.sigma = self.declare_scale(sigma, "tau", tau)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return -0.5 * fn.square(z) - LOG_SQRT_2PI

    def standard_tails(self, z: Tensor) -> Tails:
        return special.log_ndtr(z), special.log_ndtr(-z)

    def folded_tails(self, size: Tensor) -> Tails:
        near = size < 0.5
        inner = fn.log(special.erf(size * math.sqrt(0.5)))
        return both_tails(near, fn.where(near, inner, special.log_ndtr(-size) + LOG_2))

    def folded_quantile(self, upper: Tensor) -> Tensor:
        return abs(special.ndtri_exp(upper - LOG_2))

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.normal(shape)


class StudentT(Symmetric):
    """`nu` degrees of freedom, location `mu`, and scale `sigma` or `lam` = 1 / sigma^2."""

    def __init__(self, nu: Operand, mu: Operand = 0.0, sigma: Operand = None, lam: Operand = None) -> None:
        self.nu = self.parameter("nu", nu, positive)
        self.location = self.parameter("mu", mu)
        self.scale = self.declare_scale(sigma, "lam", lam)

    def standard_log_density(self, z: Tensor) -> Tensor:
        peak = special.rising_excess(self.nu / 2, 0.5) - LOG_SQRT_2PI
        return peak - (self.nu + 1) / 2 * fn.log1p(fn.square(z) * (1 / self.nu))

    def folded_tails(self, size: Tensor) -> Tails:
        # An incomplete beta function, with its square root taken by hand so that zero has a gradient.
        nu, square = self.nu, fn.square(size)
        near = square * (nu + 2) < 3 * nu
        fraction = beta_fraction(near, 0.5, nu / 2, square / (nu + square), nu / (nu + square))
        rest = self.standard_log_density(size) - fn.log(fraction)
        inner, outer = both_tails(near, fn.log(size) + rest)
        return inner, fn.where(near, fn.log1p(-size * fn.exp(rest)), outer)

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.normal(shape) * fn.exp((fn.log(self.nu / 2) - rng.log_gamma(self.nu / 2, shape)) / 2)


class Cauchy(Symmetric):
    """Location `alpha` and scale `beta`."""

    def __init__(self, alpha: Operand = 0.0, beta: Operand = 1.0) -> None:
        self.location = self.parameter("alpha", alpha)
        self.scale = self.parameter("beta", beta, positive)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return -fn.log1p(fn.square(z)) - math.log(math.pi)

    def folded_tails(self, size: Tensor) -> Tails:
        near = size < 1
        angle = fn.arctan2(fn.where(near, size, 1.0), fn.where(near, 1.0, size)) * (2 / math.pi)
        small, large = fn.log(angle), fn.log1p(-angle)
        return fn.where(near, small, large), fn.where(near, large, small)

    def folded_quantile(self, upper: Tensor) -> Tensor:
        return fn.sin(-math.pi / 2 * fn.expm1(upper)) / fn.sin(math.pi / 2 * fn.exp(upper))


class Laplace(Symmetric):
    """Location `mu` and scale `b`."""

    def __init__(self, mu: Operand = 0.0, b: Operand = 1.0) -> None:
        self.location = self.parameter("mu", mu)
        self.scale = self.parameter("b", b, positive)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return -abs(z) - LOG_2

    def folded_tails(self, size: Tensor) -> Tails:
        return both_tails(False, -size)

    def folded_quantile(self, upper: Tensor) -> Tensor:
        return -upper


class Logistic(LocationScale):
    """Location `mu` and scale `s`."""

    def __init__(self, mu: Operand = 0.0, s: Operand = 1.0) -> None:
        self.location = self.parameter("mu", mu)
        self.scale = self.parameter("s", s, positive)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return -abs(z) - 2 * fn.softplus(-abs(z))

    def standard_tails(self, z: Tensor) -> Tails:
        return -fn.softplus(-z), -fn.softplus(z)

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower - upper


class Gumbel(LocationScale):
    """The law of maxima, with location `mu` and scale `beta`."""

    def __init__(self, mu: Operand = 0.0, beta: Operand = 1.0) -> None:
        self.location = self.parameter("mu", mu)
        self.scale = self.parameter("beta", beta, positive)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return -z - fn.exp(-z)

    def standard_tails(self, z: Tensor) -> Tails:
        return hazard_tails(-z)[::-1]

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return -log_hazard(upper, lower)


def hazard_tails(log_total: Tensor) -> Tails:
    """The tails where the cumulative hazard has this log. Below -40, 1 - exp(-h) is h to rounding."""
    upper = -fn.exp(log_total)
    return fn.where(log_total < -40, log_total, special.log1mexp(upper)), upper


def log_hazard(lower: Tensor, upper: Tensor) -> Tensor:
    """The inverse of `hazard_tails`."""
    return fn.where(lower < -40, lower, fn.log(-upper))


class SkewNormal(LocationScale):
    """Azzalini's, with skew `alpha`, location `mu`, and scale `sigma` or `tau` = 1 / sigma^2."""

    def __init__(
        self, alpha: Operand = 1.0, mu: Operand = 0.0, sigma: Operand = None, tau: Operand = None
    ) -> None:
        self.alpha = self.parameter("alpha", alpha)
        self.location = self.parameter("mu", mu)
        self.scale = self.declare_scale(sigma, "tau", tau)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return _skewed(z, self.alpha)

    def standard_tails(self, z: Tensor) -> Tails:
        # The formula with Owen's T loses all digits in the thin tail, so that tail is found by quadrature.
        # The two tails beyond |z| sum to 2 Phi(-|z|), which gives the thick one.
        size, skew = special.magnitude(z), special.magnitude(self.alpha)
        steepness = 1 + fn.square(skew)
        reach = fn.stop_gradient(80 / steepness / (size + fn.sqrt(fn.square(size) + 80 / steepness)))
        points, weights = special.legendre_rule()
        heights = _skewed(-size[..., None] - reach[..., None] * points, skew[..., None])
        thin = reductions.logsumexp(heights + fn.log(weights), -1) + fn.log(reach)
        thick = special.logdiffexp(special.log_ndtr(-size) + LOG_2, thin)
        return both_tails(z < 0, fn.where((z < 0) == (self.alpha < 0), thick, thin))

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return (self.alpha * abs(rng.normal(shape)) + rng.normal(shape)) / fn.sqrt(1 + fn.square(self.alpha))


def _skewed(z: Tensor, alpha: Tensor) -> Tensor:
    return special.log_ndtr(alpha * z) - 0.5 * fn.square(z) + (LOG_2 - LOG_SQRT_2PI)


class HalfNormal(Folded):
    """The size of a normal about zero, with scale `sigma` or `tau` = 1 / sigma^2."""

    whole = Normal()

    def __init__(self, sigma: Operand = None, tau: Operand = None) -> None:
        self.scale = self.sigma = self.declare_scale(sigma, "tau", tau)


class HalfStudentT(Folded):
    """The size of a Student's t about zero: `nu` degrees of freedom, and scale `sigma` or `lam` = 1 / sigma^2."""

    def __init__(self, nu: Operand, sigma: Operand = None, lam: Operand = None) -> None:
        self.whole = StudentT(self.parameter("nu", nu, positive))
        self.scale = self.declare_scale(sigma, "lam", lam)

    def log_density(self, x: Tensor) -> Tensor:
        nu = self.parameters["nu"].value
        if x.node.constant or bounds(nu.node)[0] >= 1:
            return super().log_density(x)
        # A prior with so heavy a tail has mass where the square of x overflows, so this uses log(x) alone.
        peak = super().log_density(as_tensor(0.0))
        return peak - (nu + 1) / 2 * fn.softplus(2 * (fn.log(x) - fn.log(self.scale)) - fn.log(nu))


class HalfCauchy(Folded):
    """The size of a Cauchy about zero, with scale `beta`."""

    whole = Cauchy()

    def __init__(self, beta: Operand = 1.0) -> None:
        self.scale = self.parameter("beta", beta, positive)


class Exponential(Folded):
    """Rate `lam`, or mean `scale`."""

    whole = Laplace()

    def __init__(self, lam: Operand = None, scale: Operand = None) -> None:
        if self.given("lam", "scale", "", lam=lam, scale=scale) == "scale":
            self.scale = self.parameter("scale", scale, positive)
        else:
            self.scale = special.reciprocal(self.parameter("lam", 1.0 if lam is None else lam, positive))

    def log_density(self, x: Tensor) -> Tensor:
        rate = special.reciprocal(self.scale)
        return fn.log(rate) - rate * x

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.exponential(shape)


class Uniform(LocationScale):
    """Flat from `lower` to `upper`."""

    support = Interval(0, 1)

    def __init__(self, lower: Operand = 0.0, upper: Operand = 1.0) -> None:
        self.location = self.lower = self.parameter("lower", lower)
        self.upper = self.parameter("upper", upper, Interval(self.lower, closed=False))
        self.scale = self.upper - self.lower
        self.support = Interval(self.lower, self.upper)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return as_tensor(0.0)

    def standard_tails(self, z: Tensor) -> Tails:
        return fn.log(z), fn.log1p(-z)

    def standard_quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return fn.exp(lower)

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.uniform(shape)


class Flat(Distribution):
    """The improper density 1 on all real numbers."""

    proper = False

    def log_density(self, x: Tensor) -> Tensor:
        return as_tensor(0.0)


class HalfFlat(Flat):
    """The improper density 1 on the positive numbers."""

    support = nonnegative
