"""`anneal`: simulated annealing with restarts, keeping the best state seen."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.engine import plan
from ppl.engine.assignment import assign, space_for
from ppl.engine.chain import Chain
from ppl.engine.initialize import find_start
from ppl.engine.registry import builtin
from ppl.engine.sampler import Assigned, Sampler, SamplerSpec
from ppl.expressions.graph.data import as_array
from ppl.lowering.space import continuous
from ppl.lowering.tempered import Path, path_of
from ppl.modeling.joint import Model
from ppl.native.failure import Control
from ppl.native.memory import Array, address, copy_bytes
from ppl.native.pool import Pool
from ppl.native.random import child, generators
from ppl.native.record import Handle, Record
from ppl.plugin.tempering import Rung
from ppl.runner.job import checked_count, checked_model, checked_seed
from ppl.workflow.optimization.modes import Mode, Point, best_of, scorer

SWEEPS, RESTARTS = 1000, 8
PROBES = 128
MOST_SLICED = 32
"""Up to this many continuous coordinates get the slice sampler. It can cross regions of low density that NUTS cannot,
but it costs evaluations for each coordinate."""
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
    control = Control()
    first = _first_annealer(model, sampler, given, child(root, 0), control)
    powers = first.own_schedule(sweeps or SWEEPS) if powers is None else powers
    # Starting a sampler costs as much as hundreds of sweeps, so short restarts share a chain. Which of them do
    # depends on the job alone, and never on the cores.
    chains = min(restarts, max(4, restarts * len(powers) // 20_000))

    def run(k: int) -> list[Mode]:
        own = _Annealer(first.path, first.assigned, given, child(root, k), control) if k else first
        return [own.restart(powers) for _ in range(k, restarts, chains) if not control.stop]

    with contextlib.closing(Pool(cores)) as pool:
        found = pool.map(run, chains, [control])
    return best_of([found[k % chains][k // chains] for k in range(restarts)])


def _given_schedule(schedule: Any, sweeps: int | None) -> Array:
    knots = np.atleast_1d(as_array(schedule, "schedule")).astype(float)
    if knots.ndim > 1 or not knots.size or not (np.isfinite(knots) & (knots > 0)).all():
        raise ValueError(
            f"schedule must be a list of inverse temperatures, each positive and finite, but is {knots}."
        )
    places = np.linspace(0, len(knots) - 1, sweeps or (len(knots) if len(knots) > 2 else SWEEPS))
    return np.exp(np.interp(places, np.arange(len(knots)), np.log(knots)))


def _first_annealer(
    model: Model,
    sampler: SamplerSpec,
    given: Mapping[str, Array],
    seed: np.random.SeedSequence,
    control: Control,
) -> "_Annealer":
    def annealer(spec: SamplerSpec) -> _Annealer:
        assigned = assign(model, spec)
        return _Annealer(path_of(space_for(model, assigned)), assigned, given, seed, control)

    if sampler is not None:
        return annealer(sampler)
    fields = [name for name in model.latent_fields if name in model.discrete_fields]
    smooth = tuple(name for name in continuous(model) if name not in model.fields)
    few = 0 < sum(model.variables[name].node.size for name in smooth) <= MOST_SLICED
    spec: dict[Any, Sampler] = {smooth: builtin("slice")} if few else {}
    try:  # Single sites are the cheapest move, and cluster moves gain nothing in a glass.
        return annealer(spec | dict.fromkeys(fields, builtin("single-site")))
    except ValueError:  # They cannot keep a fixed total. Any other fault comes up again.
        return annealer(spec)


class _Best(Record):
    """The point of the highest log-density so far."""

    point: Array
    saved: Array
    highest: float = -math.inf
    current: float = math.nan
    score: Handle
    """Evaluates the log-density at `point`. It is not called if the sampler gives the `change` at this `beta`."""
    change: Array
    beta: Array


def _keep_best(best: _Best) -> int:
    best.current += best.change[0] / best.beta[0]
    if not math.isfinite(best.current):
        best.current = invoke(best.score, 0, 0)
    if best.current > best.highest:
        best.highest = best.current
        copy_bytes(address(best.saved), address(best.point), best.point.size)
    return 0


class _Annealer:
    """A chain that makes some of the restarts, one after another."""

    def __init__(
        self,
        path: Path,
        assigned: Sequence[Assigned],
        given: Mapping[str, Array],
        seed: np.random.SeedSequence,
        control: Control,
    ) -> None:
        self.path, self.assigned, self.given = path, assigned, given
        self.rng, stream = generators(seed)
        rung = self.rung = Rung(path, assigned, control, path.annealed)
        self.point, self.score = Point(path.space), scorer(rung.replica)
        self.chain = Chain(rung.sweep, stream)
        find_start(self.point.replica, given, self.rng, self.point.score)
        rung.start(self.point.replica, self.rng)
        block, *others = rung.sweep.blocks
        # Only a model without priors has its whole density raised to the power beta.
        change = None if others or path.space.model.priors else block.provided("log_density_change")
        self.best = _Best(
            point=rung.point,
            saved=rung.point.copy(),
            score=self.score,
            change=np.full(1, np.nan) if change is None else change.reshape(1),
            beta=rung.beta.reshape(1),
        )

    def own_schedule(self, sweeps: int) -> Array:
        """From a beta at which most single changes are accepted, to one at which only gains are; then a quench."""
        ranges = []
        if len(self.point.moving) < len(self.path.space.raw):
            typical, small = self.path.annealed.cached("changes", self._changes)
            ranges.append((2 / typical, max(24 / typical, 5 / small)))
        if self.point.moving:
            ranges.append((self.rung.first_step(), 30.0))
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
        finite = np.array([abs(change) for change in changes if np.isfinite(change)])
        if not finite.any():
            return 1.0, 1.0
        typical = math.sqrt(finite @ finite / len(finite))
        return typical, float(
            np.quantile(finite[finite > 1e-9 * typical], 0.25)
        )  # Below that it is rounding.

    def restart(self, powers: Array) -> Mode:
        rung, best = self.rung, self.best
        if self.given or rung.draw(self.chain.stream, 1)[0] == -np.inf:
            find_start(rung.replica, self.given, self.rng, self.score)
        best.saved[:] = rung.point
        best.highest = best.current = self.score()
        cooling = plan.Plan([plan.load(rung.beta).along(powers)], [plan.hook(_keep_best, best)])
        for stage in np.array_split(powers, max(1, len(powers) // STAGE) if self.point.moving else 1):
            self.chain.warm_up(len(stage), cooling)
        rung.point[:] = best.saved
        self.point.replica.copy_from(rung.replica)
        return self.point.mode()


def _probe(point: Point, name: str, rng: np.random.Generator) -> float:
    """The log-density after a change of one element or, if that is ruled out, a swap of two."""
    values, q = point.replica[name].reshape(-1), len(point.replica.space.levels.get(name, ()))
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
