"""One path of Pathfinder (Zhang, Carpenter, Gelman and Vehtari, arXiv:2108.03782).

L-BFGS climbs the log-density, and its estimate of the inverse Hessian gives a normal approximation at each point of
the way. The one with the highest evidence lower bound (ELBO) is kept. It need not be the last: a hierarchical model's
density is highest in the neck of a funnel, which has no mass. To save gradients, we try the points at geometrically
growing intervals, and none while the path is still far below the mode.

L-BFGS learns few directions, so we add a step of our own. The best normal is fitted again to the gradients at its own
draws, as NUTS's metric is. For a Gaussian posterior that is exact, given a few more draws than dimensions.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppl.plugin import Array, Target
from ppl.samplers.adaptation.metric import Budget, fit_metric

MEMORY = 10
"""How many pairs of a move and its change of gradient L-BFGS keeps."""
ELBO_DRAWS = 4
SPACING = 1.3
"""Each point that is tried is this many times as far along the path as the one before."""
TOLERANCE = 1e-3
"""The path ends once a step promises to raise the log-density by less than this."""
MOST_BACKTRACKS = 20
LONGEST_MOVE = 2.0
"""No element moves further, unless the last move was half as long and gained as predicted."""
MOST_GROWTH = 30.0
"""A refinement widens no element by more than this factor."""
MOST_REFINEMENTS, CLOSE = 8, 0.3
"""Refining ends once the error, or the gain in the ELBO, is below CLOSE."""
MOST_DENSE, FEWEST_DRAWS = 400, 40
"""In more dimensions than the first, a refinement takes only the second's draws, and fits a few directions."""


class Normal(NamedTuple):
    """A standard normal is stretched along the orthonormal `directions` (rows), multiplied by `scale`, and shifted."""

    mean: Array
    scale: Array
    directions: Array
    stretches: Array

    def stretch(self, white: Array) -> Array:
        return np.asarray(white + (white @ self.directions.T * (self.stretches - 1)) @ self.directions)

    def points(self, noise: Array) -> Array:
        """The draws that these rows of standard normal numbers stand for."""
        return np.asarray(self.mean + self.scale * self.stretch(noise))

    def log_densities(self, noise: Array) -> Array:
        """Those of `points(noise)`."""
        log_volume = np.log(self.scale).sum() + np.log(self.stretches).sum()
        return np.asarray(-(noise**2 + math.log(math.tau)).sum(-1) / 2 - log_volume)


class Approximation(NamedTuple):
    """`elbo` and `error` are the mean and standard deviation of log(target / normal) at its draws."""

    normal: Normal
    elbo: float
    error: float


class Iterate(NamedTuple):
    """A point of the path. The inverse Hessian is `diag(scale**2)` after the BFGS updates for the `pairs`."""

    position: Array
    log_density: float
    gradient: Array
    scale: Array
    pairs: Sequence[tuple[Array, Array]]


@np.errstate(all="ignore")
def approximate(
    target: Target, start: Array, rng: np.random.Generator, path_gradients: int, spare_draws: int = 10
) -> Approximation | None:
    """A normal approximation of the target, from a path that begins at `start`.

    The path may take `path_gradients`, besides those that try its points, and the refinements about twice that. Each
    takes `spare_draws` more than the dimension.

    The result is None if every approximation puts most draws where the density is zero.
    """
    normal = _best_on_path(target, start, rng, path_gradients)
    count = spare_draws + (target.dim if target.dim <= MOST_DENSE else FEWEST_DRAWS)
    rounds = min(max(2, 2 * path_gradients // count), MOST_REFINEMENTS)
    return _refined(target, normal, rng, count, rounds) if normal else None


def _best_on_path(target: Target, start: Array, rng: np.random.Generator, budget: int) -> Normal | None:
    noise = _antithetic(
        rng, ELBO_DRAWS, target.dim
    )  # All points share it, so that their order is less noisy.
    best, highest = None, (ELBO_DRAWS // 2, -math.inf)
    for iterate in _spaced(_climb(target, start, budget), target.dim):
        normal = _normal(iterate)
        if (
            normal
            and (score := _elbo(evaluate(target, normal.points(noise))[0] - normal.log_densities(noise)))
            > highest
        ):
            best, highest = normal, score
    return best


def _refined(
    target: Target, normal: Normal, rng: np.random.Generator, count: int, rounds: int
) -> Approximation:
    """Fit a normal to the gradients at `count` draws of the last one, for as long as that raises the ELBO."""
    noise, dim = rng.standard_normal((count, target.dim)), target.dim
    best, highest, error = normal, (0, -math.inf), math.inf
    for _ in range(rounds):
        points = normal.points(noise)
        values, gradients = evaluate(target, points)
        log_ratios, finite = values - normal.log_densities(noise), np.isfinite(values)
        if (score := _elbo(log_ratios)) <= highest:
            break
        gain, best, highest = score[1] - highest[1], normal, score
        error = float(log_ratios.std()) if finite.all() else math.inf
        if error < CLOSE or abs(gain) < CLOSE or finite.sum() < count / 2:
            break
        draws = np.stack([points[finite], gradients[finite]])
        mean, gradient = draws.mean(1)
        form, budget = "dense" if finite.sum() > dim + 2 else "auto", Budget(target.gradient_cost, count, 0)
        fitted = Normal(mean, *fit_metric(draws[:, :, None], MOST_GROWTH * normal.scale, form, budget)[:3])
        step = fitted.scale * fitted.stretch(fitted.stretch(fitted.scale * gradient))
        normal = fitted._replace(mean=mean + step)
        if finite.all() and (misfit := _gradient_error(normal, points, gradients)) < CLOSE:
            return Approximation(
                normal, highest[1], misfit
            )  # It is not worth more gradients to confirm that.
    return Approximation(best, highest[1], error)


def _gradient_error(normal: Normal, points: Array, gradients: Array) -> float:
    """The root of the Fisher divergence at the points that a normal was fitted to. It bounds the `error` roughly."""
    white = normal._replace(stretches=1 / normal.stretches).stretch((points - normal.mean) / normal.scale)
    residuals, freedom = (
        white + normal.stretch(gradients * normal.scale),
        len(points) - len(normal.directions) - 1,
    )
    return math.sqrt(np.square(residuals).sum() / freedom) if freedom > 4 else math.inf


def _antithetic(rng: np.random.Generator, count: int, dim: int) -> Array:
    """Rows of standard normal numbers, each followed by its negative. The count is even."""
    half = rng.standard_normal((count // 2, 1, dim))
    return np.hstack([half, -half]).reshape(count, dim)


def evaluate(target: Target, points: Array) -> tuple[Array, Array]:
    """The log-density and gradient at each row. The first is -inf unless all is finite."""
    values, gradients = np.full(len(points), -math.inf), np.zeros(points.shape)
    for k, point in enumerate(points):
        if np.isfinite(point).all() and not target.stopped:
            value, gradient = target.log_density_and_gradient(point)
            if math.isfinite(value + gradient.sum()):
                values[k], gradients[k] = value, gradient
    return values, gradients


def _elbo(log_ratios: Array) -> tuple[int, float]:
    """How many draws have a finite log ratio of the densities, and the mean of those: an order of merit."""
    finite = log_ratios[np.isfinite(log_ratios)]
    return finite.size, float(finite.mean()) if finite.size else -math.inf


def _spaced(path: Iterator[Iterate], dim: int) -> Iterator[Iterate]:
    """The points to try. One is far below the mode if the next step gains several times what a typical draw lacks."""
    last, due = next(path), 0.0
    for count, iterate in enumerate(path):
        if count >= due and iterate.log_density - last.log_density < 10 + 2 * dim:
            due = SPACING * count + 1
            yield last
        last = iterate
    yield last


def _climb(target: Target, position: Array, budget: int) -> Iterator[Iterate]:
    """L-BFGS with a backtracking line search (Nocedal and Wright, Numerical Optimization, chapter 7)."""
    (value,), (gradient,) = evaluate(target, position[None])
    scale, reach = 1 / np.sqrt(np.maximum(np.abs(gradient), 1.0)), LONGEST_MOVE
    pairs = deque[tuple[Array, Array]](maxlen=MEMORY)
    while True:
        yield (iterate := Iterate(position, value, gradient, scale, tuple(pairs)))
        move = _newton_move(iterate)
        if not gradient @ move > TOLERANCE * bool(pairs):
            return
        move *= min(1.0, reach / np.abs(move).max())
        for _ in range(min(budget, MOST_BACKTRACKS)):
            budget -= 1
            (new_value,), (new_gradient,) = evaluate(target, (position + move)[None])
            if new_value > value + 1e-4 * (slope := gradient @ move):
                break
            # To the top of the parabola through what is known, within limits.
            move *= min(max(0.1, slope / (2 * (value + slope - new_value))), 0.5)
        else:
            return
        change = gradient - new_gradient
        if move @ change > 1e-10 * np.linalg.norm(move / scale) * np.linalg.norm(change * scale):
            pairs.append((move, change))
            scale = _updated_scale(scale, move, change)
        else:  # The log-density is not concave here, so longer moves are in order.
            pairs.clear()
            scale = scale * 2
        reach = max(LONGEST_MOVE, np.abs(move).max() * (2.0 if new_value - value > slope / 3 else 0.5))
        position, value, gradient = position + move, new_value, new_gradient


def _newton_move(iterate: Iterate) -> Array:
    """The inverse Hessian times the gradient, by the two-loop recursion."""
    vector, weights = iterate.gradient, []
    for move, change in reversed(iterate.pairs):
        weights.append(move @ vector / (move @ change))
        vector = vector - weights[-1] * change
    vector = vector * iterate.scale**2
    for (move, change), weight in zip(iterate.pairs, reversed(weights)):
        vector += (weight - change @ vector / (move @ change)) * move
    return np.asarray(vector)


def _updated_scale(scale: Array, move: Array, change: Array) -> Array:
    """The diagonal update of Gilbert and Lemaréchal (1989), as in the paper."""
    move, change = move / scale, change * scale
    curvatures = (change @ change * (1 - move**2 / (move @ move)) + change**2) / (move @ change)
    return np.where((curvatures > 0) & (curvatures < math.inf), scale / np.sqrt(curvatures), scale)


def _normal(iterate: Iterate) -> Normal | None:
    """After `scale`, the inverse Hessian differs from the identity only in the span of the pairs."""
    scale = iterate.scale
    vectors = np.array([(move / scale, change * scale) for move, change in iterate.pairs]).reshape(
        -1, scale.size
    )
    basis, coordinates = np.linalg.qr(vectors.T)
    inverse = identity = np.eye(basis.shape[1])
    for move, change in zip(coordinates.T[::2], coordinates.T[1::2]):
        projection = identity - np.outer(move, change) / (move @ change)
        inverse = projection @ inverse @ projection.T + np.outer(move, move) / (move @ change)
    if not np.isfinite(inverse).all():
        return None
    variances, axes = np.linalg.eigh(inverse)
    mean = iterate.position + _newton_move(iterate)
    return Normal(mean, scale, (basis @ axes).T, np.sqrt(variances)) if (variances > 0).all() else None
