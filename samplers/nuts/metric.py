"""Fitting the metric to warm-up draws and their gradients, and choosing its form.

The fit minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter,
arXiv:2603.18845). Directions are found on some of the draws and judged on the others, and as many are
corrected as make a trajectory cheapest: none is the diagonal metric, and all is the dense one.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.plugin import Array

STEP_COST, ELEMENT_COST, PRODUCT_COST = 400.0, 20.0, 1.5
"""In a gradient's operations: a step's fixed work, its work an element, and one multiply-add of the metric."""
FIT_COST = 20.0
"""The same for a fit in m dimensions, over m cubed."""
MOST_NUMBERS, FEWEST_DIRECTIONS = 2**20, 8
"""The basis has at most this many numbers or, if that is more, this many directions."""


class Metric(NamedTuple):
    """After `scale`, each of the orthonormal `directions` (rows) is stretched by its factor."""

    scale: Array
    directions: Array
    stretches: Array
    frequency: float  # The root mean square of the whitened gradient's elements.
    stiffness: float  # The 4-norm of the frequencies, which the step size is about the inverse of.

    @property
    def form(self) -> str:
        rank, dim = self.directions.shape
        return "diagonal" if rank == 0 else "dense" if 2 * rank > dim else "low-rank"


def fit_metric(draws: Array, old_scale: Array, form: str, gradient_cost: float, steps: float) -> Metric:
    """`draws` has the axes (position or gradient, chain, draw, element), and is overwritten.

    `steps` is how many leapfrog steps the metric is expected to serve, which limits the work spent here.
    """
    _, chains, count, dim = draws.shape
    draws -= draws.sum(axis=2, keepdims=True) / count
    squares = np.einsum("kcni,kcni->ki", draws, draws)
    scale = (squares[0] / squares[1]) ** 0.25
    if not math.isfinite(np.log(scale).sum()):
        # Where the gradient is constant the draws' own spread serves, and where they never moved, the old scale.
        for fallback in (np.sqrt(squares[0] / (chains * count)), old_scale):
            scale = np.where((scale > 0) & (scale < math.inf), scale, fallback)
    # At equilibrium -Cov(x, g) is the identity. Dividing by what it is makes variances of the gradient
    # into curvatures even while the chains travel, or barely move.
    virial = -float(np.vdot(draws[0], draws[1])) / dim
    curvatures = squares[1] * scale**2
    virial = virial if virial > 0 else curvatures.sum() / dim
    curvatures /= virial
    unit = math.sqrt(chains * count / virial) if virial > 0 else 1.0
    diagonal = _metric(scale, np.empty((0, dim)), np.empty(0), curvatures)
    if form == "diagonal" or dim == 1:
        return diagonal
    draws[0] *= unit / scale
    draws[1] *= unit * scale
    step_cost = gradient_cost + STEP_COST + ELEMENT_COST * dim
    try:
        # Where a dense metric is all but free and the draws are plenty, there is nothing to choose.
        evident = 2 * PRODUCT_COST * dim * dim < step_cost / 2 and chains * count >= 8 * dim
        if not (form == "dense" or (form == "auto" and evident)):
            affordable = max(32, int((steps * step_cost / (10 * FIT_COST)) ** (1 / 3)))
            size = min(affordable, max(FEWEST_DIRECTIONS, MOST_NUMBERS // dim))
            chosen = _cross_validate(draws, scale, size, step_cost, form == "low-rank")
            if chosen.form != "dense" or size < dim:
                return chosen if len(chosen.stretches) else diagonal
        rows = draws.reshape(2, -1, dim)
        variances, directions = fisher_axes(rows, _ridge(chains * (count - 1), dim))
        curvatures = _mean_squares(rows[1] @ directions.T) * variances
        return _metric(scale, directions, np.sqrt(variances), curvatures) if variances[-1] > 0 else diagonal
    except np.linalg.LinAlgError:  # The draws overflowed, or none moved.
        return diagonal


def fisher_axes(rows: Array, ridge: float) -> tuple[Array, Array]:
    """The eigenvalues, falling, and eigenvectors (rows) of the W that solves W Cov(g) W = Cov(x).

    `rows` holds centred positions, then gradients. Working on Cholesky factors keeps the digits that
    the matrix square roots of the textbook formula lose.
    """
    covariances = rows.transpose(0, 2, 1) @ rows
    diagonals = covariances.reshape(2, -1)[:, :: rows.shape[2] + 1]
    diagonals += ridge * diagonals.max()
    of_positions, of_gradients = np.linalg.cholesky(covariances)
    _, singular, right = np.linalg.svd(of_gradients.T @ of_positions)
    root = (right @ of_positions.T) / np.sqrt(singular)[:, None]
    variances, axes = np.linalg.eigh(root.T @ root)
    return np.maximum(variances[::-1], 1e-15 * variances[-1]), axes.T[::-1]


def _ridge(count: int, dim: int) -> float:
    """Enough to leave alone the directions that the draws do not span."""
    return 1e-13 if count > dim + 2 else 1e-6


def _mean_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("...ni,...ni->...i", rows, rows) / rows.shape[-2])


def _metric(scale: Array, directions: Array, stretches: Array, curvatures: Array) -> Metric:
    frequency, stiffness = math.sqrt(curvatures.sum() / len(scale)), float(curvatures @ curvatures) ** 0.25
    if not 0 < frequency + stiffness < math.inf:
        frequency = stiffness = 1.0
    return Metric(scale, directions, stretches, frequency, stiffness)


def _subspace(rows: Array, size: int) -> Array:
    """Orthonormal rows that span the widest directions of the positions and those of the gradients."""
    spans = []
    for block in rows:
        gram = block @ block.T
        leading = gram[:, :: max(1, len(gram) // (size // 2))][:, : size // 2]
        for _ in range(2):  # Subspace iteration, from a start that needs no random numbers.
            leading = gram @ np.linalg.qr(leading)[0]
        spans.append(block.T @ np.linalg.qr(leading)[0])
    return np.linalg.qr(np.hstack(spans))[0].T


def _cross_validate(draws: Array, scale: Array, size: int, step_cost: float, low_rank: bool) -> Metric:
    _, chains, count, dim = draws.shape
    split = count * 2 // 3
    fitted, held = (part.reshape(2, -1, dim) for part in (draws[:, :, :split], draws[:, :, split:]))
    if size >= dim:
        directions = fisher_axes(fitted, _ridge(chains * split, dim))[1]
    else:
        basis = _subspace(fitted, size)
        directions = fisher_axes(fitted @ basis.T, _ridge(chains * split, len(basis)))[1] @ basis
    widths, curvatures = _mean_squares(held @ directions.T)
    others = dim - len(directions)
    rest = np.maximum(_mean_squares(held).sum(axis=1) - (widths.sum(), curvatures.sum()), 0) / max(others, 1)
    variances = np.sqrt(widths / curvatures)
    order = np.argsort(-np.abs(np.log(variances)), kind="stable")
    widths, curvatures, variances = widths[order], curvatures[order], variances[order]

    # A trajectory must cross the widest direction, in steps that the stiffest ones limit.
    corrected = widths / variances
    widest = _norms(corrected, widths, 4) + others * rest[0] ** 4
    stiffest = _norms(corrected, curvatures, 4) + others * rest[1] ** 4
    ranks = np.arange(len(order) + 1)
    products = 2 * dim * np.minimum(2 * 4 * np.ceil(ranks / 4), dim)
    costs = (widest * stiffest) ** (1 / 8) * (step_cost + PRODUCT_COST * products)
    if low_rank:
        costs[0] = costs[dim // 2 + 1 :] = math.inf
    rank = int(np.argmin(np.nan_to_num(costs, nan=math.inf)))
    after = np.concatenate([corrected[:rank], curvatures[rank:], np.full(others, rest[1])])
    return _metric(scale, directions[order[:rank]], np.sqrt(variances[:rank]), after)


def _norms(corrected: Array, plain: Array, power: int) -> Array:
    """For each k from 0, the sum of powers when the first k directions are corrected."""
    sums = np.zeros(len(plain) + 1)
    sums[1:] += np.cumsum(corrected**power)
    sums[:-1] += np.cumsum(plain[::-1] ** power)[::-1]
    return sums
