"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, arXiv:1905.02939)."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import (
    OK,
    Array,
    Assigned,
    Copies,
    Kernel,
    SamplerSpec,
    State,
    Stream,
    Sweep,
    Target,
    adapt,
    copy_all,
    inline,
    jit,
    reports,
    stopped,
    uniform,
)
from ppl.plugin.lowlevel import address, address_of, pointer
from ppl.plugin.tempering import (
    Path,
    PathSampler,
    Rung,
    advance_rung,
    diverged,
    gap_at,
    load_point,
    path_of,
    redraw,
    save_point,
)

MOST_RUNGS, MOST_GIVEN = 256, 4096
LADDER_BYTES = 2**29
"""Warm-up gives a chain no more rungs than fit in this, at about 32 bytes a site and 2 kB a parameter."""
BATCHES = 8
FEWEST_TRIPS = 20
UNSEEN, COOLING, WARMING = range(3)  # Which end of the ladder a rung's point has touched last.


@dataclass(frozen=True)
class Tempering(PathSampler):
    """A ladder of copies of the model, from a reference to the posterior, whose neighbours swap their values.

    `sampler` moves each copy, and is anything that `ppl.sample` takes. Warm-up spaces the rungs so that all swaps
    are equally likely, and chooses their number unless `rungs` does. With `reference="fitted"`, continuous
    variables start from a Student t that is fitted in warm-up; by default only those whose prior has no draws do.
    """

    sampler: SamplerSpec = None
    rungs: int | None = None
    reference: str = "prior"

    stats = {"diverging": bool, "swap_rate": float, "trips": int}

    def __post_init__(self) -> None:
        if self.rungs is not None and not (
            isinstance(self.rungs, int | np.integer) and 2 <= self.rungs <= MOST_GIVEN
        ):
            raise ValueError(
                f"Tempering's rungs must be a whole number from 2 to {MOST_GIVEN}, not {self.rungs!r}."
            )
        if self.reference not in ("prior", "fitted"):
            raise ValueError(f"Tempering's reference must be 'prior' or 'fitted', not {self.reference!r}.")

    def _path(self, target: Target) -> Path:
        return path_of(target.replica.space, self.reference == "fitted")

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        assigned, path = self.inner(target), self._path(target)
        first = path.first_step(assigned)
        ladder = Ladder(path, assigned, target, rng)
        count = self.rungs or min(16, ladder.most, 4 + int(-math.log(first)))
        ladder.arrange(first * np.expm1(np.linspace(0, math.log1p(1 / first), count)))
        pairs = [(target.replica[name], ladder.rungs[-1].replica[name]) for name in target.names]
        return {
            "position": position,
            "ladder": ladder,
            "hand_over": Copies(pairs),
            "take_over": Copies((inner, outer) for outer, inner in pairs),
            "parity": 0,
            **_blank(ladder),
        }

    def kernel(self, target: Target, state: State) -> Kernel:
        return temper

    def _probe(self, target: Target) -> Sweep:
        return Sweep(self._path(target).density, self.inner(target))

    def warmup(self, target: Target) -> int:
        return max(1000, 2 * self._probe(target).warmup())

    def windows(self, target: Target, length: int) -> list[int]:
        probe = self._probe(target)
        return [start + done for start, end in _rounds(length) for done in probe.windows(end - start)]

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        """Each round is a whole warm-up of the wrapped sampler. The ladder changes between rounds."""
        ladders = [state["ladder"] for state in states]
        for start, end in _rounds(length):
            if start <= done <= end:
                for rungs in zip(*(ladder.rungs[1:] for ladder in ladders)):
                    adapt([rung.sweep for rung in rungs], done - start, end - start)
            if done == end < length:
                _fit_reference(states)
                coldness = _respaced(states, self.rungs)
                for ladder in ladders:
                    ladder.arrange(coldness)
            if done in (0, end):
                for state in states:
                    # Points stay on their way round at the end of warm-up, since the ladder does not change.
                    for name, value in _blank(state["ladder"]).items():
                        if name != "headings" or done < length:
                            state[name] = value

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        if not (steps := sum(state["steps"] for state in states)):
            return {}
        trips, ladder = sum(state["trips"] for state in states), states[0]["ladder"]
        rates = 1 - sum(state["rejections"] for state in states) / steps
        rates[0] -= sum(state["outside"] for state in states) / steps
        if trips < FEWEST_TRIPS:
            warnings.warn(
                f"Tempering made only {trips} round trips between the reference and the posterior, so neither the "
                "weights of the modes nor log Z can be trusted. Take more draws, or a larger thin=.",
                SamplingWarning,
                stacklevel=2,
            )
        found = {"round_trips": trips, "ladder": states[0]["coldness"].copy(), "swap_rates": rates}
        with warnings.catch_warnings():  # What traps one rung need not trap the ladder.
            warnings.simplefilter("ignore", SamplingWarning)
            inner = reports([state["ladder"].rungs[-1].sweep for state in states])
        if paths := [report["path"] for report in inner if "path" in report]:
            found["path"] = "; ".join(paths)
        return {**found, **ladder.path.constants(*_log_z(states))}


class Ladder:
    """One chain's rungs, from the reference to the posterior. As a handle, the address of their addresses."""

    def __init__(
        self, path: Path, assigned: Sequence[Assigned], target: Target, rng: np.random.Generator
    ) -> None:
        self.path, self._assigned, self._outer, self._rng = path, assigned, target.replica, rng
        self.rungs = [Rung(path, assigned, target.replica.control) for _ in range(2)]
        self.rungs[0].coldness[...] = 0.0
        self.rungs[1].start(target.replica, rng)
        each = 32 * target.replica.codes.size + 2048 * target.replica.reals.size
        self.most = min(MOST_RUNGS, max(8, LADDER_BYTES // each))
        self._table = np.zeros(MOST_GIVEN, np.int64)
        self.address = address_of(self._table)

    @property
    def sweeps(self) -> list[Sweep]:
        return [rung.sweep for rung in self.rungs]

    def snapshot(self) -> Any:
        return np.array([float(rung.coldness) for rung in self.rungs]), [
            rung.snapshot() for rung in self.rungs
        ]

    def restore(self, data: Any) -> None:
        self.arrange(data[0])
        for rung, saved in zip(self.rungs, data[1]):
            rung.restore(saved)

    def arrange(self, coldness: Array) -> None:
        """Each new coldness takes over the nearest rung, with its tuning, or else starts from that rung's values."""
        reference, *old = self.rungs
        places = np.interp(coldness[1:-1], [float(rung.coldness) for rung in old], np.arange(len(old)))
        taken, middle = {len(old) - 1}, []
        for value, nearest in zip(coldness[1:-1], np.rint(places).astype(int)):
            rung = Rung(self.path, self._assigned, self._outer.control) if nearest in taken else old[nearest]
            rung.coldness[...] = value
            if nearest in taken:
                for name, arrays in reference.reference().items():
                    _assign(rung.reference()[name], arrays)
                rung.start(old[nearest].replica, self._rng)
            taken.add(nearest)
            middle.append(rung)
        self.rungs = [reference, *middle, old[-1]]
        self._table[: len(self.rungs)] = [rung.address for rung in self.rungs]


def _assign(arrays: Sequence[Array], values: Sequence[Array]) -> None:
    for array, value in zip(arrays, values):
        array[...] = value


def _blank(ladder: Ladder) -> dict[str, Any]:
    """The part of the state that starts again with each ladder."""
    count, coldest = len(ladder.rungs), ladder.rungs[-1]
    return {
        "coldness": np.array([float(rung.coldness) for rung in ladder.rungs]),
        "gaps": np.zeros(count),
        "moved": np.ones(count, bool),
        "headings": np.full(count, UNSEEN),
        "spare": np.zeros((2, coldest.point_size // 8)),
        "steps": 0,
        "trips": 0,
        "outside": 0,  # Draws of the reference that the model rules out.
        "rejections": np.zeros(count - 1),
        "moments": np.zeros((2, coldest.replica.reals.size * bool(ladder.path.fitted))),
        "bridges": np.full((BATCHES, 2 * (count - 1)), -np.inf),
        "batch_length": 1,
    }


def _rounds(length: int) -> list[tuple[int, int]]:
    """Rounds that double in length, so that the last is half of the warm-up."""
    return list(itertools.pairwise([0, *(length >> k for k in range(6, 0, -1) if length >> k >= 12), length]))


def _respaced(states: Sequence[State], count: int | None) -> Array:
    """Rungs at equal steps of the barrier, which is the sum of the rejection rates of a very fine ladder."""
    coldness = states[0]["coldness"]
    offers = np.full(len(coldness) - 1, sum(state["steps"] for state in states))
    offers[0] -= sum(state["outside"] for state in states)  # No spacing would help those.
    rates = np.clip(sum(state["rejections"] for state in states) / np.maximum(offers, 1), 1e-3, 0.995)
    # A rate cannot pass 1, however far apart the rungs are. This undoes that exactly for normal gaps.
    barrier = np.cumsum(
        [0, *(math.sqrt(2 / math.pi) * NormalDist().inv_cdf((1 + rate) / 2) for rate in rates)]
    )
    count = count or min(states[0]["ladder"].most, max(3, math.ceil(2 * barrier[-1]) + 1))
    # The barrier grows as the coldness near zero, and mostly as its log beyond the first rung.
    unit = max(coldness[1], 1e-300)
    spread = np.interp(np.linspace(0, barrier[-1], count), barrier, np.log1p(coldness / unit))
    return np.asarray(unit * np.expm1(spread))


def _fit_reference(states: Sequence[State]) -> None:
    """Centre it on the draws of all chains. It never narrows: it would then find no mode but those it has."""
    coldest = states[0]["ladder"].rungs[-1]
    means, squares = np.stack([state["moments"] for state in states], 1)
    spread = np.sqrt(squares.mean(0) / max(states[0]["steps"], 1) + means.var(0))
    for name, (_, scale) in coldest.reference().items():
        start = (address_of(coldest.replica[name]) - address_of(coldest.replica.reals)) // 8
        centre, width = (
            array[start : start + scale.size].reshape(scale.shape) for array in (means.mean(0), spread)
        )
        fitted = centre, np.maximum(width, scale)
        for rung in (rung for state in states for rung in state["ladder"].rungs):
            _assign(rung.reference()[name], fitted)


def _log_z(states: Sequence[State]) -> tuple[float, float]:
    """Each ratio of neighbours by the geometric bridge (Meng and Wong, 1996); the error from batches of steps."""
    sums = np.concatenate([s["bridges"][: -(-s["steps"] // s["batch_length"])] for s in states])
    totals = np.logaddexp.reduce(sums)
    if not np.isfinite(totals).all() or len(sums) < 2:
        return math.nan, math.inf
    signs = np.resize([1.0, -1.0], len(totals))
    influences = np.exp(sums - totals) @ signs
    return float(totals @ signs), math.sqrt(influences @ influences * len(sums) / (len(sums) - 1))


@inline
def _log_add(a: float, b: float) -> float:
    return a if b == -math.inf else max(a, b) + math.log1p(math.exp(-abs(a - b)))


@jit
def _add_to_bridges(state: Any) -> None:
    bridges, gaps, coldness = state.bridges, state.gaps, state.coldness
    if state.steps == BATCHES * state.batch_length:
        state.batch_length *= 2
        for batch in range(BATCHES):
            for k in range(bridges.shape[1]):
                merged = 2 * batch < BATCHES
                bridges[batch, k] = (
                    _log_add(bridges[2 * batch, k], bridges[2 * batch + 1, k]) if merged else -math.inf
                )
    sums = bridges[state.steps // state.batch_length]
    for k in range(len(gaps) - 1):
        half = (coldness[k + 1] - coldness[k]) / 2
        sums[2 * k] = _log_add(sums[2 * k], half * gaps[k])
        sums[2 * k + 1] = _log_add(sums[2 * k + 1], -half * gaps[k + 1])


@jit
def _swap_neighbours(state: Any, rng: Stream) -> None:
    """Even and odd pairs take turns, so that a point keeps its direction until a swap is rejected."""
    rungs, gaps, headings = pointer(state.ladder, np.int64), state.gaps, state.headings
    first, second, total = address(state.spare[0]), address(state.spare[1]), 0.0
    for k in range(len(gaps) - 1):
        ratio = (state.coldness[k + 1] - state.coldness[k]) * (gaps[k] - gaps[k + 1])
        chance = math.exp(min(ratio, 0.0)) if gaps[k] > -math.inf else 0.0
        total += chance
        state.rejections[k] += (1 - chance) * (gaps[k] > -math.inf)
        if k % 2 == state.parity and uniform(rng) < chance:
            save_point(rungs[k], first)
            save_point(rungs[k + 1], second)
            load_point(rungs[k], second)
            load_point(rungs[k + 1], first)
            state.moved[k] = state.moved[k + 1] = True
            headings[k], headings[k + 1] = headings[k + 1], headings[k]
    state.trips += headings[0] == WARMING
    headings[0] = COOLING
    if headings[len(gaps) - 1] == COOLING:
        headings[len(gaps) - 1] = WARMING
    state.parity, state.swap_rate = 1 - state.parity, total / (len(gaps) - 1)


def temper(state: Any, target: Any, rng: Stream) -> int:
    rungs, gaps, moments, last = (
        pointer(state.ladder, np.int64),
        state.gaps,
        state.moments,
        len(state.gaps) - 1,
    )
    if target.changed:
        copy_all(state.take_over)
        state.moved[last] = True
    gaps[0] = redraw(rungs[0], rng)
    for k in range(1, last + 1):
        if stopped(target):
            return OK
        if advance_rung(rungs[k], rng, target.tune, state.moved[k]) != OK:
            return 0
        gaps[k], state.moved[k] = gap_at(rungs[k]), False
    state.diverging = diverged(rungs[last])
    state.outside += gaps[0] == -math.inf
    _add_to_bridges(state)
    _swap_neighbours(state, rng)
    state.steps += 1
    if target.tune and moments.size:
        point = state.spare[0]
        save_point(rungs[last], address(point))
        for i in range(moments.shape[1]):
            change = point[i] - moments[0, i]
            moments[0, i] += change / state.steps
            moments[1, i] += change * (point[i] - moments[0, i])
    copy_all(state.hand_over)
    return OK
