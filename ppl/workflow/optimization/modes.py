"""`optimize`: the most probable values of a model's variables, on the user's scale."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.diagnostics import SamplingWarning
from ppl.engine.initialize import find_start
from ppl.engine.sampler import Sampler
from ppl.engine.target import Target
from ppl.expressions.graph import sums
from ppl.lowering.density import Density
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.jumps import jumping
from ppl.lowering.replica import Replica
from ppl.lowering.space import Space, continuous, kind_of, space_of
from ppl.modeling.joint import Model
from ppl.native.blas import one_blas_thread
from ppl.native.memory import Array
from ppl.runner.job import checked_inits, checked_model, checked_seed
from ppl.workflow.predictive.batches import typed

STARTS = 4
ROUNDS = 12
MOST_CORNERS = 8
"""Up to this many coordinates, a simplex search follows gradients that have stalled."""
MOST_REFITS = 24
"""At how many places between the jumps of one coordinate the other coordinates are refitted."""
NEGLIGIBLE = 1e-6
"""A rise in log-density that does not count."""
_DISTANCES = np.concatenate(
    [np.geomspace(1e-8, 1e-2, 40), np.geomspace(1e-2, 10, 200), np.geomspace(10, 1e4, 40)]
)
OFFSETS = np.concatenate([[0], _DISTANCES, -_DISTANCES])
"""The places that a scan tries, in units of a coordinate's size. The first is where it stands."""
FAR = 1e4
"""A start this many standard deviations from a peak needs other units; see `_quasi_newton`."""
MOST_SCALED = 1000
"""Up to this many coordinates, each one's curvature is measured, at the cost of one gradient."""


@dataclass(frozen=True, eq=False)
class Mode:
    """The best point found by `optimize` or `anneal`."""

    values: dict[str, Any]
    """The latent variables, the energies and the derived quantities."""
    log_density: float
    """The model's log-density there."""
    converged: bool = True
    """False if the continuous variables were still climbing, or had stalled on a slope."""
    restarts: tuple["Mode", ...] = field(default=(), repr=False)
    """The best point from each start."""
    model: Model | None = field(default=None, repr=False, compare=False)
    """The model that was optimised, from which `predict` takes the labels and the inputs."""
    path: str | None = None
    """From `anneal`: how the variables were moved."""
    trace: Array | None = field(default=None, repr=False)
    """From `anneal`: the log-density after each sweep of this restart, or after at most 1,000 evenly spaced ones."""
    schedule: Array | None = field(default=None, repr=False)
    """The power of the density at each sweep of the `trace`."""


def optimize(
    model: Model,
    *,
    init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    seed: int | None = None,
) -> Mode:
    """Climb to a maximum of `model.log_density`: from `init`, from each of a list, or from four random points.

    `init` is a dict of values by name. `seed` decides the starts that it leaves open.
    """
    checked_model(model, "optimize").require_constant_normaliser("optimize")
    for name in model.latents:
        if kind_of(model.variables[name]) != "continuous":
            raise ValueError(
                f"optimize moves continuous variables, but {name!r} is discrete. Use ppl.anneal."
            )
    inits = checked_inits(model, init, max(1, len(init)) if isinstance(init, list | tuple) else 1)
    inits = [{}] * STARTS if init is None else inits
    modes = []
    for given, rng in zip(inits, np.random.default_rng(checked_seed(seed)).spawn(len(inits))):
        point = Point(space_of(model))
        find_start(point.replica, given, rng, point.score)
        with one_blas_thread():
            modes.append(point.mode())
    return best_of(modes)


def best_of(modes: Sequence[Mode]) -> Mode:
    top = max(mode.log_density for mode in modes)
    best = max(
        modes, key=lambda mode: (mode.log_density >= top - NEGLIGIBLE, mode.converged, mode.log_density)
    )
    if not best.converged:
        warnings.warn(
            "The best point found is not a smooth maximum. It may be at a kink, or against a boundary past which "
            "the density is zero or a solver fails; or the density may "
            "have no maximum, as when a hierarchical scale can shrink to zero. Compare the result's restarts.",
            SamplingWarning,
            stacklevel=3,
        )
    return replace(best, restarts=tuple(modes))


def scorer(replica: Replica) -> Context:
    """The log-density on the user's scale at a replica's values; its outputs are the `recorded` quantities."""
    space = replica.space

    def build() -> Program:
        density = user_density(space)
        outputs = with_counts(space, [space.recorded(name) for name in recorded(space)])
        return Program(value=sums.defined(density.summed(density.weighted_terms)), outputs=outputs)

    return replica.bind(space.model.cached(("score", space), build))


def user_density(space: Space) -> Density:
    return space.model.cached(
        ("user density", space), lambda: Density(space, list(space.user_terms.values()))
    )


def recorded(space: Space) -> list[str]:
    return [name for name in space.model.recordable if name not in space.levels]


class Point:
    """Values from which to climb. The density has no Jacobian, so its maximum does not depend on transforms."""

    def __init__(self, space: Space) -> None:
        self.model, self.moving = space.model, continuous(space.model)
        self.replica = Replica(user_density(space), self.moving)
        self.score = scorer(self.replica)

    def mode(self) -> Mode:
        """Climb in the continuous variables, given the discrete ones."""
        with np.errstate(all="ignore"):
            converged = not self.moving or _climb(Target(self.replica, self.moving, Sampler()))
        log_density, values = self.score(), {}
        outputs = dict(zip(recorded(self.replica.space), self.score.outputs))
        for name in self.model.recordable:
            if name in outputs:
                values[name] = typed(outputs[name].copy(), self.model.variables[name].dtype)[()]
            else:
                values[name] = self.replica.space.levels[name][self.replica[name]]
        return Mode(values, log_density, converged, model=self.model)


def _climb(target: Target) -> bool:
    """Local searches, in turn with scans of the coordinates whose gradient says nothing. True at a peak."""
    replica = target.replica
    jumps = np.concatenate(
        [np.full(replica[name].size, name in jumping(replica.space)) for name in target.names]
    )
    smooth = replica.density.differentiable(target.names)
    for _ in range(ROUNDS):
        converged = _local(target, smooth, ~jumps)
        flat, blocked = _surroundings(target, smooth)
        rises = [_scan(target, i) for i in np.flatnonzero(jumps | flat).tolist()]
        if sum(rises) < NEGLIGIBLE and not _refit_nearby(target, smooth, jumps):
            return converged and not blocked
    return False


def _local(target: Target, smooth: bool, free: Array) -> bool:
    """Climb to a local peak, and return whether it is one. Gradients move only the `free` coordinates."""
    by_gradient = functools.partial(_quasi_newton, free=free)
    converged = _repeat(by_gradient if smooth else _simplex, target)
    if smooth and not (converged and free.all()) and target.dim <= MOST_CORNERS:
        # Gradients stall against a hard constraint, where a simplex slides along it.
        _repeat(_simplex, target)
        converged = _repeat(by_gradient, target)
    return converged


def _along(target: Target, i: int, offsets: Array) -> tuple[Array, Array]:
    """Values of one coordinate, offset in units of its size, and the log-density at each."""
    point = target.position.copy()
    places, values = point[i] + offsets * max(abs(point[i]), 1), []
    for point[i] in places:
        values.append(target.log_density(point))
    return places, np.array(values)


def _surroundings(target: Target, smooth: bool) -> tuple[Array, bool]:
    """Which coordinates lie on a plateau or in a trough, with no slope to climb; and whether a solve fails close by."""
    position, control = target.position.copy(), target.replica.control
    flat = target.log_density_and_gradient(position)[1] == 0 if smooth else np.ones(target.dim, bool)
    control.failures = 0
    for i in np.flatnonzero(flat | (target.replica.density.fallible and target.dim <= MOST_SCALED)).tolist():
        left, middle, right = _along(target, i, np.array([-1e-4, 0, 1e-4]))[1]
        flat[i] &= max(left, right) >= middle
    return flat, control.failures > 0


def _scan(target: Target, i: int) -> float:
    """Move one coordinate to the best of many places until none is better. Returns the rise in log-density."""
    total = 0.0
    for _ in range(ROUNDS):
        places, values = _along(target, i, OFFSETS)
        best = np.argmax(values)
        if not values[best] - values[0] > NEGLIGIBLE / 10:
            break
        target.position[i], total = places[best], total + values[best] - values[0]
    return total


def _refit_nearby(target: Target, smooth: bool, jumps: Array) -> bool:
    """Profile the likelihood across a coordinate's jumps: move if a place is higher once the rest are refitted."""
    if not smooth or jumps.all() or not 0 < jumps.sum() <= MOST_CORNERS:
        return False
    start = target.position.copy()
    best, top = start, target.log_density(start) + NEGLIGIBLE
    for i in np.flatnonzero(jumps).tolist():
        places, values = _along(target, i, np.sort(OFFSETS))
        # A jump is a change much larger than the one next to it. Take the highest place between each two.
        changes = np.nan_to_num(abs(np.diff(values, prepend=values[0])))
        edges = np.flatnonzero(changes[1:-1] > 3 * np.minimum(changes[:-2], changes[2:]) + NEGLIGIBLE) + 1
        peaks = [step[np.argmax(values[step])] for step in np.split(np.arange(len(values)), edges)]
        for k in sorted(peaks, key=lambda k: -values[k])[:MOST_REFITS]:
            trial = np.where(np.arange(target.dim) == i, places[k], start)
            trial, value, _ = _quasi_newton(target, trial, ~jumps)
            best, top = (trial, value) if value > top else (best, top)
    target.position[:] = best
    return best is not start


def _repeat(search: Callable[[Target, Array], tuple[Array, float, bool]], target: Target) -> bool:
    """Rounds of a local search, each rescaled at the last one's end, until one improves nothing."""
    position, value = target.position, -np.inf
    for _ in range(ROUNDS):
        before, (position[:], value, level) = value, search(target, position.copy())
        if value - before <= 1e-12 * (1 + abs(value)):
            return level
    return False


def _quasi_newton(target: Target, start: Array, free: Array) -> tuple[Array, float, bool]:
    """The best point, its value, and whether the start was level: within 0.01 standard deviations of a peak."""
    from scipy.optimize import minimize

    first, first_gradient = target.log_density_and_gradient(start)
    scales = free * _scales(target.log_density_and_gradient, start, first_gradient)
    distance = float(abs(scales * first_gradient).max(initial=0))
    # Far down an exponential slope, a step of one standard deviation is lost in the density's rounding error.
    # There the unit is Newton's step, and the cost is the arcsinh of the log-density.
    far = FAR < distance < np.inf
    scales *= distance if far else 1
    best, top = start, first

    def cost(steps: Array) -> tuple[float, Array]:
        nonlocal best, top
        position = start + scales * steps
        value, gradient = target.log_density_and_gradient(position)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # Worse than the start, but finite, so that the line search backs off.
            return 1.0, np.zeros(len(start))
        if value >= top:
            best, top = position, value
        if far:
            return np.arcsinh(first) - np.arcsinh(value), -scales * (gradient / np.hypot(1, value))
        return first - value, -scales * gradient

    options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 2000, "maxcor": 20, "maxls": 50}
    minimize(cost, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    return best, top, distance < 0.01


def _scales(function: Callable[[Array], tuple[float, Array]], start: Array, first_gradient: Array) -> Array:
    """Each coordinate's conditional standard deviation; 1 where it is flat, since a log scale must not leap."""
    scales = np.ones(len(start))
    if len(start) > MOST_SCALED:
        return scales
    for i in range(len(start)):
        moved, step = start.copy(), np.copysign(1e-6 * max(abs(start[i]), 1e-2), first_gradient[i])
        moved[i] += step
        value, gradient = function(moved)
        if np.isfinite(value) and 0 < (curvature := (first_gradient[i] - gradient[i]) / step) < np.inf:
            scales[i] = min(curvature**-0.5, max(abs(start[i]), 1))
    return scales


def _simplex(target: Target, start: Array) -> tuple[Array, float, bool]:
    from scipy.optimize import minimize

    corners = start + np.vstack([np.zeros(len(start)), np.diag(0.1 * np.maximum(abs(start), 1))])
    options = {"adaptive": len(start) > 2, "xatol": 1e-8, "fatol": 1e-12, "initial_simplex": corners}
    found = minimize(lambda x: -target.log_density(x), start, method="Nelder-Mead", options=options)
    return found.x, -found.fun, True
