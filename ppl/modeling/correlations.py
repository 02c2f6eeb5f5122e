"""Two-point functions of one configuration of a field, by the fast Fourier transform."""

import math
from typing import Any

import numpy as np

from ppl.expressions.external import External
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.copies import EachCopy
from ppl.modeling.draft import current_draft
from ppl.modeling.fields import Field
from ppl.modeling.graphs import Lattice
from ppl.native.memory import Array


def correlation(x: Any, lattice: Lattice | None = None, *, copy_axes: int | None = None) -> Any:
    """C[r]: the mean of x[i] * x[i + r] over the sites i, for each translation r of the lattice. For `derived`.

    For angles the product is cos(x[i] - x[i + r]), and for vectors the dot product. No mean is subtracted. Along
    an open axis, only the pairs that exist are averaged. The result has an element for each unit cell.

    `x` is a field, or an expression or array such as `x == 0`. For those, the leading axes are the `lattice`'s, and
    the rest are components; with no `lattice`, all axes are periodic axes of a grid.

    Axes that run over copies come before all those, and each copy has its own result. In a model they are
    recognised. For a plain array, `copy_axes` says how many there are.
    """
    return _applied(_correlation, x, lattice, copy_axes)


def structure_factor(x: Any, lattice: Lattice | None = None, *, copy_axes: int | None = None) -> Any:
    """`S[k] = |sum of x[r] exp(-i k.r)|^2 / sites`, at k = 2 pi * index / side, in the order of `np.fft.fftn`.

    It is summed over the components of a spin and over the sublattices of a unit cell, so that on a periodic
    lattice it is the Fourier transform of `correlation`. `x`, `lattice` and `copy_axes` are as there.
    """
    return _applied(_structure_factor, x, lattice, copy_axes)


def _applied(function: Any, x: Any, lattice: Lattice | None, copy_axes: int | None) -> Any:
    graph = lattice
    if isinstance(x, Field):
        copy_axes = len(x.copies)
        graph, x = x.graph, x.components()  # type: ignore[assignment]
    x = x if isinstance(x, Tensor) else np.asarray(x, float)
    if copy_axes is None:
        draft = current_draft()
        copy_axes = len(draft.copy_dims(x.node)) if draft and isinstance(x, Tensor) else 0
    if not isinstance(copy_axes, int) or not 0 <= copy_axes < max(x.ndim, 1):
        raise ValueError(f"copy_axes must leave the sites some of the axes of {x.shape}: got {copy_axes!r}.")
    copies, shape = x.shape[:copy_axes], x.shape[copy_axes:]
    graph = Lattice(shape, periodic=True) if graph is None else graph
    if not isinstance(graph, Lattice):
        raise TypeError(f"Correlations by translation need a ppl.Lattice, not {graph!r}. Use x.pairs().")
    if shape[: len(graph.shape)] != graph.shape:
        raise ValueError(
            f"The values have shape {shape}{' in each copy' * bool(copies)}, but the lattice's sites have "
            f"{graph.shape}."
        )
    return External(EachCopy(function, copies) if copies else function, False, copies + graph.cells)(x, graph)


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
