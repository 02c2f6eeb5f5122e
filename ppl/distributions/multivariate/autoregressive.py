"""The proper conditional autoregression on a graph (Besag, 1974)."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl.distributions.supports import Interval, positive
from ppl.distributions.whitening import Mapped
from ppl.expressions.graph.data import as_array
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes, axes_of
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.special.functions import LOG_SQRT_2PI
from ppl.native.memory import Array

MOST_SITES = 10_000
"""The normalising constant needs the eigenvalues of a dense matrix, which takes a minute at this size."""


class CAR(Mapped):
    """Normal vectors with mean `mu` and precision `tau` (D - `alpha` W), where D holds the row sums of W.

    `W` is a symmetric adjacency matrix, dense or sparse, or a `Graph`. `alpha` lies between -1 and 1.
    """

    def __init__(self, mu: Operand, W: Any, alpha: Operand, tau: Operand) -> None:
        self.adjacency = _adjacency(W)
        self.degrees, self.sites = self.adjacency.sum(1), axes_of(W)[-1:]
        self.event_shape = self.degrees.shape
        for site in np.flatnonzero(self.degrees == 0)[:1]:
            raise ValueError(
                f"CAR needs a neighbour for every site, but site {site} has none. ICAR allows that."
            )
        centre = as_tensor(mu, "mu of CAR")
        if centre.shape[-1:] not in ((), (1,), self.event_shape):
            raise ValueError(f"CAR's mu has shape {centre.shape}, but W has {len(self.degrees)} sites.")
        self.mu = self.parameter("mu", centre if centre.ndim else centre[None], event_ndim=1)
        self.alpha = self.parameter("alpha", alpha, Interval(-1, 1, closed=False))
        self.tau = self.parameter("tau", tau, positive)

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        yield from super().parameter_axes()
        yield "W", self.sites

    def _spectrum(self, vectors: bool) -> Tensor:
        row, col, weights = self.adjacency.row, self.adjacency.col, self.adjacency.data
        scaled = weights / np.sqrt(self.degrees[row] * self.degrees[col])
        return as_tensor(_eigensystem(len(self.degrees), np.stack([row, col, scaled]).tobytes(), vectors))

    def _precisions(self) -> Tensor:
        """Those of the independent components along the eigenvectors of the normalised adjacency matrix."""
        return self.tau[..., None] * (1 - self.alpha[..., None] * self._spectrum(vectors=False).clip(-1, 1))

    def log_density(self, x: Tensor) -> Tensor:
        # As squares that are each positive, so that nothing cancels when alpha is near 1.
        once, centred, alpha = self.adjacency.row < self.adjacency.col, x - self.mu, self.alpha
        steps = centred[..., self.adjacency.row[once]] - centred[..., self.adjacency.col[once]]
        roughness = (self.adjacency.data[once] * fn.square(steps)).sum(-1)
        form = self.tau * (alpha * roughness + (1 - alpha) * (self.degrees * fn.square(centred)).sum(-1))
        log_determinant = fn.log(self._precisions()).sum(-1) + np.log(self.degrees).sum()
        return as_tensor(0.5 * (log_determinant - form) - len(self.degrees) * LOG_SQRT_2PI)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return (-0.5 * fn.square(z) - LOG_SQRT_2PI).sum(-1)

    def to_value(self, z: Tensor) -> Tensor:
        return as_tensor(
            self.mu + z / fn.sqrt(self._precisions()) @ self._spectrum(True).T / np.sqrt(self.degrees)
        )

    def to_standard(self, x: Tensor) -> Tensor:
        components = ((x - self.mu) * np.sqrt(self.degrees)) @ self._spectrum(True)
        return as_tensor(components * fn.sqrt(self._precisions()))


def _adjacency(W: Any) -> Any:
    from scipy.sparse import coo_array

    if hasattr(W, "edges") and hasattr(W, "weights"):
        half = coo_array((W.weights, tuple(np.asarray(W.edges).T)), shape=(W.n, W.n))
        W = half + half.T
    matrix = W if hasattr(W, "tocsr") else as_array(W, "W of CAR")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"CAR's W must be a square matrix or a ppl.Graph, but has shape {matrix.shape}.")
    if matrix.shape[0] > MOST_SITES:
        raise ValueError(
            f"CAR takes up to {MOST_SITES:,} sites, not {matrix.shape[0]:,}. ICAR has no such limit."
        )
    rows = coo_array(matrix, dtype=float).tocsr()
    rows.eliminate_zeros()
    if not (np.isfinite(rows.data) & (rows.data > 0)).all() or rows.diagonal().any() or (rows != rows.T).nnz:
        raise ValueError(
            "CAR's W must be symmetric, with no negative or missing entry, and zeros on its diagonal."
        )
    return rows.tocoo()


@functools.lru_cache(maxsize=2)
def _eigensystem(size: int, entries: bytes, vectors: bool) -> Array:
    """The eigenvalues or the eigenvectors. They are kept, since `predict` and refits build the model again."""
    row, col, values = np.frombuffer(entries).reshape(3, -1)
    matrix = np.zeros((size, size))
    matrix[row.astype(int), col.astype(int)] = values
    return np.linalg.eigh(matrix).eigenvectors if vectors else np.linalg.eigvalsh(matrix)
