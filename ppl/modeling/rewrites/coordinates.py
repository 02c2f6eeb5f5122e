"""Coordinates between a centred and a non-centred prior, in which a variable is nearly standard normal.

A variable u acts on the rest of the density through an effect y, which is affine in u given the other variables.
That rest is approximated by a Gaussian site exp(b y - h y^2 / 2), and u's prior by a Gaussian. Samplers move z,
which is u standardised under the product of the two. With h = 0 that is the non-centred form, and as h grows it
becomes the centred one. It is a change of variables with its Jacobian, so the draws are exact for any h >= 0 and b.

The method is our own. Its relatives are Kleppe (2019), "Dynamically rescaled Hamiltonian Monte Carlo for Bayesian
hierarchical models", and Gorinova, Moore and Hoffman (2020), "Automatic reparameterisation of probabilistic programs".
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph.node import Node, Shape, is_number, placeholder
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.native.memory import Array


class Affine(NamedTuple):
    """`offset + scale * x`, element by element."""

    offset: Tensor = as_tensor(0.0)
    scale: Tensor = as_tensor(1.0)

    def __call__(self, x: Tensor) -> Tensor:
        return self.offset + self.scale * x

    def inverse(self, y: Tensor) -> Tensor:
        return (y - self.offset) / self.scale

    def after(self, first: "Affine") -> "Affine":
        return Affine(self.offset + fn.strong_multiply(first.offset, self.scale), self.scale * first.scale)


class Placed(NamedTuple):
    """What some coordinates z stand for."""

    free: Tensor
    effect: Tensor
    log_jacobian: Tensor
    """An array that sums to the log-determinant of the map from z to `free`."""
    known: dict[Node, Node]
    """Expressions of the model, each with an equal one that was computed on the way."""


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The map between z and the unconstrained value u of one prior. What is learnt are its `parameters`."""

    name: str
    shape: Shape
    prior: Affine
    """Takes about a standard normal to u."""
    outer: Affine
    """The last step from u to the effect."""
    leaders: tuple["Coordinates", ...] = field(default=(), kw_only=True)
    """Crossed effects that this one makes up for: b is linear in them."""
    partners: tuple["Coordinates", ...] = field(default=(), kw_only=True)
    """Other effects of the same groups: each element of b is linear in their same element."""

    @property
    def first_site(self) -> tuple[float, float]:
        """The values of h and b until they are learnt."""
        return 0.0, 0.0

    @property
    def site_shapes(self) -> tuple[Shape, Shape]:
        """Of h and b. The effect has b's. Where h has one more axis, it is a matrix for each vector."""
        return self.shape, self.shape

    @property
    def h(self) -> Tensor:
        return Tensor(placeholder(f"/{self.name}/h", self.site_shapes[0]))

    @functools.cached_property
    def b(self) -> Tensor:
        if not self.leaders:
            return self.intercept
        pull = self.coupling @ concatenate([own.effect for own in self.leaders])
        pulls = (self.slope(own) * own.effect for own in self.partners)
        return self.intercept - functools.reduce(fn.add, pulls, pull.reshape(self.intercept.shape))

    @property
    def intercept(self) -> Tensor:
        return Tensor(placeholder(f"/{self.name}/b", self.site_shapes[1]))

    @property
    def coupling(self) -> Tensor:
        shape = self.effect.size, sum(own.effect.size for own in self.leaders)
        return Tensor(placeholder(f"/{self.name}/coupling", shape))

    def slope(self, partner: "Coordinates") -> Tensor:
        return Tensor(placeholder(f"/{self.name}/slope/{partner.name}", self.shape))

    @property
    def effect(self) -> Tensor:
        """An Input that stands for it."""
        return Tensor(placeholder(f"/{self.name}/effect", self.site_shapes[1]))

    @property
    def is_crossed(self) -> bool:
        return bool(self.leaders)

    def parameters(self) -> dict[Node, Array]:
        """The Inputs that are learnt, each with its value until then. The first two are h and b's intercept."""
        firsts = {
            own.node: np.full(own.shape, x) for own, x in zip((self.h, self.intercept), self.first_site)
        }
        zeros = [self.coupling, *map(self.slope, self.partners)] if self.leaders else []
        return firsts | {own.node: np.zeros(own.shape) for own in zeros}

    def scales(self) -> list[Tensor]:
        """What multiplies u on the way to the effect."""
        return [self.outer.scale]

    def tensors(self) -> list[Tensor]:
        """All the expressions of the model that the map uses."""
        return [*self.prior, *self.outer, *self.scales()]

    def place(self, z: Tensor) -> Placed:
        raise NotImplementedError

    def to_coordinates(self, free: Tensor) -> Tensor:
        raise NotImplementedError

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        """The u and the z that give this effect."""
        raise NotImplementedError

    def start(self, noise: Tensor) -> Tensor:
        """The z of a random start, which does not depend on what the site says."""
        return self.to_coordinates(noise)


@dataclass(frozen=True, eq=False)
class Elementwise(Coordinates):
    """y = outer(u)."""

    @functools.cached_property
    def _conditional(self) -> tuple[Affine, Tensor]:
        """The map from z to u, and the log of its scale."""
        centre, scale = self.outer.after(self.prior)
        precision = 1 + self.h * fn.square(scale)  # Of the standardised u.
        variance = 1 / precision
        standard = Affine(scale * (self.b - self.h * centre) * variance, fn.sqrt(variance))
        return self.prior.after(standard), fn.log(self.prior.scale) - 0.5 * fn.log(precision)

    def place(self, z: Tensor) -> Placed:
        to_free, log_scale = self._conditional
        return Placed(to_free(z), self.outer(to_free(z)), log_scale, {})

    def to_coordinates(self, free: Tensor) -> Tensor:
        return self._conditional[0].inverse(free)

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        free = self.outer.inverse(effect)
        return free, self.to_coordinates(free)


@dataclass(frozen=True, eq=False)
class Bent(Coordinates):
    """For the log of a scale that may be near zero, whose posterior has a long left tail and a steep right side.

    It has no site. u = b + h / y - c y, where y is about z^2 on the left and 1 / z on the right. So u has the
    slope h well above b, and below b its exponential tail becomes a Gaussian one in z.
    """

    log_prior_scale: float

    steepness = 1.25
    """The c above. With it, a half-normal scale has about the same curvature in z on both sides."""

    @property
    def first_site(self) -> tuple[float, float]:
        return 1.0, self.log_prior_scale

    def place(self, z: Tensor) -> Placed:
        root = fn.sqrt(fn.square(z) + 4)
        w = (root - z) / 2  # The positive solution of z = 1 / w - w.
        y = w * (1 + w)
        free = self.b + self.h / y - self.steepness * y
        slope = (self.h / fn.square(y) + self.steepness) * (1 + 2 * w) * w / root
        return Placed(free, free, fn.log(slope), {})

    def to_coordinates(self, free: Tensor) -> Tensor:
        v = free - self.b
        y = (fn.sqrt(fn.square(v) + 4 * self.steepness * self.h) - v) / (2 * self.steepness)
        w = 2 * y / (1 + fn.sqrt(1 + 4 * y))
        return 1 / w - w

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        return effect, self.to_coordinates(effect)

    def start(self, noise: Tensor) -> Tensor:
        return self.to_coordinates(self.prior(noise))


@dataclass(frozen=True, eq=False)
class Spectral(Coordinates):
    """For u whose prior has independent components along some fixed orthonormal `axes`, which are columns.

    `prior` and `outer` apply to those components, and so does the site.
    """

    axes: Array

    @functools.cached_property
    def _components(self) -> Elementwise:
        return Elementwise(self.name, self.shape, self.prior, self.outer, leaders=self.leaders)

    def place(self, z: Tensor) -> Placed:
        placed = self._components.place(z)
        return placed._replace(free=placed.free @ self.axes.T)

    def to_coordinates(self, free: Tensor) -> Tensor:
        return self._components.to_coordinates(free @ self.axes)

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        components, z = self._components.from_effect(effect)
        return components @ self.axes.T, z


@dataclass(frozen=True, eq=False)
class Correlated(Coordinates):
    """y = outer(matrix @ inner(u)), for vectors along the first or last `axis`. The site has them along the last."""

    inner: Affine
    matrix: Tensor
    axis: int

    @property
    def site_shapes(self) -> tuple[Shape, Shape]:
        vectors = self.shape[::-1] if self.axis == 0 else self.shape
        return vectors + vectors[-1:] * (vectors[-1] <= linalg.TINY), vectors

    def scales(self) -> list[Tensor]:
        return [self.inner.scale, self.matrix, self.outer.scale]

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), self.inner.offset]

    def _turned(self, x: Tensor) -> Tensor:
        """With the vectors along the last axis."""
        return broadcast_to(x, self.shape).T if self.axis == 0 and x.ndim else x

    def _turned_back(self, x: Tensor) -> Tensor:
        return x.T if self.axis == 0 else x

    @functools.cached_property
    def _conditional(self) -> tuple[Tensor, Tensor]:
        """R and m, where the standardised u has the precision R R' and the mean that solves R' u = m."""
        (centre, rows), (shift, columns) = (
            map(self._turned, a) for a in (self.outer, self.inner.after(self.prior))
        )
        matrix, vectors = self.matrix * (rows[..., None] if rows.ndim else rows), self.b.shape
        if not is_number(shift.node, 0):
            centre = centre + linalg.times(matrix, broadcast_to(shift, vectors))
        matrix = matrix * (columns[..., None, :] if columns.ndim else columns)
        if self.h.shape == vectors:
            weighted, pull = self.h[..., None] * matrix, self.h * centre
        else:
            weighted, pull = self.h @ matrix, linalg.times(self.h, broadcast_to(centre, vectors))
        factor = linalg.factor_of(transposed(matrix) @ weighted + np.eye(vectors[-1]))
        return factor, linalg.solve_lower(factor, linalg.times(transposed(matrix), self.b - pull))

    def place(self, z: Tensor) -> Placed:
        factor, middle = self._conditional
        free = self.prior(
            self._turned_back(linalg.solve_lower(factor, middle + self._turned(z), transpose=True))
        )
        log_determinant = sum(fn.log(entries).sum() for entries in _diagonal_parts(factor))
        log_scales = broadcast_to(fn.log(self.prior.scale), self.shape).sum()
        mixed = linalg.times(self.matrix, self._turned(self.inner(free)))
        return Placed(
            free, self._turned(self.outer(self._turned_back(mixed))), log_scales - log_determinant, {}
        )

    def to_coordinates(self, free: Tensor) -> Tensor:
        factor, middle = self._conditional
        return self._turned_back(
            linalg.times(transposed(factor), self._turned(self.prior.inverse(free))) - middle
        )

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self._turned(self.outer.inverse(self._turned_back(effect)))
        free = self.inner.inverse(self._turned_back(linalg.times(linalg.inv(self.matrix), mixed)))
        return free, self.to_coordinates(free)


def _diagonal_parts(factor: Tensor) -> list[Tensor]:
    """Arrays that hold the diagonal. A tiny factor is written out, and taking its entries keeps it so."""
    if factor.shape[-1] > linalg.TINY:
        return [linalg.diagonal(factor)]
    return [reductions.unstack(row)[k] for k, row in enumerate(reductions.unstack(factor, -2))]
