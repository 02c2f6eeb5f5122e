"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, arXiv:1905.02939)."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Copies, Kernel, Record, SamplerSpec, Stream, Target, jit
from ppl.plugin.tempering import (
    Companions,
    Model,
    PathSampler,
    Replica,
    copy_log_ratios,
    swap_copy,
    varied_energy,
)
from ppl.samplers.settings import require_betas, require_count
from ppl.samplers.tempered.batches import LogSums, log_add, next_iteration, standard_error
from ppl.samplers.tempered.ladder import (
    COOLING,
    FEWEST_RUNGS,
    FEWEST_TRIPS,
    PARAMETER_BYTES,
    SITE_BYTES,
    UNSEEN,
    WARMING,
    Ladder,
)

MOST_GIVEN_RUNGS = 4096
FEWEST_SWAPS = 10
"""Neighbours in a scan that swapped less often do not overlap, and the ratio of their Z is unknown."""


class RoundStatistics(Record):
    """What a chain has seen since its ladder last changed, or since the warm-up ended.

    Each independent copy of the model's fields swaps by itself. Most models are one copy.
    """

    betas: Array
    log_ratios: Array
    """For each rung in turn, those of its copies. `directions` has the same order."""
    moved: Array
    """Which rungs have had their points swapped since their last step."""
    directions: Array
    steps: int = 0
    trips: Array
    """Of each copy."""
    ruled_out: int = 0
    """Draws of the reference that the model rules out. This and the `rejections` are sums over the copies."""
    rejections: Array
    moments: Array
    """The running mean of the home rung's reals, and their sum of squares about it."""
    bridges: LogSums
    """For each pair of neighbours and each copy, the two sums of the bridge estimate."""


class TemperingState(Record):
    position: Array
    ladder: Ladder
    round: RoundStatistics
    energies: Array
    """In a scan of several copies, each one's energy after the swaps, in the order of the log-ratios. Else empty."""
    to_chain: Copies
    from_chain: Copies
    home: int = -1
    """The index of the rung that has the model's own density."""
    parity: int = 0
    diverging: bool = False
    swap_rate: float = 0.0
    trips: int = 0


@dataclass(frozen=True)
class Tempering(PathSampler):
    """A ladder of copies of the model, from a reference to the posterior, whose neighbours swap their values.

    `sampler` moves each copy, and is anything that `ppl.sample` takes. Warm-up spaces the rungs so that all swaps
    are equally likely, and chooses their number unless `rungs` does. With `reference="fitted"`, continuous
    variables start from a Student t that is fitted in warm-up; by default only those whose prior has no draws do.

    `betas` makes it a temperature scan: a fixed ladder in the units of one energy's `beta`, whose own value is
    added. `energy` names that energy if there are several. The result's group `tempered` then holds the kept
    energies and derived quantities at every beta.

    The `copies` of a field swap one by one, unless a factor or a latent variable joins them.
    """

    sampler: SamplerSpec = None
    rungs: int | None = None
    reference: str = "prior"
    betas: Sequence[float] | Array | None = None
    energy: str | None = None

    stats = {"diverging": bool, "swap_rate": float, "trips": int}

    def __post_init__(self) -> None:
        if self.rungs is not None:
            require_count(self, "rungs", 2, MOST_GIVEN_RUNGS)
        if self.reference not in ("prior", "fitted"):
            raise ValueError(f"Tempering's reference must be 'prior' or 'fitted', not {self.reference!r}.")
        if self.betas is not None:
            require_betas(self, MOST_GIVEN_RUNGS)
            if self.rungs is not None or self.reference != "prior":
                raise ValueError("Tempering's betas are the whole ladder, so leave out rungs and reference.")
        elif self.energy is not None:
            raise ValueError("Tempering's energy says which energy its betas scale, so give betas too.")

    def companions(self, model: Model) -> Companions | None:
        if self.betas is None:
            return None
        name, own = varied_energy(model, self.energy, "Tempering(betas=...)")
        betas = np.array(self.betas)
        betas = np.union1d(betas[~np.isclose(betas, own, rtol=1e-9, atol=0)], own)  # Not twice, by rounding.
        if len(betas) < 2:
            raise ValueError(f"Tempering's betas need a value besides {own:g}, which is the model's own.")
        return Companions("tempered", {"beta": betas}, name)

    def companion_replicas(self, target: Target, state: TemperingState) -> list[Replica]:
        return [rung.replica for rung in state.ladder.rungs]

    def companion_energies(self, target: Target, state: TemperingState) -> Array | None:
        return state.energies.reshape(len(state.ladder.rungs), -1) if state.energies.size else None

    def bytes_per_element(self, is_field: bool) -> int:
        """Warm-up adds rungs to the fewest only within `LADDER_BYTES`."""
        count = (self.rungs or FEWEST_RUNGS) if self.betas is None else len(self.betas) + 1
        return count * (SITE_BYTES if is_field else PARAMETER_BYTES)

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> TemperingState:
        home = self.rung(target, self.reference == "fitted")
        home.replica.takes_swaps = True
        home.start(target.replica, rng)
        if scan := self.companions(home.path.space.model):
            ladder = Ladder(home, scan.axis["beta"], rng)
        else:
            ladder, first = Ladder(home, (0.0, 1.0), rng), home.first_step()
            count = self.rungs or min(16, ladder.most, 4 + int(-math.log(first)))
            ladder.arrange(first * np.expm1(np.linspace(0, math.log1p(1 / first), count)))
        pairs = [(target.replica[name], home.replica[name]) for name in target.names]
        copies = home.path.copies
        has_energies = (
            scan is not None and 1 < copies == home.path.space.model.energies[scan.energy].node.size
        )
        return TemperingState(
            position=position,
            ladder=ladder,
            round=_new_round(ladder),
            energies=np.zeros(len(ladder.rungs) * copies * has_energies),
            to_chain=Copies(pairs),
            from_chain=Copies((inner, outer) for outer, inner in pairs),
            home=ladder.rungs.index(home) if scan else -1,
        )

    def kernel(self, target: Target, state: TemperingState) -> Kernel:
        return temper

    def warmup(self, target: Target) -> int:
        return max(1000, 2 * self.rung(target, self.reference == "fitted").sweep.warmup())

    def windows(self, target: Target, length: int) -> list[int]:
        inner = self.rung(target, self.reference == "fitted").sweep
        return [start + done for start, end in self._rounds(length) for done in inner.windows(end - start)]

    def adapt(
        self, targets: Sequence[Target], states: Sequence[TemperingState], done: int, length: int
    ) -> None:
        """Each round is a whole warm-up of the wrapped sampler. The ladder changes between rounds."""
        ladders = [state.ladder for state in states]
        for start, end in self._rounds(length):
            if start <= done <= end:
                for rungs in zip(*(ladder.rungs for ladder in ladders)):
                    plugin.adapt([rung.sweep for rung in rungs], done - start, end - start)
            if done == end < length:
                _fit_reference(states)
                betas = ladders[0].respaced(_rejection_rates([state.round for state in states]), self.rungs)
                for ladder in ladders:
                    ladder.arrange(betas)
            for state in states if done in (0, end) else ():
                directions, state.round = state.round.directions, _new_round(state.ladder)
                if done == length:  # The ladder has not changed, so the round trips under way still count.
                    state.round.directions = directions

    def _rounds(self, length: int) -> list[tuple[int, int]]:
        """Rounds that triple in length, and then a last that is half of the warm-up. A fixed ladder needs only one."""
        ends = [length // 2 // 3**k for k in range(4, -1, -1)] if self.betas is None else []
        return list(itertools.pairwise([0, *(end for end in ends if end >= 12), length]))

    def report(self, targets: Sequence[Target], states: Sequence[TemperingState]) -> dict[str, Any]:
        rounds, ladder = [state.round for state in states], states[0].ladder
        if not (steps := sum(own.steps for own in rounds)):
            return {}
        by_copy = np.sum([own.trips for own in rounds], 0)
        trips, proposals = int(by_copy.min()), steps * len(by_copy)
        rates = 1 - np.sum([own.rejections for own in rounds], 0) / proposals
        rates[0] -= sum(own.ruled_out for own in rounds) / proposals
        if trips < FEWEST_TRIPS and self.betas is None:
            slowest = " in the slowest copy" * (len(by_copy) > 1)
            warnings.warn(
                f"Tempering made only {trips} round trips between the reference and the posterior{slowest}, so neither "
                "the weights of the modes nor log Z can be trusted. Take more draws, or a larger thin=.",
                SamplingWarning,
                stacklevel=2,
            )
        found = {"round_trips": trips, "ladder": ladder.betas, "swap_rates": rates}
        found |= {"copy_round_trips": by_copy} if len(by_copy) > 1 else {}
        with warnings.catch_warnings():  # A sampler that is stuck on one rung is freed by the swaps.
            warnings.simplefilter("ignore", SamplingWarning)
            inner = plugin.reports([state.ladder.home.sweep for state in states])
        if paths := [report["path"] for report in inner if "path" in report]:
            found["path"] = "; ".join(paths)
        path, home, betas = ladder.home.path, states[0].home, ladder.betas.tolist()
        absolute = 0 in betas and path.log_z_at_zero is not None
        usable = (rates * steps / 2 >= FEWEST_SWAPS) | (self.betas is None)
        log_z, errors = _log_z(rounds, betas.index(0) if absolute else home, usable)
        if absolute:
            log_z += path.log_z_at_zero
            found |= path.constants(float(log_z[home]), float(errors[home]))
        return found if self.betas is None else found | {"ladder_log_z": log_z, "ladder_log_z_error": errors}


def _new_round(ladder: Ladder) -> RoundStatistics:
    count, home, copies = len(ladder.rungs), ladder.home, ladder.home.path.copies
    return RoundStatistics(
        betas=ladder.betas,
        log_ratios=np.zeros(count * copies),
        moved=np.ones(count, bool),
        directions=np.full(count * copies, UNSEEN),
        trips=np.zeros(copies, np.int64),
        rejections=np.zeros(count - 1),
        moments=np.zeros((2, home.replica.reals.size * bool(home.path.fitted))),
        bridges=LogSums(2 * (count - 1) * copies),
    )


def _rejection_rates(rounds: Sequence[RoundStatistics]) -> Array:
    proposals = np.full(len(rounds[0].rejections), sum(own.steps * len(own.trips) for own in rounds))
    proposals[0] -= sum(own.ruled_out for own in rounds)  # These swaps fail however close the rungs are.
    return np.asarray(sum(own.rejections for own in rounds) / np.maximum(proposals, 1))


def _fit_reference(states: Sequence[TemperingState]) -> None:
    """Centre the fitted reference on the draws of all chains. It never narrows, so that it can still find new modes."""
    home = states[0].ladder.home
    means, squares = np.stack([state.round.moments for state in states], 1)
    spread = np.sqrt(squares.mean(0) / max(states[0].round.steps, 1) + means.var(0))
    for name, (_, scale) in home.reference().items():
        centre, width = (x[home.replica.slices[name]].reshape(scale.shape) for x in (means.mean(0), spread))
        width = np.maximum(width, scale)
        for rung in (rung for state in states for rung in state.ladder.rungs):
            location, own_scale = rung.reference()[name]
            location[...], own_scale[...] = centre, width


def _log_z(rounds: Sequence[RoundStatistics], origin: int, usable: Array) -> tuple[Array, Array]:
    """Each rung's log Z less that of the rung `origin`, and its error from batch means.

    Each ratio of neighbours is a geometric bridge (Meng and Wong, 1996), and is NaN if that pair is not `usable`.
    """
    sums = np.concatenate([own.bridges.used for own in rounds])
    totals = np.logaddexp.reduce(sums)
    totals[~(np.isfinite(totals) & np.repeat(usable, len(totals) // len(usable)) & (len(sums) > 1))] = (
        math.nan
    )
    rows = np.vstack([totals, np.exp(sums - totals)])  # The estimate, and then each batch's influence on it.
    steps = (rows[:, ::2] - rows[:, 1::2]).reshape(len(rows), len(usable), -1).sum(2)  # Over the copies.
    summed = np.zeros((len(rows), len(usable) + 1))
    summed[:, origin + 1 :] = steps[:, origin:].cumsum(1)
    summed[:, :origin] = -steps[:, :origin][:, ::-1].cumsum(1)[:, ::-1]
    return summed[0], standard_error(summed[1:])


@jit
def _add_to_bridges(seen: RoundStatistics) -> None:
    sums, log_ratios, betas = seen.bridges.logs[next_iteration(seen.bridges)], seen.log_ratios, seen.betas
    copies = seen.trips.size
    for k in range(len(betas) - 1):
        half = (betas[k + 1] - betas[k]) / 2
        for hot in range(k * copies, (k + 1) * copies):
            sums[2 * hot] = log_add(sums[2 * hot], half * log_ratios[hot])
            sums[2 * hot + 1] = log_add(sums[2 * hot + 1], -half * log_ratios[hot + copies])


@jit
def _swap_neighbours(state: TemperingState, rng: Stream) -> None:
    """Even and odd pairs take turns, so that a point keeps its direction until a swap is rejected."""
    rungs, seen, total = state.ladder.rungs, state.round, 0.0
    betas, log_ratios, directions, last = seen.betas, seen.log_ratios, seen.directions, len(rungs) - 1
    copies, energies = seen.trips.size, state.energies
    for i in range(energies.size):
        energies[i] = -log_ratios[i]
    for k in range(last):
        for copy in range(copies):
            hot, cold = k * copies + copy, (k + 1) * copies + copy
            possible = log_ratios[hot] > -math.inf
            change = (
                (betas[k + 1] - betas[k]) * (log_ratios[hot] - log_ratios[cold]) if possible else -math.inf
            )
            if k % 2 == state.parity:
                accepted, probability = plugin.metropolis(change, rng)
            else:
                accepted, probability = False, plugin.acceptance_probability(change)
            total += probability
            seen.rejections[k] += (1 - probability) * possible
            if accepted:
                swap_copy(rungs[k], rungs[k + 1], copy)
                seen.moved[k] = seen.moved[k + 1] = True
                directions[hot], directions[cold] = directions[cold], directions[hot]
                if energies.size:
                    energies[hot], energies[cold] = energies[cold], energies[hot]
    state.trips = seen.steps + 1  # No copy can have made more.
    for copy in range(copies):
        seen.trips[copy] += directions[copy] == WARMING
        state.trips, directions[copy] = min(state.trips, seen.trips[copy]), COOLING
        if directions[last * copies + copy] == COOLING:
            directions[last * copies + copy] = WARMING
    state.parity, state.swap_rate = 1 - state.parity, total / (last * copies)


def temper(state: TemperingState, target: Target, rng: Stream) -> int:
    rungs, seen = state.ladder.rungs, state.round
    home, moments, copies = state.ladder.home, seen.moments, seen.trips.size
    if target.changed:
        plugin.copy_all(state.from_chain)
        seen.moved[state.home] = True
    for k in range(len(rungs)):
        if plugin.stopped(target):
            return OK
        if plugin.advance(rungs[k].sweep, rng, target.tune, seen.moved[k]) != OK:
            return 0
        copy_log_ratios(rungs[k], seen.log_ratios[k * copies :])
        seen.moved[k] = False
    state.diverging = plugin.diverged(home.sweep)
    for copy in range(copies):
        seen.ruled_out += seen.log_ratios[copy] == -math.inf
    _add_to_bridges(seen)
    _swap_neighbours(state, rng)
    seen.steps += 1
    for i in range(moments.shape[1] if target.tune else 0):  # Welford's update.
        change = home.reals[i] - moments[0, i]
        moments[0, i] += change / seen.steps
        moments[1, i] += change * (home.reals[i] - moments[0, i])
    plugin.copy_all(state.to_chain)
    return OK
