"""Gaussian effects that sum to zero: exchangeable ones, and ones that are smooth over a graph.

Their densities are with respect to length, area or volume within the space of zero sums.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl.distributions.multivariate.supports import ZeroSum, ZeroSumByGroup, added_at
from ppl.distributions.supports import positive
from ppl.distributions.whitening import Mapped
from ppl.expressions.external import external
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes, axes_of
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import LOG_SQRT_2PI
from ppl.native.memory import Array


class Scaled(Mapped):
    """`sigma * z`, with one sigma for each event."""

    sigma: Tensor

    def _scale(self) -> Tensor:
        return self.sigma[(..., *[None] * self.event_ndim)] if self.sigma.ndim else self.sigma

    def degrees_of_freedom(self, x: Tensor) -> int:
        return math.prod(self.support.free_shape(x.shape[x.ndim - self.event_ndim :]))

    def to_value(self, z: Tensor) -> Tensor:
        return z * self._scale()

    def to_standard(self, x: Tensor) -> Tensor:
        return x / self._scale()

    def log_density(self, x: Tensor) -> Tensor:
        return self.standard_log_density(self.to_standard(x)) - self.degrees_of_freedom(x) * fn.log(
            self.sigma
        )


class ZeroSumNormal(Scaled):
    """Independent Normal(0, `sigma`) values, given that they sum to zero along each of the last `n_zerosum_axes`."""

    def __init__(self, sigma: Operand = 1.0, n_zerosum_axes: int = 1) -> None:
        if not isinstance(n_zerosum_axes, int | np.integer) or n_zerosum_axes < 1:
            raise ValueError(f"n_zerosum_axes must be a whole number of at least 1, not {n_zerosum_axes!r}.")
        scale = as_tensor(sigma, "sigma of ZeroSumNormal")
        if any(n != 1 for n in scale.shape[-n_zerosum_axes:]):
            raise ValueError(
                f"ZeroSumNormal's sigma must have length 1 along the axes that sum to zero, not shape {scale.shape}."
            )
        self.sigma = self.parameter("sigma", scale.reshape(scale.shape[:-n_zerosum_axes]), positive)
        self.support = ZeroSum(int(n_zerosum_axes))

    @property
    def shape(self) -> Shape:
        return self.batch_shape + (1,) * self.event_ndim if self.batch_shape else ()

    def _require_axes(self, shape: Shape) -> None:
        if len(shape) < self.event_ndim or min(shape[-self.event_ndim :]) < 2:
            raise ValueError(
                f"ZeroSumNormal needs 2 or more elements along each axis that sums to zero, but the shape is {shape}."
            )

    def term(self, x: Tensor) -> Tensor:
        self._require_axes(x.shape)
        return super().term(x)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return (
            -0.5 * fn.square(z).sum(tuple(range(-self.event_ndim, 0)))
            - self.degrees_of_freedom(z) * LOG_SQRT_2PI
        )

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        self._require_axes(shape)
        return self.support.constrain(rng.normal(self.support.free_shape(shape)))[0]


class ICAR(Scaled):
    """The intrinsic conditional autoregression on `graph`, which is a `Graph` or a `Lattice`.

    The density falls as exp(-w (x_i - x_j)^2 / (2 sigma^2)) for each edge, of weight w. Each connected part
    sums to zero exactly, and a site with no neighbours is Normal(0, sigma): Freni-Sterrantino et al. (2018).
    """

    support: ZeroSumByGroup

    def __init__(self, graph: Any, sigma: Operand = 1.0) -> None:
        from scipy.sparse import coo_array, csgraph

        if not all(hasattr(graph, name) for name in ("n", "edges", "weights", "shape")):
            raise TypeError(
                f"ICAR takes a ppl.Graph or a ppl.Lattice, not {type(graph).__name__}. "
                "For an adjacency matrix W, write ppl.Graph.from_sparse(W)."
            )
        self.sigma = self.parameter("sigma", sigma, positive)
        self.event_shape, self.sites = tuple(graph.shape), axes_of(graph)
        self.ends, self.weights = np.asarray(graph.edges, np.intp).T, np.asarray(graph.weights)
        for edge in np.flatnonzero(self.weights <= 0)[:1]:
            raise ValueError(f"ICAR needs positive weights, but edge {edge} has {self.weights[edge]:g}.")
        adjacency = coo_array((self.weights, tuple(self.ends)), shape=(graph.n, graph.n)).tocsr()
        groups = csgraph.connected_components(adjacency, directed=False)[1]
        self.support = ZeroSumByGroup(groups.reshape(self.event_shape))
        self.precision = _Pinned(csgraph.laplacian(adjacency + adjacency.T), self.support.lasts)
        # Kirchhoff: a part's nonzero eigenvalues multiply to its size times the determinant with one site pinned.
        self.log_determinant = self.precision.log_determinant() + np.log(self.support.sizes).sum()

    def free_precisions(self) -> Array:
        """About the precision of each unconstrained element of z, given the others."""
        return np.asarray(self.precision.matrix.diagonal()[self.support.free])

    def free_precision_matrix(self) -> Array:
        """The precision of the unconstrained elements of z, as a dense matrix."""
        basis = self.support.flat(self.support.constrain(as_tensor(np.eye(len(self.support.free))))[0])
        sites, alone = value_of(basis.node), self.support.lasts[~self.support.tied]
        steps = np.hstack(
            [(sites[:, self.ends[0]] - sites[:, self.ends[1]]) * self.weights**0.5, sites[:, alone]]
        )
        return np.asarray(steps @ steps.T)

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        yield from super().parameter_axes()
        yield "graph", self.sites

    def scaling_factor(self) -> Array:
        """For each site, the geometric mean of the variances in its connected part, where sigma is 1.

        BYM2 divides the effect by its square root: Riebler, Sørbye, Simpson and Rue (2016).
        """
        groups, sizes = self.support.groups.ravel(), self.support.sizes
        means = self.precision.solve(1 / sizes[groups])  # Each site's mean covariance with its part.
        centred = self.precision.variances() - 2 * means + (np.bincount(groups, means) / sizes)[groups]
        logs = np.log(np.where(sizes[groups] > 1, centred, 1.0))
        return np.asarray(np.exp(np.bincount(groups, logs) / sizes)[groups].reshape(self.event_shape))

    def standard_log_density(self, z: Tensor) -> Tensor:
        sites, alone = self.support.flat(z), self.support.lasts[~self.support.tied]
        roughness = (self.weights * fn.square(sites[..., self.ends[0]] - sites[..., self.ends[1]])).sum(-1)
        constant = 0.5 * self.log_determinant - self.degrees_of_freedom(z) * LOG_SQRT_2PI
        return as_tensor(constant - 0.5 * (roughness + fn.square(sites[..., alone]).sum(-1)))

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        # Noise on each edge and each pin has the precision as its covariance. A solve turns that into its inverse.
        stack, support = shape[: -self.event_ndim], self.support
        pulls = rng.normal((*stack, len(self.weights))) * np.sqrt(self.weights)
        pins = rng.normal((*stack, len(support.lasts)))
        parts = (pulls, self.ends[0]), (-pulls, self.ends[1]), (pins, support.lasts)
        forces = sum(added_at(values, places, support.groups.size) for values, places in parts)
        sites = external(self.precision.solve, shape=(*stack, support.groups.size))(forces)
        means = support.totals(sites, support.groups) * (support.tied / support.sizes)
        return as_tensor(sites - means[..., support.groups]).reshape(shape)


class _Pinned:
    """A graph's Laplacian, made invertible by a spring on one site of each connected part."""

    def __init__(self, laplacian: Any, pins: Array) -> None:
        from scipy.sparse import diags_array

        self.matrix = (laplacian + diags_array(np.bincount(pins, minlength=laplacian.shape[0]) * 1.0)).tocsc()

    @functools.cached_property
    def _factors(self) -> Any:
        from scipy.sparse.linalg import splu

        return splu(self.matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    def log_determinant(self) -> float:
        return float(np.log(self._factors.U.diagonal()).sum())

    def solve(self, forces: Array) -> Array:
        return np.asarray(self._factors.solve(forces.reshape(-1, forces.shape[-1]).T).T.reshape(forces.shape))

    def variances(self) -> Array:
        """The diagonal of its inverse, a block of columns at a time."""
        n = self.matrix.shape[0]
        blocks = (self.solve(np.eye(min(64, n - k), n, k)).diagonal(k).copy() for k in range(0, n, 64))
        return np.concatenate(list(blocks))

    def __getstate__(self) -> dict[str, Any]:
        return {"matrix": self.matrix}
