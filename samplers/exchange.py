"""The exchange algorithm (Murray, Ghahramani and MacKay, 2006), for variables on which a field's Z depends.

A proposal comes with an auxiliary field, drawn from the field's own law at the proposed values. The ratio
of that field's weights under the old and the new values takes the place of the ratio of the two Z.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import ess
from ppl.plugin import OK, Array, Kernel, Sampler, State, Stream, Target, copy_all, inline
from ppl.plugin.auxiliary import Auxiliary
from ppl.plugin.chains import Chain, Plan, plan
from ppl.plugin.lowlevel import invoke, new_stream
from ppl.samplers.adaptation.directions import Directions, displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.discrete.field import FieldSampler

TARGET_ACCEPT = 0.35
FEWEST_PROPOSALS = 3
"""In an iteration. With fewer, a single parameter lags behind the hidden field that it follows."""
FIRST_SWEEPS, FEWEST_SWEEPS = 16, 8
SHORTEST_WARMUP = 20
MEMORIES = 3
"""Sweeps for each unit of the autocorrelation time. That is twice the time in which a memory falls by e, so
about e^-6 of the start remains, and the posterior's variance is too large by that share."""
PILOT_TIMES = 16
"""How many autocorrelation times the second half of a pilot run must span."""
SHORTEST_PILOT = 128
"""Sweeps in that half. The mean of fewer strays so far that good runs may never seem to settle on it."""
RESTARTS = 16
"""Pilot runs from the current field. Their mean then strays by a quarter of a standard deviation."""
PART = 32
"""Pilot sweeps between returns to Python, which sees Ctrl-C only then."""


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
        for name, value in (
            ("sweeps", 1 if self.sweeps is None else self.sweeps),
            ("max_sweeps", self.max_sweeps),
        ):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
                raise ValueError(f"Exchange's {name} must be a whole number of at least 1, not {value!r}.")

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        auxiliary = Auxiliary(target, FieldSampler(cluster=True), rng)
        whole = np.zeros(target.dim, bool)
        for part in target.parts:
            whole[part.slice] = part.kind != "continuous"
        return dict(
            regions=new_directions(Directions, target, turning=not whole.any()),
            position=position,
            previous=position.copy(),
            proposal=position.copy(),
            whole=whole,
            auxiliary={
                name: getattr(auxiliary, name) for name in ("sweep", "density", "parameters", "fields")
            },
            auxiliary_sweeps=int(self.sweeps or min(FIRST_SWEEPS, self.max_sweeps)),
            pilot_stream=new_stream(np.random.SeedSequence(rng.integers(2**63, size=2).tolist())),
        )

    def kernel(self, target: Target, state: State) -> Kernel:
        return exchange

    def warmup(self, target: Target) -> int:
        return 400

    def windows(self, target: Target, length: int) -> list[int]:
        return [*turning_points(length * 3 // 4), length // 2]

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        if self.sweeps is None and length < SHORTEST_WARMUP:
            raise ValueError(
                f"Exchange needs a warm-up of at least {SHORTEST_WARMUP} iterations, to learn how long the "
                f"auxiliary field for {targets[0].names[0]!r} must run. Or set that with Exchange(sweeps=)."
            )
        ends = turning_points(length * 3 // 4)
        if ends and done in (0, *ends):
            turn([state["regions"] for state in states], ends, done)
        if self.sweeps is None and done in (length // 2, length):
            # Halfway the chains may still be far out, where slow mixing is no reason to refuse.
            most = self.max_sweeps if done == length else min(self.max_sweeps, 4 * FIRST_SWEEPS)
            needed = [_sweeps_needed(target, state, most) for target, state in zip(targets, states)]
            if done == length and max(needed) > most:
                raise ValueError(_refusal(targets[needed.index(max(needed))], states[0], most))
            earlier = states[0]["auxiliary_sweeps"] if done == length else 0
            for state in states:
                state["auxiliary_sweeps"] = min(max(*needed, earlier, FEWEST_SWEEPS), most)

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        paths = [report["path"] for report in plugin.reports([states[0]["auxiliary"]["sweep"]])]
        return {"auxiliary_sweeps": states[0]["auxiliary_sweeps"], "auxiliary_path": "; ".join(paths)}


def _refusal(target: Target, state: State, most: int) -> str:
    values = target.constrain(target.position)
    at = ", ".join(f"{name} = {np.array2string(x, precision=3, threshold=6)}" for name, x in values.items())
    fields = ", ".join(repr(own.names[0]) for own in state["auxiliary"]["sweep"].targets)
    return (
        f"Exchange cannot account for Z: at {at}, the law of {fields} alone does not forget its start within "
        f"{most} sweeps, so the posterior would be wrong. Give a prior that keeps away from such values, or "
        "allow more with Exchange(max_sweeps=)."
    )


def _sweeps_needed(target: Target, state: State, most: int) -> int:
    """How long the auxiliary field takes to forget the current one; more than `most` if it is not seen to."""
    pilot = _Pilot(target, state)
    order, noise = pilot.extremes()
    # Runs from the current field, order and noise must come to agree: one run would not show that it is stuck.
    for series in pilot.runs([pilot.current, order, noise], PILOT_TIMES * max(2 * most / MEMORIES, 16)):
        late = series[:, series.shape[1] // 2 :]
        with np.errstate(invalid="ignore"):  # A statistic that is constant but for rounding tells nothing.
            varies = np.ptp(late, axis=(0, 1)) > 1e-9 * np.maximum(np.abs(late).max((0, 1)), 1)
        late = late[..., varies]
        time = np.nanmax(len(late) * late.shape[1] / ess(late, "mean"), initial=1)
        trapped = noise is pilot.current and not varies.any()  # By a constraint that no move gets round.
        if late.shape[1] >= max(PILOT_TIMES * time, SHORTEST_PILOT) and not trapped:
            break
    else:
        return most + 1
    # A real picture is no typical draw. Runs from it swing far out before they settle, on a time of their own.
    for series in pilot.runs([pilot.current] * RESTARTS, most):
        away = np.abs(series[..., varies].mean(0) - late.mean((0, 1))) > late.std((0, 1))
        settled = int(np.flatnonzero(away.any(1)).max(initial=-1)) + 1
        if series.shape[1] >= 2 * max(settled, time):
            return settled + max(settled, math.ceil(MEMORIES * time))
    return most + 1


class _Pilot:
    """Runs of the auxiliary field at a chain's values, that record what a move in each direction would weigh."""

    def __init__(self, target: Target, state: State) -> None:
        self.state, self.auxiliary, position = state, state["auxiliary"], target.position
        (region,) = state["regions"].all
        steps = region.directions if region.directions.size else np.eye(target.dim)
        steps = np.where(state["whole"], steps, steps * region.spreads[:, None])
        steps *= np.where([[target.log_density(position + step) > -np.inf] for step in steps], 1, -1)
        self.points = np.vstack([position + steps, position])
        self.auxiliary["parameters"]()
        self.auxiliary["fields"]()
        self.codes: Array = self.auxiliary["sweep"].replica.codes
        self.current = self.codes.copy()

    def extremes(self) -> Iterator[Array]:
        """One value everywhere, and noise; or the current field in place of either that is forbidden."""
        rng = np.random.default_rng(self.state["pilot_stream"])
        for noisy in (False, True):
            for own in self.auxiliary["sweep"].targets:
                own.position[:] = rng.integers(own.parts[0].bounds[1] + 1, size=own.dim) if noisy else 0
            yield self.codes.copy() if self.auxiliary["density"]() > -np.inf else self.current

    def runs(self, starts: Sequence[Array], longest: float) -> Iterator[Array]:
        """The runs so far, as (run, step, direction). They double in length until they reach `longest`."""
        fields, series = [start.copy() for start in starts], np.zeros((len(starts), 0, self.points.shape[1]))
        chain, position = Chain(self.auxiliary["sweep"], self.state["pilot_stream"]), self.state["position"]
        while series.shape[1] < longest:
            new = np.zeros((len(fields), max(series.shape[1], PART), series.shape[2]))
            for field, rows in zip(fields, new):
                self.codes[:] = field
                recording = _Recording(
                    density=self.auxiliary["density"],
                    parameters=self.auxiliary["parameters"],
                    position=position,
                    points=self.points,
                    rows=rows,
                )
                recorded = Plan(after=[plan.hook(_record, recording)])
                for _ in range(len(rows) // PART):
                    chain.run(PART, recorded, changed=True)
                field[:] = self.codes
            yield (series := np.concatenate([series, new], axis=1))


@inline
def _weight_at(density: plugin.Handle, parameters: plugin.Copies, position: Array, point: Array) -> float:
    """Move the block to a point, and return the auxiliary field's log-weight there."""
    for i in range(position.size):
        position[i] = point[i]
    copy_all(parameters)
    return invoke(density, 0, 0)


class _Recording(plugin.Record):
    density: plugin.Handle
    parameters: plugin.Copies
    position: Array
    points: Array
    rows: Array
    step: int = 0


def _record(own: _Recording) -> int:
    """The last of the points is the block's own value."""
    here = invoke(own.density, 0, 0)
    for k in range(len(own.points)):
        own.rows[own.step, k] = _weight_at(own.density, own.parameters, own.position, own.points[k]) - here
    own.step += 1
    return OK


def exchange(state: Any, target: Any, rng: Stream) -> int:
    auxiliary, position, previous, proposal = state.auxiliary, state.position, state.previous, state.proposal
    current, state.acceptance_rate = plugin.log_density(target, position), 0.0
    region, proposals = state.regions.all[0], max(target.dim, FEWEST_PROPOSALS)
    for attempt in range(proposals):
        direction = attempt % target.dim
        for i in range(target.dim):
            previous[i] = proposal[i] = position[i]
        distance = region.spreads[direction] * plugin.normal(rng)
        if state.whole[direction]:
            distance = np.trunc(distance) + math.copysign(1.0, distance)
        displace(region, position, direction, distance, proposal)
        proposed, change = plugin.log_density(target, proposal), -math.inf
        if proposed > -math.inf:
            copy_all(auxiliary.fields)
            _weight_at(auxiliary.density, auxiliary.parameters, position, proposal)
            for sweep in range(state.auxiliary_sweeps):
                if plugin.stopped(target):
                    return OK
                if plugin.advance(auxiliary.sweep, rng, False, sweep == 0) != OK:
                    return 0
            change = proposed - current - invoke(auxiliary.density, 0, 0)
            change += _weight_at(auxiliary.density, auxiliary.parameters, position, previous)
        accepted, rate = plugin.metropolis(change, rng)
        if accepted:
            current = proposed
            for i in range(target.dim):
                position[i] = proposal[i]
        state.acceptance_rate += rate / proposals
        if target.tune:
            gain = 1 / math.sqrt(1 + region.sweeps / 2)
            region.spreads[direction] *= math.exp(gain * (rate - TARGET_ACCEPT))
    if target.tune:
        region.sweeps += 1
        # Without Z the chains cannot be ranked, so all are given the same log-density.
        remember(state.regions.history, position, 0, 0.0, 0)
    return OK
