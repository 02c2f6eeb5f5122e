"""Two-point functions of one configuration of a field, by the fast Fourier transform."""

import math
from typing import Any

import numpy as np

from ppl.expressions.external import External
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.fields import Field
from ppl.modeling.graphs import Lattice
from ppl.native.memory import Array


def correlation(x: Any, lattice: Lattice | None = None) -> Any:
    """C[r]: the mean of x[i] * x[i + r] over the sites i, for each translation r of the lattice. For `derived`.

    For angles the product is cos(x[i] - x[i + r]), and for vectors the dot product. No mean is subtracted. Along
    an open axis, only the pairs that exist are averaged. The result has an element for each unit cell.

    `x` is a field, or an expression or array such as `x == 0`. For those, the leading axes are the `lattice`'s, and
    the rest are components; with no `lattice`, all axes are periodic axes of a grid.
    """
    return _applied(_correlation, x, lattice)


def structure_factor(x: Any, lattice: Lattice | None = None) -> Any:
    """`S[k] = |sum of x[r] exp(-i k.r)|^2 / sites`, at k = 2 pi * index / side, in the order of `np.fft.fftn`.

    It is summed over the components of a spin and over the sublattices of a unit cell, so that on a periodic
    lattice it is the Fourier transform of `correlation`. The arguments are the same.
    """
    return _applied(_structure_factor, x, lattice)


def _applied(function: Any, x: Any, lattice: Lattice | None) -> Any:
    graph = lattice
    if isinstance(x, Field):
        graph, x = x.graph, x.components()  # type: ignore[assignment]
    x = x if isinstance(x, Tensor) else np.asarray(x, float)
    graph = Lattice(x.shape, periodic=True) if graph is None else graph
    if not isinstance(graph, Lattice):
        raise TypeError(f"Correlations by translation need a ppl.Lattice, not {graph!r}. Use x.pairs().")
    if x.shape[: len(graph.shape)] != graph.shape:
        raise ValueError(f"The values have shape {x.shape}, but the lattice's sites have {graph.shape}.")
    return External(function, False, graph.cells)(x, graph)


def _power(x: Array, lattice: Lattice, sides: tuple[int, ...]) -> Array:
    """The squared transform of the values, padded with zeros to these sides, summed over each cell's numbers."""
    axes = tuple(range(len(sides)))
    transform = np.fft.fftn(x.reshape(*lattice.cells, -1), sides, axes)
    return np.asarray((transform.real**2 + transform.imag**2).sum(-1))


def _structure_factor(x: Array, lattice: Lattice) -> Array:
    return _power(x, lattice, lattice.cells) / lattice.n


def _correlation(x: Array, lattice: Lattice) -> Array:
    axes = list(zip(lattice.cells, lattice.periodic))
    padded = tuple(side if wraps else 2 * side for side, wraps in axes)
    sums = np.fft.ifftn(_power(x, lattice, padded)).real[tuple(map(slice, lattice.cells))]
    shares = np.ix_(*(np.ones(side) if wraps else 1 - np.arange(side) / side for side, wraps in axes))
    return np.asarray(sums / (lattice.n * math.prod(shares)))
