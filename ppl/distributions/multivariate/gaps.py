"""The two terms of a Gaussian density, for vectors that share a covariance but lack different elements."""

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import InverseFromFactor
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.selection import selected
from ppl.native.memory import Array


def terms_with_gaps(covariance: Tensor, residuals: Tensor, absent: Array) -> tuple[Tensor, Tensor]:
    """As `covariance_terms` for the present elements of each row. The residuals are zero where they are absent.

    The quadratic form of the present elements is that of the whole row, with its gaps M at their conditional means.
    With the precision P those are -inverse(P[M, M]) (P r)[M], and the log-determinant gains that of P[M, M]. So a
    row costs what a complete one does, and a solve of the size of its gaps.
    """
    if (absent == absent[0]).all():
        kept = np.flatnonzero(~absent[0])
        return linalg.covariance_terms(covariance[np.ix_(kept, kept)], residuals[:, kept])
    precision, counts, width = (
        InverseFromFactor()(linalg.factor_of(covariance)),
        absent.sum(1),
        absent.shape[1],
    )
    # Rows with about as many gaps go together, and their blocks are padded with an identity.
    sizes = np.minimum(2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(int), width) * (counts > 0)
    filled, gained = residuals, as_tensor(0.0)
    for size in np.unique(sizes[sizes > 0]):
        rows = np.flatnonzero(sizes == size)
        gaps = np.argsort(~absent[rows], axis=1, kind="stable")[:, :size]
        real = np.arange(size) < counts[rows, None]
        pulls = Tensor(selected(residuals.node, rows[:, None] * width + np.arange(width))) @ precision
        blocks = precision[gaps[:, :, None], gaps[:, None]]
        factors = linalg.factor_of(fn.where(real[:, :, None] & real[:, None], blocks, np.eye(size)))
        half = linalg.solve_lower(factors, fn.where(real, pulls[np.arange(len(rows))[:, None], gaps], 0.0))
        means = -linalg.solve_lower(factors, half, transpose=True)
        filled = filled + Tensor(movement.scatter(means.node, rows[:, None] * width + gaps, absent.shape))
        gained = gained + Tensor(
            movement.scatter(fn.log(linalg.diagonal(factors)).sum(-1).node, rows, counts.shape)
        )
    form, log_determinant = linalg.covariance_terms(covariance, filled)
    return form, log_determinant + 2 * gained
