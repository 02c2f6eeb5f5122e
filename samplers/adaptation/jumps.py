"""Exact jumps between the regions in which the chains settled (Pompe, Holmes and Latuszynski, arXiv:1812.02609).

Region k has an affine map x = centre + A z from whitened coordinates, and so a Student t density q_k. A
chain's state is its position x and a label k, with the joint density

    p(x) w_k(x),    where w_k = q_k / (q_1 + ... + q_K).

The w_k sum to 1, so x follows p whatever the regions are. Each of an iteration's three moves keeps that law:

1. The label is drawn from w(x), a Gibbs step. So other blocks, or a swap in tempering, may move x at will.
2. A jump to another region j, chosen uniformly, keeps z. Its ratio is p(y) w_j(y) |A_j| / (p(x) w_k(x) |A_k|).
3. The sampler moves x to y with the tuning of region k. That move is reversible for p, so accepting it with
   probability min(1, w_k(y) / w_k(x)) makes it reversible for p w_k.

With one region nothing here runs, or is even compiled.
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Handle, Record, Stream, Target, Workspace, inline, jit
from ppl.plugin.lowlevel import aligned, aligned_copy, call, compile_for, padded
from ppl.samplers.adaptation.history import History

DEGREES = 20.0
"""Of freedom of each q_k. A region's outliers stay its own, and its tails hardly reach into other regions."""
LARGEST_INTEGER = 2.0**62
"""Results are int64. Beyond 2^53 a float holds only some integers, each of which stands for its neighbours too."""
_NONE = np.empty(0)


class Region(Record):
    """A subclass adds the sampler's tuning there. The fields below are set only if there are several regions.

    A stretches each of the orthonormal `axes` (rows) by its factor, and then multiplies by `scale`.
    """

    centre: Array = _NONE
    scale: Array = _NONE
    axes: Array = np.empty((0, 0))
    stretches: Array = _NONE
    log_volume: float = 0.0
    """log |A|."""
    log_mass: float = 0.0
    """A rough estimate, up to a constant: the mean log-density plus `log_volume`. No jump's ratio uses it."""
    compact: bool = False
    """Whether its draws looked like those of a whole mode, not of a piece of a ridge. Only the warning reads it."""
    closed: bool = False
    """Whether jumps into and out of it are both refused."""
    fitted_draws: int = 0
    mode: int = 0
    """Regions with no valley of the density between them share this number."""
    best_log_ratio: float = -math.inf
    """Among this chain's jumps into the region, proposed since the last window ended."""
    visits: int = 0
    """This chain's iterations in the region since warm-up."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes. It has its own vectors, and shares the matrices, which no kernel writes."""
        vectors = {n: aligned_copy(x) for n, x in self.items() if isinstance(x, np.ndarray) and x.ndim == 1}
        return type(self)(**{**self, **vectors, **changes})


R = TypeVar("R", bound=Region)


class Regions(Generic[R], Record):
    """One chain's regions, and its label. Several regions are the same, and in one order, in all chains."""

    all: list[R]
    label: int = 0
    history: History
    log_density: float = 0.0
    jumps: Handle | None = None
    """A `Jumps`, if there are several regions. Then the two codes are the addresses of `_jump` and `_confirm`."""
    jump_code: int = 0
    confirm_code: int = 0

    def __init__(self, target: Target, first: R, history: History) -> None:
        super().__init__(all=[first], history=history)
        self.target, self.crossings = target, np.zeros((2, 1, 1))
        """Since warm-up, how often the label went from each region to each: by Gibbs steps, and by jumps."""
        self.was_trapped = False
        """Whether the chain had settled in a negligible mode when jumps began. Only the warning reads it."""

    def arrange(self, regions: Sequence[R], label: int) -> None:
        target, count = self.target, len(regions)
        self.all, self.label, self.crossings = list(regions), label, np.zeros((2, count, count))
        self.jumps, self.jump_code, self.confirm_code = None, 0, 0
        if count == 1:
            return
        is_integer, limits = integer_limits(target)
        self.jumps = jumps = Jumps(
            regions=self,
            crossings=self.crossings,
            position=target.position,
            is_integer=is_integer,
            limits=limits,
            origin=aligned(target.dim),
            log_weights=np.zeros(count),
            white=aligned(target.dim),
            trial=aligned(target.dim),
            gradient=aligned(padded(target.dim) if "gradient" in target.sampler.needs else 0),
        )

        self.jump_code, self.confirm_code = (
            compile_for(_jump, jumps, target, Stream),
            compile_for(_confirm, jumps, target, Stream),
        )

    def snapshot(self) -> Any:
        return (
            [dict(region) for region in self.all],
            self.label,
            self.crossings,
            self.was_trapped,
            self.history,
        )

    def restore(self, data: Any) -> None:
        regions, label, crossings, self.was_trapped, _ = data  # The history, a record, is restored in place.
        self.arrange([self.all[0].replace(**_realigned(fields)) for fields in regions], label)
        self.crossings[:] = crossings


class Jumps(Workspace):
    regions: Regions[Any]
    crossings: Array
    position: Array
    is_integer: Array
    limits: Array
    origin: Array
    """Where the sampler's move began. `log_weight` is the label's log w there."""
    log_weight: float = 0.0
    log_weights: Array
    white: Array
    trial: Array
    gradient: Array
    """Empty unless the sampler's density comes with its gradient."""


def _realigned(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: aligned_copy(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}


def integer_limits(target: Target) -> tuple[Array, Array]:
    """Which elements of the position are integers, and the least and greatest value of each."""
    is_integer, limits = np.zeros(target.dim, bool), np.zeros((target.dim, 2))
    for part in target.parts:
        is_integer[part.slice] = part.kind != "continuous"
        limits[part.slice] = np.clip(part.bounds, -LARGEST_INTEGER, LARGEST_INTEGER)
    return is_integer, limits


@inline
def jump(regions: Regions[R], target: Target, rng: Stream, log_density: float) -> bool:
    """Moves 1 and 2, from a position of this log-density. Whether the position changed."""
    regions.log_density = log_density
    return bool(regions.jump_code != 0 and call(regions.jump_code, (regions.jumps, target, rng)) != 0)


@inline
def confirm(regions: Regions[R], target: Target, rng: Stream) -> bool:
    """Whether the sampler's move since `jump` stands. If not, the position has been put back."""
    return bool(regions.confirm_code == 0 or call(regions.confirm_code, (regions.jumps, target, rng)) != 0)


@jit
def _stretch(region: Region, vector: Array, power: float) -> None:
    axes = region.axes
    for k in range(len(axes)):
        along = 0.0
        for i in range(vector.size):
            along += axes[k, i] * vector[i]
        along *= region.stretches[k] ** power - 1
        for i in range(vector.size):
            vector[i] += along * axes[k, i]


@jit
def _whiten(region: Region, point: Array, white: Array) -> None:
    for i in range(point.size):
        white[i] = (point[i] - region.centre[i]) / region.scale[i]
    _stretch(region, white, -1.0)


@jit
def _weigh(jumps: Jumps, point: Array) -> None:
    """Set `log_weights` to log w(point)."""
    regions, logs, white = jumps.regions, jumps.log_weights, jumps.white
    largest, total = -math.inf, 0.0
    for k in range(logs.size):
        _whiten(regions.all[k], point, white)
        squares = 0.0
        for i in range(white.size):
            squares += white[i] * white[i]
        squares = squares if squares < 1e300 else 1e300  # NaN is replaced too.
        logs[k] = -regions.all[k].log_volume - (DEGREES + white.size) / 2 * math.log1p(squares / DEGREES)
        largest = max(largest, logs[k])
    for k in range(logs.size):
        total += math.exp(logs[k] - largest)
    for k in range(logs.size):
        logs[k] -= largest + math.log(total)


@jit
def _map(jumps: Jumps, source: Region, destination: Region, rng: Stream) -> bool:
    """Set `trial` to the position's image. Whether it is within the limits.

    An integer is lifted to a uniform point of its unit cell, and its image is rounded.
    """
    trial, white, is_integer = jumps.trial, jumps.white, jumps.is_integer
    for i in range(trial.size):
        trial[i] = jumps.position[i] + (plugin.uniform(rng) - 0.5 if is_integer[i] else 0.0)
    _whiten(source, trial, white)
    _stretch(destination, white, 1.0)
    for i in range(trial.size):
        trial[i] = destination.centre[i] + destination.scale[i] * white[i]
        if is_integer[i]:
            trial[i] = np.rint(trial[i])
            if not jumps.limits[i, 0] <= trial[i] <= jumps.limits[i, 1]:
                return False
        elif not math.isfinite(trial[i]):
            return False
    return True


def _jump(jumps: Jumps, target: Target, rng: Stream) -> int:
    regions, position, trial, logs = jumps.regions, jumps.position, jumps.trial, jumps.log_weights
    _weigh(jumps, position)
    label, rest = 0, plugin.uniform(rng) - math.exp(logs[0])
    while rest > 0 and label < logs.size - 1:
        label += 1
        rest -= math.exp(logs[label])
    jumps.crossings[0, regions.label, label] += not target.tune
    regions.label, jumps.log_weight = label, logs[label]

    other = (label + 1 + plugin.below(rng, logs.size - 1)) % logs.size
    source, destination, log_ratio = regions.all[label], regions.all[other], -math.inf
    if not (source.closed or destination.closed) and _map(jumps, source, destination, rng):
        if jumps.gradient.size:
            proposed = plugin.log_density_and_gradient(target, trial, jumps.gradient)
        else:
            proposed = plugin.log_density(target, trial)
        if abs(proposed) < math.inf:
            _weigh(jumps, trial)
            log_ratio = proposed - regions.log_density + logs[other] - jumps.log_weight
            log_ratio += destination.log_volume - source.log_volume
    destination.best_log_ratio = max(destination.best_log_ratio, log_ratio)
    accepted, _ = plugin.metropolis(log_ratio, rng)
    if accepted:
        jumps.crossings[1, label, other] += not target.tune
        regions.label, jumps.log_weight = other, logs[other]
    for i in range(position.size):
        jumps.origin[i] = position[i] = trial[i] if accepted else position[i]
    regions.all[regions.label].visits += not target.tune
    return int(accepted)


def _confirm(jumps: Jumps, target: Target, rng: Stream) -> int:
    if target.tune:  # A chain that is still on its way to a mode must be free to leave its region.
        return 1
    _weigh(jumps, jumps.position)
    accepted, _ = plugin.metropolis(jumps.log_weights[jumps.regions.label] - jumps.log_weight, rng)
    for i in range(0 if accepted else jumps.position.size):
        jumps.position[i] = jumps.origin[i]
    return int(accepted)
