"""The particles of sequential Monte Carlo, on their way from the prior to the posterior."""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl.plugin import OK, Array, Callback
from ppl.plugin.chains import Chain, Plan, plan
from ppl.plugin.lowlevel import new_stream
from ppl.plugin.tempering import Rung, next_step

MOST_MOVES = 1024
FEWEST_SURVIVORS = 10
WATCHED = 32
"""How many of the coordinates, besides the log-ratio, decide whether the particles have moved enough."""
LAGGING = 5.0
"""Standard errors by which moves may raise the mean log-ratio. In equilibrium they would leave it as it is."""


class Estimate(NamedTuple):
    """What one population says of log Z."""

    log_z: float
    variance: float
    """Its variance, assuming that the particles were in equilibrium at every stage."""
    bias: float
    """About how much too low it is, because they were not. It is infinite if they missed a phase."""


class Population:
    """One chain's particles. As a handle, a C function that fills `points` with a new, finished population."""

    def __init__(self, rung: Rung, count: int, threshold: float, rng: np.random.Generator) -> None:
        self.rung, self.threshold, self.rng = rung, threshold, rng
        self.points, self.divergences = np.zeros((count, rung.point.size), np.uint8), np.zeros(count, bool)
        self.estimates: list[Estimate] = []
        self.stages: list[tuple[float, float, int]] = []
        """The last population's beta, effective share and number of moves at each stage."""
        self._start = rung.point.copy()
        self._slow: list[tuple[float, float, int]] = []
        """Ranges of beta in which a population has lagged, each with the least number of moves to make there."""
        self._callback = Callback(self._fill, 1)
        self.address = self._callback.address

    def snapshot(self) -> Any:
        return self.estimates, self.stages, self._slow

    def restore(self, data: Any) -> None:
        estimates, self.stages, self._slow = data
        self.estimates = [Estimate(*estimate) for estimate in estimates]

    @property
    def _stopped(self) -> bool:
        return self.rung.replica.control.stop

    def _fill(self, _: int) -> int:
        while not self._stopped and not self._temper():
            pass
        # Particles with a common ancestor stay adjacent, so that their dependence shows as autocorrelation, which
        # error bars allow for. After a random rotation, each draw is a uniformly chosen particle.
        shift = self.rng.integers(len(self.points))
        self.points[:], self.divergences[:] = np.roll(self.points, shift, 0), np.roll(self.divergences, shift)
        return OK

    def _temper(self) -> bool:
        """Take a new population to beta = 1, or give it up if it lags where more moves can still be made.

        Past a first-order transition the particles stay in the old phase, and every population would miss the
        same part of Z. That shows only later, when the new phase forms. So the next try slows down before it.
        """
        points, count, rng = self.points, len(self.points), self.rng
        stream = new_stream(np.random.SeedSequence(rng.integers(2**63, size=4)))
        chain, log_ratios = Chain(self.rung.sweep, stream), self.rung.draw(stream, count, points)
        if (survivors := np.isfinite(log_ratios).sum()) < FEWEST_SURVIVORS and not self._stopped:
            raise ValueError(
                f"The model rules out all but {survivors} of SMC's {count} draws from the prior. Use more "
                "particles, or priors that keep to the region of finite density."
            )
        betas, stages = [0.0], []
        log_z = variance = lag = lag_variance = 0.0
        while betas[-1] < 1 and not self._stopped:
            step = next_step(log_ratios, self.threshold, 1 - betas[-1])
            betas.append(beta := 1.0 if step == 1 - betas[-1] else betas[-1] + step)
            weights = np.exp(step * (log_ratios - log_ratios.max()))
            effective = weights.sum() ** 2 / (weights @ weights)
            log_z += step * log_ratios.max() + math.log(weights.mean())
            variance += 1 / effective - 1 / count
            cumulative, grid = np.cumsum(weights), (np.arange(count) + 1 - rng.random()) / count
            chosen = cumulative.searchsorted(grid * cumulative[-1])  # Systematic resampling.
            points[:], log_ratios = points[chosen], log_ratios[chosen]
            self.rung.beta[...], before = beta, log_ratios.copy()
            self._tune(chain)
            least = max((moves for low, high, moves in self._slow if low <= beta <= high), default=1)
            stages.append((beta, effective / count, moves := self._rejuvenate(chain, log_ratios, least)))
            drift = log_ratios.mean() - before.mean()
            noise = before.var() / effective + log_ratios.var() / count
            if drift > LAGGING * math.sqrt(noise) + 1e-6 and least < MOST_MOVES:
                start = betas[max(len(betas) - 3, 0)]
                self._slow.append((start - step / 2, beta + step / 2, min(4 * max(moves, least), MOST_MOVES)))
                return False
            lag, lag_variance = lag + step * drift, lag_variance + step**2 * noise
        if not self._stopped:
            missed = self._misses_a_phase(chain, log_ratios)
            bias = math.inf if missed else max(0.0, lag - 2 * math.sqrt(lag_variance))
            self.estimates, self.stages = [*self.estimates, Estimate(log_z, variance, bias)], stages
        return True

    def _misses_a_phase(self, chain: Chain, log_ratios: Array) -> bool:
        """Whether a field's own start, which for some chains is annealed, stays far above every particle."""
        if not self.rung.replica.codes.size:
            return False
        self.rung.point[:], found = self._start, np.zeros(self.rung.sweep.warmup() or 1)
        chain.run(len(found), Plan(after=[plan.value(self.rung.log_ratio).along(found)]), changed=True)
        return bool(found.min() > log_ratios.max() + 1e-6)

    def _tune(self, chain: Chain) -> None:
        """A warm-up of the wrapped sampler that takes each step from another particle, and moves none."""
        length = min(self.rung.sweep.warmup(), len(self.points))
        copies = self.rng.choice(self.points, length, replace=False)
        chain.warm_up(length, Plan(before=[plan.load(self.rung.point).along(copies)]))

    def _rejuvenate(self, chain: Chain, log_ratios: Array, least: int) -> int:
        """Double the moves until the rank of each watched number is nearly independent of its first rank.

        It is enough, too, that the squared distance between the two has stopped growing, as it does for particles in
        separate modes. While they diffuse, it doubles with the moves.
        """
        reals = self.points[:, : self.rung.replica.reals.nbytes].view(float)
        watched = reals[:, :: max(1, -(-reals.shape[1] // WATCHED))]
        ordered = np.sort(np.vstack([log_ratios, watched.T]))

        def ranks() -> Array:
            found = np.empty(ordered.shape)
            for out, row, now in zip(found, ordered, (log_ratios, *watched.T)):
                order = now.argsort()  # Numbers in order are looked up several times faster.
                out[order] = row.searchsorted(now[order])
            return found

        first, moves, before = ranks(), 0, np.zeros(len(ordered))
        while moves < MOST_MOVES and not self._stopped:
            self._move(chain, log_ratios, moves or least)
            moves = 2 * moves or least
            distance = np.mean((ranks() - first) ** 2, 1)
            if ((distance >= 0.85 * 2 * first.var(1)) | (distance <= 1.15 * before)).all():
                break
            before = distance
        return moves

    def _move(self, chain: Chain, log_ratios: Array, moves: int) -> None:
        """Load each particle in turn, take some steps, and store it again."""
        rung = self.rung
        flags = np.zeros((len(self.points), len(rung.sweep.steps)), np.int64)
        stores = [
            plan.copy(rung.point).along(self.points),
            plan.value(rung.log_ratio).along(log_ratios),
            plan.gather([step.diverging for step in rung.sweep.steps]).along(flags),
        ]
        load = plan.load(rung.point).along(self.points).timed(moves, wait=1)
        chain.run(moves * len(self.points), Plan([load], [store.timed(moves) for store in stores]))
        self.divergences[:] = flags.any(1)
