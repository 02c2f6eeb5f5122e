"""`anneal`: simulated annealing with restarts, keeping the best state seen."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.engine.assignment import Assigned, assign, space_for
from ppl.engine.initialize import find_start
from ppl.engine.kernel import OK
from ppl.engine.registry import builtin
from ppl.engine.sampler import Sampler, SamplerSpec
from ppl.engine.sweep import adapt
from ppl.expressions.graph.data import as_array
from ppl.lowering.space import kind_of
from ppl.modeling.joint import Model
from ppl.native.jit import entry
from ppl.native.memory import Array, address, address_of, call, pointer
from ppl.native.random import new_stream
from ppl.plugin.tempering import Path, Rung, advance_rung, path_of, require_completed, save_point
from ppl.runner.job import checked_count, checked_model, checked_seed
from ppl.workflow.optimization.modes import Mode, Point, best_of, scorer
from ppl.workflow.predictive.batches import child, in_threads

SWEEPS, RESTARTS = 1000, 8
PROBES = 128
MOST_SLICED = 32
"""A slice steps over valleys at which a trajectory turns back, but costs an evaluation for each number."""
STAGE = 100
"""A sampler of continuous variables is tuned again in each stage of this many sweeps."""


def anneal(
    model: Model,
    sampler: SamplerSpec = None,
    *,
    schedule: Any = None,
    sweeps: int | None = None,
    restarts: int | None = None,
    cores: int | None = None,
    init: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Mode:
    """Search for the maximum of `model.log_density` by sampling ever higher powers of the density.

    `schedule` gives those powers: one for each sweep, or some that are spread over `sweeps` and joined
    geometrically, such as (hot, cold). By default it follows the scale of the model's own energy.
    """
    checked_model(model, "anneal").require_constant_normaliser("anneal")
    for name, count in (("sweeps", sweeps), ("restarts", restarts), ("cores", cores)):
        if count is not None:
            checked_count(count, name)
    restarts, root = restarts or RESTARTS, np.random.SeedSequence(checked_seed(seed))
    given = model.given({} if init is None else init, "init")
    powers = None if schedule is None else _given_schedule(schedule, sweeps)
    first = _first_lane(model, sampler, given, child(root, 0))
    powers = first.own_schedule(sweeps or SWEEPS) if powers is None else powers
    # Starting a sampler costs as much as hundreds of sweeps, so short restarts share one. Which of them do
    # depends on the job alone, and never on the cores.
    lanes = min(restarts, max(4, restarts * len(powers) // 20_000))

    def run(k: int, control: Array) -> list[Mode]:
        lane = first if k == 0 else _Lane(first.path, first.assigned, given, child(root, k))
        return [lane.restart(powers, control) for _ in range(k, restarts, lanes) if not control[0]]

    found = in_threads(run, lanes, cores)
    return best_of([found[k % lanes][k // lanes] for k in range(restarts)])


def _given_schedule(schedule: Any, sweeps: int | None) -> Array:
    knots = np.atleast_1d(as_array(schedule, "schedule")).astype(float)
    if knots.ndim > 1 or not knots.size or not (np.isfinite(knots) & (knots > 0)).all():
        raise ValueError(
            f"schedule must be a list of inverse temperatures, each positive and finite, but is {knots}."
        )
    places = np.linspace(0, len(knots) - 1, sweeps or (len(knots) if len(knots) > 2 else SWEEPS))
    return np.exp(np.interp(places, np.arange(len(knots)), np.log(knots)))


def _first_lane(
    model: Model, sampler: SamplerSpec, given: Mapping[str, Array], seed: np.random.SeedSequence
) -> "_Lane":
    def lane(spec: SamplerSpec) -> _Lane:
        assigned = assign(model, spec)
        return _Lane(path_of(space_for(model, assigned), annealed=True), assigned, given, seed)

    if sampler is not None:
        return lane(sampler)
    fields, continuous = (
        tuple(name for name in model.latents if kind_of(model.variables[name]) == kind)
        for kind in ("field", "continuous")
    )
    few = 0 < sum(model.variables[name].node.size for name in continuous) <= MOST_SLICED
    spec: dict[Any, Sampler] = {continuous: builtin("slice")} if few else {}
    try:  # Single sites are the cheapest move, and cluster moves gain nothing in a glass.
        return lane(spec | dict.fromkeys(fields, builtin("single-site")))
    except ValueError:  # They cannot keep a fixed total. Any other fault comes up again.
        return lane(spec)


class _Lane:
    """A sampler that makes some of the restarts, one after another."""

    def __init__(
        self,
        path: Path,
        assigned: Sequence[Assigned],
        given: Mapping[str, Array],
        seed: np.random.SeedSequence,
    ) -> None:
        self.path, self.assigned, self.given = path, assigned, given
        self.rng, self.stream = np.random.default_rng(child(seed, 0)), new_stream(child(seed, 1))
        self.rung, self.point = Rung(path, assigned), Point(path.space)
        self.score = scorer(self.rung.replica)
        find_start(self.point.replica, given, self.rng, self.point.score)
        self.rung.start(self.point.replica, self.rng)
        self.best = np.zeros(self.rung.point_size, np.uint8)
        block, *others = self.rung.sweep.blocks
        # Where the whole density is raised to the power, a sampler's own account of its gain saves evaluating it.
        counted = not others and not self.rung.replica.reals.size and block.compiled and "gain" in block.state
        self.gain = address_of(block.state.cell("gain")) if counted else 0

    def own_schedule(self, sweeps: int) -> Array:
        """From where single changes are mostly accepted to where none that loses is; then a short quench."""
        ranges = []
        if len(self.point.moving) < len(self.path.space.raw):
            typical, small = self.path.density.cached("changes", self._changes)
            ranges.append((2 / typical, max(24 / typical, 5 / small)))
        if self.point.moving:
            ranges.append((self.path.first_step(self.assigned), 30.0))
        hot, cold = min(low for low, _ in ranges), max(high for _, high in ranges)
        quench = max(1, sweeps // 30)
        return np.append(
            np.geomspace(hot, cold, sweeps - quench), np.geomspace(100 * cold, cold, quench + 1)[-2::-1]
        )

    def _changes(self) -> tuple[float, float]:
        """The rms and the lower quartile of the log-density's change with one value, at random states."""
        point, rng = Point(self.path.space), np.random.default_rng(0)
        names = [name for name in point.model.latents if name not in point.moving]
        sizes = np.array([point.replica[name].size for name in names])
        changes: list[float] = []
        for _ in range(4):
            try:
                find_start(point.replica, {}, rng, point.score)
            except ValueError:  # Only the user's own start is known to be allowed.
                find_start(point.replica, self.given, rng, point.score)
            before = point.score()
            for k in rng.choice(len(names), PROBES // 4, p=sizes / sizes.sum()):
                changes.append(_probe(point, names[k], rng) - before)
        felt = np.array([abs(change) for change in changes if np.isfinite(change)])
        if not felt.any():
            return 1.0, 1.0
        typical = math.sqrt(felt @ felt / len(felt))
        return typical, float(np.quantile(felt[felt > 1e-9 * typical], 0.25))  # Below that it is rounding.

    def restart(self, powers: Array, control: Array) -> Mode:
        rung, sweep = self.rung, self.rung.sweep
        if self.given or rung.draw(self.stream, 1)[0] == -np.inf:
            find_start(rung.replica, self.given, self.rng, self.score)
        record = np.array([-np.inf])
        for stage in np.array_split(powers, max(1, len(powers) // STAGE) if self.point.moving else 1):
            adapt([sweep], 0, len(stage))
            for start, end in itertools.pairwise(sweep.windows(len(stage))):
                handles = rung.address, address_of(rung.coldness), self.score.address, self.gain
                require_completed(_cool(*handles, self.stream, control, stage[start:end], self.best, record))
                adapt([sweep], end, len(stage))
        rung.load(self.best)
        self.point.replica.copy_from(rung.replica)
        return self.point.mode()


def _probe(point: Point, name: str, rng: np.random.Generator) -> float:
    """The log-density after a change of one element or, if that is ruled out, an exchange of two."""
    values, q = point.replica[name].reshape(-1), len(point.model.variables[name].values)
    i, j = rng.integers(values.size, size=2)
    old = values[i], values[j]
    changes = [(int(old[0]) + rng.integers(1, q)) % q] if q else old[0] + rng.permutation([-1, 1])
    score = -np.inf
    for new in (*((value, old[1]) for value in changes), old[::-1]):
        if score == -np.inf:
            values[j], values[i] = new[1], new[0]
            score = point.score()
            values[i], values[j] = old
    return score


@entry
def _cool(
    rung: int,
    coldness: int,
    score: int,
    gain: int,
    rng: Array,
    control: Array,
    powers: Array,
    best: Array,
    record: Array,
) -> bool:
    """A sweep at each power. `best` is the point of the highest log-density so far, and `record` holds that."""
    value = math.nan
    for k in range(len(powers) + 1):
        if not math.isfinite(value):
            call(pointer(score, np.int64)[0], (0, 0, 0, score + 8, score))
            value = pointer(score, np.float64)[1]
        if value > record[0]:
            record[0] = value
            save_point(rung, address(best))
        if k == len(powers) or control[0] != 0:
            break
        pointer(coldness, np.float64)[0] = powers[k]
        if advance_rung(rung, rng, True, True) != OK:
            return False
        value += pointer(gain, np.float64)[0] / powers[k] if gain != 0 else math.nan
    return True
