"""Pilot runs: how fast a chain over some fields forgets its start, at fixed values of their parameters.

One run cannot show that it is stuck in a metastable phase. So runs start both ordered and as noise, and are
lengthened until they agree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ppl.diagnostics import ess
from ppl.engine.chain import Chain
from ppl.engine.dispersal import disperse, set_best_constant
from ppl.engine.initialize import random_raw
from ppl.native.memory import Array
from ppl.native.pool import Pool

LEAST_DRAWS, LEAST_ESS = 256, 48
"""What the second halves of all runs together must hold, and be worth as independent draws."""
SHORTEST_RUN = 32
BRIEF = 8
"""A statistic whose autocorrelation time is at most this many sweeps makes no long excursions."""


class Equilibrium(NamedTuple):
    time: float
    """The longest integrated autocorrelation time of a statistic, in sweeps."""
    mean: Array
    sd: Array
    """Of each statistic. It is infinite for one that is constant but for rounding, which tells nothing."""


def _names(chain: Chain) -> list[str]:
    return [name for target in chain.sweep.targets for name in target.names]


def _memory(chain: Chain) -> list[Array]:
    return [chain.replica[name].reshape(-1).view(np.uint8) for name in _names(chain)]


def get_fields(chain: Chain) -> Array:
    """A copy of the raw values that a chain moves, as bytes."""
    return np.concatenate(_memory(chain))


def set_fields(chain: Chain, state: Array) -> None:
    """Undo `get_fields`."""
    start = 0
    for own in _memory(chain):
        own[:] = state[start : (start := start + own.size)]


def set_noise(chain: Chain, rng: np.random.Generator) -> None:
    for name in _names(chain):
        chain.replica[name][...] = random_raw(chain.replica, name, rng)


class Pilot:
    """Runs of chains whose blocks are fields, and whose parameters the caller has set alike. Each has a thread.

    `trace(k, count)` runs chain k from altered values, and returns a row of statistics for each sweep.
    `log_density()` is that of the first chain. A start comes from `get_fields`.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        trace: Callable[[int, int], Array],
        log_density: Callable[[], float],
        rng: np.random.Generator,
    ) -> None:
        self._chains, self._trace, self._log_density, self._rng = chains, trace, log_density, rng
        self._chain = chains[0]

    def log_density(self, start: Array) -> float:
        set_fields(self._chain, start)
        return self._log_density()

    def current(self) -> Array:
        """The first chain's values, as a start."""
        return get_fields(self._chain)

    def noise(self) -> Array | None:
        """Independent, random values, unless a hard constraint forbids them."""
        set_noise(self._chain, self._rng)
        return get_fields(self._chain) if self._log_density() > -np.inf else None

    def ordered(self, start: Array) -> Array:
        """One value on all sites of each field. If a few sweeps from `start` reach a higher density, the
        ordered phase is of another kind, and annealing looks for it.
        """
        set_fields(self._chain, start)
        self._trace(0, 8)
        replica, typical, reached = self._chain.replica, get_fields(self._chain), self._log_density()
        if set_best_constant(replica, _names(self._chain), self._log_density) < reached:
            set_fields(self._chain, typical)
            seed = np.random.SeedSequence(int(self._rng.integers(2**63)))
            disperse(lambda: replica, {*replica.space.raw} - {*_names(self._chain)}, 0, seed)
        return get_fields(self._chain)

    def runs(self, states: Sequence[Array], longest: float) -> Iterator[Array]:
        """The runs so far, with axes (run, sweep, statistic), at lengths that double up to `longest`.

        There is a run from each of the `states`, which is updated in place.
        """
        chains, rows, length = self._chains, [list[Array]() for _ in states], 0

        def extend(k: int) -> None:
            for state, own in zip(states[k :: len(chains)], rows[k :: len(chains)]):
                set_fields(chains[k], state)
                own.append(self._trace(k, max(length, SHORTEST_RUN)))
                state[:] = get_fields(chains[k])

        with closing(Pool(len(chains))) as pool:
            while length < longest:
                pool.map(extend, len(chains), [chain.control for chain in chains])
                length = max(2 * length, SHORTEST_RUN)
                yield np.stack([np.concatenate(own) for own in rows])

    def equilibrate(self, states: Sequence[Array], longest: float) -> Equilibrium | None:
        """Run from each of the `states`, in place, until all agree. None if they do not within `longest` sweeps."""
        starts = [state.copy() for state in states]
        for series in self.runs(states, longest):
            late = series[:, series.shape[1] // 2 :]
            if (draws := len(late) * late.shape[1]) < LEAST_DRAWS:
                continue
            with np.errstate(invalid="ignore"):
                varies = np.ptp(late, axis=(0, 1)) > 1e-9 * np.maximum(np.abs(late).max((0, 1)), 1)
                mean, sd = late.mean((0, 1)), np.where(varies, late.std((0, 1)), np.inf)
            # Differences between the runs count as autocorrelation here.
            sizes = np.fmin(ess(late[..., varies], "mean"), draws)
            # If a share p of the draws lie in rare excursions, the kurtosis is about 1 / p. An ESS of twice that
            # is asked for, since a single excursion does not show how long they last.
            kurtosis = np.square(np.square((late - mean)[..., varies] / sd[varies])).mean((0, 1))
            enough = sizes >= np.where(draws / sizes > BRIEF, np.fmax(LEAST_ESS, 2 * kurtosis), LEAST_ESS)
            if enough.all() and not all(map(self._is_trapped, starts, states)):
                return Equilibrium(draws / sizes.min(initial=draws), mean, sd)
        return None

    def _is_trapped(self, start: Array, end: Array) -> bool:
        """Whether a run has only relabelled the values, and hard constraints forbid every single-site change tried."""
        if not self._chain.replica.space.levels.keys() >= {*_names(self._chain)}:
            return False
        renamed = np.zeros(256, np.uint8)
        renamed[start] = end
        if (renamed[start] != end).any():
            return False
        for target in self._chain.sweep.targets * 64:
            set_fields(self._chain, end)
            site, count = self._rng.integers(target.dim), int(target.parts[0].bounds[1]) + 1
            target.position[site] = (int(target.position[site]) + self._rng.integers(1, count)) % count
            if self._log_density() > -np.inf:
                return False
        return True


def spread_out(points: Array, count: int) -> dict[int, float]:
    """Where to make pilot runs: some rows of `points`, each with the share of all rows that it is nearest to.

    The first is central, and each next one is the farthest from all before it (Gonzalez, 1985).
    """
    scale = np.ptp(points, axis=0)
    scaled = points / np.where(scale > 0, scale, 1)
    chosen, distances = [int(((scaled - scaled.mean(0)) ** 2).sum(1).argmin())], list[Array]()
    while True:
        distances.append(((scaled - scaled[chosen[-1]]) ** 2).sum(1))
        nearest = np.min(distances, axis=0)
        if len(chosen) == count or not nearest.any():
            return dict(zip(chosen, np.bincount(np.argmin(distances, axis=0)) / len(points)))
        chosen.append(int(nearest.argmax()))
