"""Fitting the metric (the inverse mass matrix) to warm-up draws and their gradients, and choosing its form.

The fit minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter,
arXiv:2603.18845). Directions are found on some of the draws and judged on the others, and as many are
corrected as make a trajectory cheapest: none is the diagonal metric, and all is the dense one.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.plugin import Array

GROUP = 4
"""The integrator takes a metric's directions this many at a time."""
REACH = 2.0
"""A scale grows to at most this times the distance covered. A constant gradient would make it infinite."""
STEP_COST, ELEMENT_COST, PRODUCT_COST = 3000.0, 40.0, 2.5
"""In a gradient's operations: a step's fixed work, its work an element, and one multiply-add of the metric."""
FIT_COST, FIT_SHARE = 100.0, 0.15
"""A fit in m dimensions costs this times m cubed, and may take this share of the work that it serves."""
MOST_NUMBERS, FEWEST_DIRECTIONS = 2**20, 16
"""The basis has at most this many numbers or, if that is more, this many directions."""


class Metric(NamedTuple):
    """After `scale`, each of the orthonormal `directions` (rows) is stretched by its factor."""

    scale: Array
    directions: Array
    stretches: Array
    curvatures: Array  # Of the whitened density, along each of some orthogonal axes.

    @property
    def dense(self) -> bool:
        return 2 * len(self.directions) > len(self.scale)


class Budget(NamedTuple):
    gradient_cost: float
    steps: float  # How many leapfrog steps the metric is expected to serve.
    rank: int  # That of the metric in use.


def leapfrog_cost(gradient_cost: float, dim: int) -> float:
    """The operations of one step, with a diagonal metric."""
    return gradient_cost + STEP_COST + ELEMENT_COST * dim


def fit_metric(draws: Array, old_scale: Array, form: str, budget: Budget) -> Metric:
    """`draws` has the axes (position or gradient, draw, chain, element), and is overwritten."""
    _, count, chains, dim = draws.shape
    draws -= draws.sum(axis=1, keepdims=True) / count
    rows, freedom = draws.reshape(2, -1, dim), chains * (count - 1)
    diagonal = _rescale(rows, old_scale)
    if form == "diagonal" or dim == 1:
        return diagonal
    step_cost = leapfrog_cost(budget.gradient_cost, dim)
    # Where a dense metric is all but free and the draws are plenty, there is nothing to choose.
    evident = 4 * PRODUCT_COST * dim * dim < step_cost and freedom >= 5 * dim
    try:
        if not (form == "dense" or (form == "auto" and evident)):
            size = _search_size(dim, freedom, step_cost, budget)
            chosen = _cross_validate(rows, chains * (count * 2 // 3), diagonal, size, step_cost, form)
            if not chosen.dense or size < dim:
                return chosen
        variances, directions = fisher_axes(rows, _ridge(freedom, dim))
    except np.linalg.LinAlgError:  # The draws overflowed, or none moved.
        return diagonal
    curvatures = _mean_squares(rows[1] @ directions.T) * variances
    return (
        Metric(diagonal.scale, directions, np.sqrt(variances), curvatures) if variances[-1] > 0 else diagonal
    )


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


def whitened_widths(rows: Array, metric: Metric) -> tuple[float, float]:
    """The typical width of a whitened element, and the largest factor by which a variance or curvature exceeds that.

    `rows` is as `fit_metric` leaves it. For a Gaussian that the metric fits, the factor is exactly 1, however few
    the draws. Heavy tails, skew and correlations that are left all raise it.
    """
    powers = np.stack([1 / metric.stretches, metric.stretches])[:, None]
    white = rows + (rows @ metric.directions.T * (powers - 1)) @ metric.directions
    # Dividing by -Cov(x, g), which is 1 at equilibrium, removes the noise that the two have in common.
    variances, curvatures = _mean_squares(white) * rows.shape[1] / np.abs(np.einsum("ni,ni->i", *white))
    typical = np.exp(np.log(variances / curvatures).mean() / 2)
    return float(typical**0.5), float(np.maximum(variances.max() / typical, curvatures.max() * typical))


def _rescale(rows: Array, old_scale: Array) -> Metric:
    """The diagonal metric. The rows are put in its coordinates."""
    positions, gradients = _mean_squares(rows)
    scale = np.minimum((positions / gradients) ** 0.25, np.maximum(old_scale, REACH * np.sqrt(positions)))
    scale = np.where((scale > 0) & (scale < math.inf), scale, old_scale)
    # At equilibrium -Cov(x, g) is the identity. Dividing by what it is turns the variances of gradients
    # into curvatures even in the initial transient, or if the chains barely move.
    variances = gradients * scale**2
    virial = -np.einsum("ni,ni->", *rows) / rows[0].size
    virial = virial if virial > 0 else variances.mean()
    rows[0] *= virial**-0.5 / scale
    rows[1] *= virial**-0.5 * scale
    return Metric(scale, np.empty((0, len(scale))), np.empty(0), variances / virial)


def _ridge(count: int, dim: int) -> float:
    """Regularisation: enough that directions which the draws do not span are left unstretched."""
    return 1e-13 if count > dim + 2 else 1e-6


def _mean_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("...ni,...ni->...i", rows, rows) / rows.shape[-2])


def _search_size(dim: int, count: int, step_cost: float, budget: Budget) -> int:
    """The dimension of the subspace to search: all if draws and budget allow, else over twice the rank in use."""
    affordable = int((FIT_SHARE * budget.steps * step_cost / FIT_COST) ** (1 / 3))
    limit = min(
        max(2 * FEWEST_DIRECTIONS, affordable, budget.rank), max(FEWEST_DIRECTIONS, MOST_NUMBERS // dim)
    )
    return (
        dim if dim <= min(limit, max(count, 32)) else min(limit, FEWEST_DIRECTIONS + 2 * budget.rank, dim - 1)
    )


def _subspace(rows: Array, size: int) -> Array:
    """Orthonormal rows that span the widest directions of the positions and those of the gradients."""
    grams, half = rows @ rows.transpose(0, 2, 1), size // 2
    leading = grams[:, :, :: max(1, rows.shape[1] // half)][:, :, :half]
    for _ in range(2):  # Subspace iteration, from a start that needs no random numbers.
        leading = grams @ np.linalg.qr(leading)[0]
    spans = (np.linalg.qr(leading)[0].transpose(0, 2, 1) @ rows).reshape(-1, rows.shape[2])
    return np.linalg.qr(spans.T)[0].T


def _cross_validate(
    rows: Array, split: int, diagonal: Metric, size: int, step_cost: float, form: str
) -> Metric:
    dim, fitted, held = rows.shape[2], rows[:, :split], rows[:, split:]
    if size == dim:
        directions = fisher_axes(fitted, _ridge(split, dim))[1]
    else:
        basis = _subspace(fitted, size)
        directions = fisher_axes(fitted @ basis.T, _ridge(split, len(basis)))[1] @ basis
    along, others = _mean_squares(held @ directions.T), dim - len(directions)
    other_width, other_curvature = np.maximum(_mean_squares(held).sum(1) - along.sum(1), 0) / max(others, 1)
    order = np.argsort(-np.abs(np.log(along[0] / along[1])), kind="stable")
    widths, curvatures = along[:, order]
    corrected = np.sqrt(widths * curvatures)

    # A trajectory must cross the widest directions, in steps that the stiffest ones limit.
    widest = _fourth_powers(corrected, widths) + others * other_width**4
    stiffest = _fourth_powers(corrected, curvatures) + others * other_curvature**4
    products = 2 * dim * np.minimum(2 * GROUP * np.ceil(np.arange(len(widest)) / GROUP), dim)
    costs = (widest * stiffest) ** (1 / 8) * (step_cost + PRODUCT_COST * products)
    if form == "low-rank":
        costs[0] = costs[dim // 2 + 1 :] = math.inf
    rank = int(np.argmin(np.where(costs > 0, costs, math.inf)))
    if rank == 0 or not (corrected[:rank] > 0).all():
        return diagonal
    after = np.concatenate([corrected[:rank], curvatures[rank:], np.full(others, other_curvature)])
    return Metric(diagonal.scale, directions[order[:rank]], (widths / curvatures)[:rank] ** 0.25, after)


def _fourth_powers(corrected: Array, plain: Array) -> Array:
    """For each k from 0, the sum when the first k directions are corrected."""
    sums = np.zeros(len(plain) + 1)
    sums[1:] += np.cumsum(corrected**4)
    sums[:-1] += np.cumsum(plain[::-1] ** 4)[::-1]
    return sums
