"""The exchange algorithm (Murray, Ghahramani and MacKay, 2006), for variables on which a field's Z depends.

A proposal comes with an auxiliary field, drawn from the field's own law at the proposed values. The ratio
of that field's weights under the old and the new values takes the place of the ratio of the two Z. The
auxiliary field comes from a Markov chain that starts at the current field, as in double Metropolis-Hastings
(Liang, 2010). That is exact only if the chain forgets its start, so pilot runs measure how long it must be.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Kernel, Record, Sampler, Stream, Target, copy_all, inline
from ppl.plugin.auxiliary import Auxiliary
from ppl.plugin.chains import Chain, Pilot, Plan, plan, spread_out
from ppl.plugin.lowlevel import invoke, new_stream
from ppl.samplers.adaptation.directions import Directions, displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.jumps import Regions
from ppl.samplers.discrete.field import FieldSampler
from ppl.samplers.settings import require_count

TARGET_ACCEPT = 0.35
FEWEST_PROPOSALS = 3
"""In an iteration. With fewer, a single parameter mixes more slowly than the hidden field that it depends on."""
FIRST_SWEEPS, FEWEST_SWEEPS = 16, 8
SHORTEST_WARMUP = 20
AUTOCORRELATION_TIMES = 3
"""How long the auxiliary chain runs, in integrated autocorrelation times. In each such time its correlation with its
start falls by a factor of e^2, so about e^-6 is left. The posterior's variance is too large by that share."""
RESTARTS = 16
"""Pilot runs from the current field. The error of their mean is a quarter of a standard deviation."""
PILOTS = 7
"""At how many of the values that the chains visited the sweeps are measured."""
RESERVOIR = 128
NEGLIGIBLE, NOTICEABLE = 0.005, 0.02
"""Shares of the draws. A region with less than the first gets no pilot run. If more than the second lie outside the
range that the pilots covered, further pilots check them after the run."""


class ExchangeState(Record):
    position: Array
    previous: Array
    proposal: Array
    is_integer: Array
    regions: Regions[Directions]
    auxiliary: Auxiliary
    auxiliary_sweeps: int
    pilot_stream: Array
    reservoir: Array
    """A uniform sample of the positions of the last `seen` iterations (Vitter, 1985). It steers no draw."""
    seen: int = 0
    measured: Array
    """The range of each element that the last pilot runs covered, as rows (low, high)."""
    acceptance_rate: float = 0.0

    def visited(self) -> Array:
        return np.vstack([self.reservoir[: self.seen], self.position])


@dataclass(frozen=True)
class Exchange(Sampler):
    """Random-walk moves, along each of the block's directions in turn.

    The auxiliary field starts at the current one and takes `sweeps` steps of the default field sampler.
    By default warm-up measures how many it needs, and refuses if that is more than `max_sweeps`.
    """

    sweeps: int | None = None
    max_sweeps: int = 1000

    handles = frozenset({"continuous", "finite", "integer"})
    needs = frozenset({"log_density", "normaliser"})
    provides = frozenset({"valid_position"})
    stats = {"acceptance_rate": float}

    def __post_init__(self) -> None:
        require_count(self, "max_sweeps")
        if self.sweeps is not None:
            require_count(self, "sweeps")

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> ExchangeState:
        is_integer = np.zeros(target.dim, bool)
        for part in target.parts:
            is_integer[part.slice] = part.kind != "continuous"
        return ExchangeState(
            position=position,
            previous=position.copy(),
            proposal=position.copy(),
            is_integer=is_integer,
            regions=new_directions(Directions, target, turning=not is_integer.any()),
            auxiliary=Auxiliary(target, FieldSampler(cluster=True), rng),
            auxiliary_sweeps=int(self.sweeps or min(FIRST_SWEEPS, self.max_sweeps)),
            pilot_stream=new_stream(np.random.SeedSequence(rng.integers(2**63, size=2).tolist())),
            reservoir=np.zeros((0 if self.sweeps else RESERVOIR, target.dim)),
            measured=np.zeros((2, target.dim)),
        )

    def kernel(self, target: Target, state: ExchangeState) -> Kernel:
        return exchange

    def warmup(self, target: Target) -> int:
        return 400

    def windows(self, target: Target, length: int) -> list[int]:
        return [*turning_points(length * 3 // 4), length // 2]

    def adapt(
        self, targets: Sequence[Target], states: Sequence[ExchangeState], done: int, length: int
    ) -> None:
        if self.sweeps is None and length < SHORTEST_WARMUP:
            raise ValueError(
                f"Exchange needs a warm-up of at least {SHORTEST_WARMUP} iterations, to learn how long the "
                f"auxiliary field for {targets[0].names[0]!r} must run. Or set that with Exchange(sweeps=)."
            )
        ends = turning_points(length * 3 // 4)
        if ends and done in (0, *ends):
            turn([state.regions for state in states], ends, done)
        if self.sweeps is not None or done not in (length // 2, length):
            return
        if done < length:
            # Halfway the chains may still be far out, where slow mixing is no reason to refuse.
            most = min(self.max_sweeps, 4 * FIRST_SWEEPS)
            needed, _ = _most_needed(targets, states, [state.position[None] for state in states], 2, most)
            needed = min(needed, most)
        else:
            visited = [state.visited() for state in states]
            needed, where = _most_needed(targets, states, visited, PILOTS, self.max_sweeps)
            if needed > self.max_sweeps:
                raise ValueError(
                    f"Exchange cannot account for Z: {where} does not forget its start within {self.max_sweeps} "
                    "sweeps, so the posterior would be wrong. Give a prior that keeps away from such values, "
                    "or allow more with Exchange(max_sweeps=)."
                )
            # With fewer sweeps than so far, the chains could get to values that these pilots have not seen.
            needed = max(needed, states[0].auxiliary_sweeps)
            for state in states:
                state.measured[:] = np.quantile(np.vstack(visited), (NEGLIGIBLE, 1 - NEGLIGIBLE), axis=0)
        for state in states:
            state.auxiliary_sweeps, state.seen = int(min(max(needed, FEWEST_SWEEPS), self.max_sweeps)), 0

    def report(self, targets: Sequence[Target], states: Sequence[ExchangeState]) -> Mapping[str, Any]:
        if self.sweeps is None:
            self._check_kept_draws(targets, states)
        paths = [report["path"] for report in plugin.reports([states[0].auxiliary.sweep])]
        return {"auxiliary_sweeps": states[0].auxiliary_sweeps, "auxiliary_path": "; ".join(paths)}

    def _check_kept_draws(self, targets: Sequence[Target], states: Sequence[ExchangeState]) -> None:
        """Warn if the kept draws went where warm-up did not, and had too few sweeps there.

        Too few sweeps flatten the likelihood, so the chains visit such values too often rather than too seldom.
        """
        visited, (low, high) = [state.visited() for state in states], states[0].measured
        beyond = [np.hstack([points < low, points > high]) for points in visited]
        if np.vstack(beyond).mean(0).max() < NOTICEABLE:
            return
        outside = [points[flags.any(1)] for points, flags in zip(visited, beyond)]
        share, used = sum(map(len, outside)) / sum(map(len, visited)), states[0].auxiliary_sweeps
        needed, where = _most_needed(targets, states, outside, 3, self.max_sweeps, share)
        if needed > 2 * used:  # Otherwise the correlation left is at most e^-3, within the pilots' own error.
            count = f"about {needed:.0f}" if needed <= self.max_sweeps else f"over {self.max_sweeps}"
            warnings.warn(
                f"The posterior may be wrong: {share:.0%} of the draws lie beyond those of the warm-up, and "
                f"{where} needs {count} sweeps to forget its start, where Exchange made {used}. Give a longer "
                "warmup=, more with Exchange(sweeps=), or a prior that keeps away from such values.",
                SamplingWarning,
                stacklevel=2,
            )


def _most_needed(
    targets: Sequence[Target],
    states: Sequence[ExchangeState],
    visited: Sequence[Array],
    pilots: int,
    most: int,
    share: float = 1.0,
) -> tuple[float, str]:
    """The most sweeps that pilots among each chain's `visited` positions call for, and a phrase for where.

    The positions stand for this `share` of the draws.
    """
    points, owners = np.vstack(visited), np.repeat(range(len(visited)), list(map(len, visited)))
    worst, at = 0.0, 0
    for row, own_share in spread_out(points, pilots).items():
        if share * own_share >= NEGLIGIBLE and worst <= most:
            needed = _sweeps_needed(targets[owners[row]], states[owners[row]], points[row], most)
            worst, at = max((worst, at), (needed, row))
    values = targets[owners[at]].constrain(points[at])
    shown = ", ".join(
        f"{name} = {np.array2string(x, precision=3, threshold=6)}" for name, x in values.items()
    )
    return worst, f"at {shown}, the law of {', '.join(map(repr, states[0].auxiliary.names))} alone"


def _sweeps_needed(target: Target, state: ExchangeState, point: Array, most: int) -> float:
    """How long the auxiliary field takes to forget the current one at a position; infinite if it is not seen to."""
    pilot = _pilot_at(target, state, point)
    current = pilot.current()
    noise = pilot.noise()
    noise = current.copy() if noise is None else noise
    longest = 32 * max(most / AUTOCORRELATION_TIMES, 8)
    if (found := pilot.equilibrate([current.copy(), pilot.ordered(noise), noise], longest)) is None:
        return math.inf
    # Real data are not a typical draw of the law, so runs from them can take much longer to reach equilibrium.
    for series in pilot.runs([current.copy() for _ in range(RESTARTS)], most):
        settled = _settling_time((series - found.mean) / found.sd)
        if series.shape[1] >= 2 * max(settled, found.time):
            return settled + max(settled, math.ceil(AUTOCORRELATION_TIMES * found.time))
    return math.inf


def _settling_time(offsets: Array) -> int:
    """The sweeps until the mean over runs of (run, sweep, statistic) is within 1 of zero, and stays there.

    "Stays" leaves out the farthest run at each sweep, since even in equilibrium one run may make a rare excursion.
    """
    total, farthest = offsets.sum(0), np.take_along_axis(offsets, np.abs(offsets).argmax(0)[None], 0)[0]
    start = np.flatnonzero((np.abs(total - farthest) > len(offsets) - 1).any(1)).max(initial=-1) + 1
    within = (np.abs(total[start:]) <= len(offsets)).all(1)
    return int(start + np.append(within, True).argmax())


def _pilot_at(target: Target, state: ExchangeState, point: Array) -> Pilot:
    """Its statistics are the auxiliary field's part in the log acceptance ratio of a move along each direction."""
    auxiliary, (region,), own = state.auxiliary, state.regions.all, state.position.copy()
    steps = region.directions if region.directions.size else np.eye(target.dim)
    steps = np.where(state.is_integer, steps, steps * region.spreads[:, None])
    steps *= np.where([[target.log_density(point + step) > -np.inf] for step in steps], 1, -1)
    weights, actions = np.zeros(len(steps) + 1), []
    try:
        for k, moved in enumerate([*point + steps, point]):  # The point comes last, for the next sweep.
            state.position[:] = moved
            auxiliary.follow()
            actions += [plan.load(auxiliary.parameters).at(auxiliary.parameters.copy())]
            actions += [plan.value(auxiliary.log_density).at(weights[k:])]
    finally:
        state.position[:] = own
    chain, store = Chain(auxiliary.sweep, state.pilot_stream), plan.copy(weights)
    recording = Plan(after=[*actions, store])

    def trace(_: int, count: int) -> Array:
        store.along(rows := np.zeros((count, len(weights))))
        chain.run(count, recording, changed=True)
        return rows[:, :-1] - rows[:, -1:]

    return Pilot([chain], trace, auxiliary.log_density, np.random.default_rng(state.pilot_stream))


@inline
def _weight_at(auxiliary: Auxiliary, position: Array, point: Array) -> float:
    """Move the block to a point, and return the auxiliary field's log-weight there."""
    for i in range(position.size):
        position[i] = point[i]
    invoke(auxiliary.read_parameters, 0, auxiliary.parameters)
    return invoke(auxiliary.density, 0, 0)


def exchange(state: ExchangeState, target: Target, rng: Stream) -> int:
    auxiliary, position, previous, proposal = state.auxiliary, state.position, state.previous, state.proposal
    current, state.acceptance_rate = plugin.log_density(target, position), 0.0
    region, proposals = state.regions.all[0], max(target.dim, FEWEST_PROPOSALS)
    for attempt in range(proposals):
        direction = attempt % target.dim
        for i in range(target.dim):
            previous[i] = proposal[i] = position[i]
        distance = region.spreads[direction] * plugin.normal(rng)
        if state.is_integer[direction]:
            distance = np.trunc(distance) + math.copysign(1.0, distance)
        displace(region, position, direction, distance, proposal)
        proposed, log_ratio = plugin.log_density(target, proposal), -math.inf
        if proposed > -math.inf:
            copy_all(auxiliary.fields)
            _weight_at(auxiliary, position, proposal)
            for sweep in range(state.auxiliary_sweeps):
                if plugin.stopped(target):
                    return OK
                if plugin.advance(auxiliary.sweep, rng, False, sweep == 0) != OK:
                    return 0
            log_ratio = proposed - current - invoke(auxiliary.density, 0, 0)
            log_ratio += _weight_at(auxiliary, position, previous)
        accepted, rate = plugin.metropolis(log_ratio, rng)
        if accepted:
            current = proposed
            for i in range(target.dim):
                position[i] = proposal[i]
        state.acceptance_rate += rate / proposals
        if target.tune:  # A Robbins-Monro step.
            learning_rate = 1 / math.sqrt(1 + region.sweeps / 2)
            region.spreads[direction] *= math.exp(learning_rate * (rate - TARGET_ACCEPT))
    if target.tune:
        region.sweeps += 1
        # The log-density is unknown without Z, so the history records 0 for it.
        remember(state.regions.history, position, 0, 0.0, 0)
    row = state.seen if state.seen < RESERVOIR else int(plugin.uniform(state.pilot_stream) * (state.seen + 1))
    if row < len(state.reservoir):
        for i in range(target.dim):
            state.reservoir[row, i] = position[i]
    state.seen += 1
    return OK
