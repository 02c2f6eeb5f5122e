"""`anneal`: simulated annealing with restarts, keeping the best state seen."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.diagnostics import SamplingWarning
from ppl.engine import plan
from ppl.engine.assignment import assign, space_for
from ppl.engine.chain import Chain, warm_up
from ppl.engine.initialize import find_start
from ppl.engine.registry import builtin
from ppl.engine.sampler import Assigned, Sampler, SamplerSpec
from ppl.engine.sweep import reports
from ppl.expressions.graph.data import as_array
from ppl.expressions.graph.node import value_of
from ppl.lowering.copies import count_copies, stretches, totals
from ppl.lowering.space import continuous, space_of
from ppl.lowering.tempered import Path, path_of
from ppl.modeling.joint import Model
from ppl.native.failure import Control
from ppl.native.memory import Array, address, address_of, copy_bytes
from ppl.native.pool import Pool
from ppl.native.random import child, generators
from ppl.native.record import Handle, Record
from ppl.plugin.tempering import Rung
from ppl.runner.job import checked_count, checked_model, checked_seed
from ppl.workflow.optimization.modes import Mode, Point, best_of, recorded, scorer, user_density
from ppl.workflow.optimization.neighbourhoods import Neighbourhoods, improve
from ppl.workflow.optimization.quadratic import from_dimod

SWEEPS, RESTARTS = 1000, 8
PROBES, PILOT_SWEEPS = 128, 24
HOT, COLD = 3.4, 36.0
"""The ends of the default schedule, over the typical change of the log-density at a local maximum."""
LEVELS = 128
"""The default schedule cools in about this many steps, since each new temperature may cost as much as a sweep."""
MOST_BRIEF_UPDATES = 10**7
"""A model from dimod is compiled anew in each call. For up to this many updates, a stencil would not repay its
compilation."""
LONGEST_TRACE = 1000
MOST_SLICED = 32
"""Up to this many continuous coordinates get the slice sampler. It can cross regions of low density that NUTS cannot,
but it costs evaluations for each coordinate."""
STAGE = 100
"""A sampler of continuous variables is tuned again in each stage of this many sweeps."""


def anneal(
    model: Model | Any,
    sampler: SamplerSpec = None,
    *,
    schedule: Any = None,
    sweeps: int | None = None,
    restarts: int | None = None,
    cores: int | None = None,
    init: Mapping[str, Any] | None = None,
    stop_at: float | None = None,
    seed: int | None = None,
) -> Mode:
    """Search for the maximum of `model.log_density` by sampling ever higher powers of the density.

    Each independent copy of a field keeps the best state that it had in any sweep of any restart.

    Args:
        model: A model, or a `dimod.BinaryQuadraticModel`. That becomes a field "x", in the order of its
            `variables`, with an energy "H".
        sampler: What makes a sweep, as in `sample`. Without one, each restart ends with joint changes of several sites.
        schedule: The powers: one for each sweep, or some that are spread over `sweeps` and joined geometrically,
            such as (hot, cold). By default they follow the changes of the log-density around its local maxima.
        sweeps: How many in each restart.
        restarts: How many times to start afresh.
        cores: How many threads. It never changes the result.
        init: Starting values by name.
        stop_at: Stop as soon as the model's energy is this low, and make no further restarts.
        seed: Decides the result.
    """
    is_new, model = not isinstance(model, Model), checked_model(from_dimod(model), "anneal")
    model.require_constant_normaliser("anneal")
    _check_goal(model, stop_at)
    for name, count in (("sweeps", sweeps), ("restarts", restarts), ("cores", cores)):
        if count is not None:
            checked_count(count, name)
    restarts, root = restarts or RESTARTS, np.random.SeedSequence(checked_seed(seed))
    given = model.given({} if init is None else init, "init")
    powers = None if schedule is None else _given_schedule(schedule, sweeps)
    control = Control()
    sweeps = sweeps or SWEEPS if powers is None else len(powers)
    brief = is_new and restarts * sweeps * model.fields["x"].node.size <= MOST_BRIEF_UPDATES
    first = _first_annealer(model, sampler, given, child(root, 0), control, brief)
    powers = first.own_schedule(sweeps) if powers is None else powers
    # Starting a sampler costs as much as hundreds of sweeps, so short restarts share a chain. Which of them do
    # depends on the job alone, and never on the cores.
    chains = min(restarts, max(4, restarts * len(powers) // 20_000))

    idle, found, successes = {0: first}, dict[int, Mode](), [restarts - 1]

    def run(start: int, end: int, k: int) -> None:
        """Chain k's share of some restarts. All before the first success are made, whichever thread is ahead."""
        for index in range(start + k, end, chains):
            if control.stop or index > min(successes):
                return
            own = idle.pop(k, None) or _Annealer(first.path, first.assigned, given, child(root, k), control)
            found[index] = own.restart(powers, stop_at, refine=sampler is None and first.copies == 1)
            if own.chain.pause:
                successes.append(index)
            elif index + chains < restarts:
                idle[k] = own

    wave = restarts if stop_at is None else chains
    with contextlib.closing(Pool(cores)) as pool:
        for start in range(0, restarts, wave):
            if start <= min(successes):
                pool.map(functools.partial(run, start, start + wave), chains, [control])
    path = first.description()
    modes = [replace(found[index], path=path) for index in range(min(successes) + 1)]
    return best_of(modes) if first.copies == 1 else first.best_by_copy(modes)


def _check_goal(model: Model, stop_at: Any) -> None:
    if stop_at is None:
        return
    if isinstance(stop_at, bool) or not isinstance(stop_at, numbers.Real) or not math.isfinite(stop_at):
        raise ValueError(f"stop_at must be a finite number, the energy that is low enough, not {stop_at!r}.")
    if len(model.energies) != 1:
        raise ValueError(
            f"stop_at is a value of the model's one ppl.energy, but it has {list(model.energies) or 'none'}."
        )
    ((name, energy),) = model.energies.items()
    if energy.shape:
        raise ValueError(f"stop_at is one energy, but {name!r} has one for each copy. Leave it out.")
    if not (energy.beta.constant and value_of(energy.beta) > 0):
        raise ValueError(f"stop_at needs annealing to lower {name!r}, so its beta must be a positive number.")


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
    brief: bool,
) -> "_Annealer":
    def annealer(spec: SamplerSpec) -> _Annealer:
        assigned = assign(model, spec)
        space = space_of(model, brief=True) if brief else space_for(model, assigned)
        return _Annealer(path_of(space), assigned, given, seed, control)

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
    promising: float = math.inf
    """From this log-density on, a new best point's `energy` is compared with the `goal`."""
    energy: Array
    goal: float = -math.inf
    pause: Array
    """The memory of the chain's flag of that name, which is set at the goal."""


def _keep_best(best: _Best) -> int:
    best.current += best.change[0] / best.beta[0]
    if not math.isfinite(best.current):
        best.current = invoke(best.score, 0, 0)
    if best.current > best.highest and not best.pause[0]:
        best.highest = best.current
        copy_bytes(address(best.saved), address(best.point), best.point.size)
        if best.current >= best.promising:
            invoke(best.score, 0, 0)
            best.pause[0] = best.energy[0] <= best.goal
    return 0


class _BestCopies(Record):
    """The same for each of several independent copies of a model's fields."""

    best: _Best
    score: Handle
    """Writes their log-densities to `current`."""
    current: Array
    highest: Array
    stretches: Array


def _keep_best_copies(copies: _BestCopies) -> int:
    invoke(copies.score, 0, copies.current)
    best, stretches = copies.best, copies.stretches
    best.current = 0.0
    for copy in range(copies.current.size):
        best.current += copies.current[copy]
        if copies.current[copy] > copies.highest[copy]:
            copies.highest[copy] = copies.current[copy]
            for row in range(len(stretches)):
                start, length = stretches[row, 0] + copy * stretches[row, 1], stretches[row, 1]
                copy_bytes(address(best.saved) + start, address(best.point) + start, length)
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
        self.chain, self.neighbourhoods = Chain(rung.sweep, stream), Neighbourhoods(rung.replica, self.score)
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
            energy=np.zeros(1),
            pause=self.chain.cell("pause").reshape(1),
        )
        density = user_density(path.space)
        self.copies = count = count_copies(density, list(path.space.raw))
        if count > 1:
            self.best_copies = _BestCopies(
                best=self.best,
                score=rung.replica.bind(totals(density)),
                current=np.zeros(count),
                highest=np.zeros(count),
                stretches=stretches(rung.replica, count),
            )

    def best_by_copy(self, modes: Sequence[Mode]) -> Mode:
        """Each independent copy from the restart that did best for it."""
        point, scores = self.point, np.zeros((len(modes), self.copies))
        score = point.replica.bind(totals(point.replica.density))
        for mode, row in zip(modes, scores):
            find_start(
                point.replica,
                {name: mode.values[name] for name in point.model.latents},
                self.rng,
                point.score,
            )
            score(0, address_of(row))
        values = {}
        for name in point.model.latents:
            stack = np.stack([mode.values[name] for mode in modes])
            chosen = stack.reshape(len(modes), self.copies, -1)[scores.argmax(0), range(self.copies)]
            values[name] = chosen.reshape(stack.shape[1:])
        find_start(point.replica, values, self.rng, point.score)
        best, joined = best_of(modes), point.mode()
        return replace(best, values=joined.values, log_density=joined.log_density, converged=joined.converged)

    def description(self) -> str:
        """Each block's path, or the name of its sampler if that has only one."""
        with warnings.catch_warnings():  # These are about mixing, which a quench is not meant to do.
            warnings.simplefilter("ignore", SamplingWarning)
            found = zip(reports([self.rung.sweep]), self.rung.sweep.blocks)
        return "; ".join(report.get("path", block.name) for report, block in found)

    def own_schedule(self, sweeps: int) -> Array:
        """From a beta at which most single changes are accepted, to one at which only gains are; then a quench."""
        ranges = []
        if self.point.moving:
            ranges.append((self.rung.first_step(), 30.0))
        if len(self.point.moving) < len(self.path.space.raw):
            ranges.append(self._discrete_range())
        hot, cold = min(low for low, _ in ranges), max(high for _, high in ranges)
        quench, held = max(1, sweeps // 30), 1 if self.point.moving else max(1, sweeps // LEVELS)
        cooling = np.geomspace(hot, cold, sweeps - quench)[::held].repeat(held)[: sweeps - quench]
        return np.append(cooling, np.geomspace(100 * cold, cold, quench + 1)[-2::-1])

    def _discrete_range(self) -> tuple[float, float]:
        """Our rule: the changes of the log-density with one value, at local maxima, set the scale of beta.

        Those at random states can be far larger. A random state breaks every constraint of a penalty model many times
        over, whereas a search has only to get over the penalty for breaking one or two.
        """
        rung, changes = self.rung, []
        self._start()
        rough, _ = _scales(self._changes(PROBES // 16))
        for _ in range(2):
            self._start()
            powers = np.geomspace(2 / rough, 2000 / rough, PILOT_SWEEPS)
            self.chain.warm_up(len(powers), plan.Plan([plan.load(rung.beta).along(powers)]))
            changes += self._changes(PROBES // 2)
        typical, small = _scales(changes)
        return HOT / typical, max(COLD / typical, 5 / small)

    def _changes(self, count: int) -> list[float]:
        """How the log-density changes when one random discrete value of the current state does, `count` times."""
        point = self.point
        point.replica.copy_from(self.rung.replica)
        names = [name for name in point.model.latents if name not in point.moving]
        sizes, before = np.array([point.replica[name].size for name in names]), point.score()
        chosen = self.rng.choice(len(names), count, p=sizes / sizes.sum())
        return [_probe(point, names[k], self.rng) - before for k in chosen]

    def _start(self) -> None:
        if self.given or self.rung.draw(self.chain.stream, 1)[0] == -np.inf:
            find_start(self.rung.replica, self.given, self.rng, self.score)

    def _aim_at(self, stop_at: float) -> None:
        model, best = self.path.space.model, self.best
        ((name, energy),) = model.energies.items()
        best.energy = self.score.outputs[recorded(self.path.space).index(name)].reshape(1)
        best.goal = stop_at + 1e-12 * abs(stop_at)  # The user's sum may have been rounded otherwise.
        # Where the log-density is this energy's term alone, it tells when the energy is worth evaluating.
        loose = stop_at + 1e-6 * (1 + abs(stop_at))
        best.promising = -float(value_of(energy.beta)) * loose if len(model.terms) == 1 else -math.inf

    def restart(self, powers: Array, stop_at: float | None, refine: bool) -> Mode:
        """The chain is left paused if it has reached `stop_at`. To `refine` is to end with joint changes of sites."""
        rung, best, chain = self.rung, self.best, self.chain
        self._start()
        best.saved[:] = rung.point
        best.highest = best.current = self.score()
        if stop_at is not None:
            self._aim_at(stop_at)
            chain.pause = best.energy[0] <= best.goal
        every = -(-len(powers) // LONGEST_TRACE)
        trace, chain.iterations = np.empty(len(powers) // every), 0
        tracing = plan.gather([best.cell("current")]).along(trace).timed(every)
        if self.copies > 1:
            self.best_copies.highest[:] = -math.inf
        keeping = (
            plan.hook(_keep_best_copies, self.best_copies) if self.copies > 1 else plan.hook(_keep_best, best)
        )
        cooling = plan.Plan([plan.load(rung.beta).along(powers)], [keeping, tracing])

        def run(start: int, end: int) -> None:
            chain.run(0 if chain.pause else end - start, cooling, tune=True)

        for stage in np.array_split(powers, max(1, len(powers) // STAGE) if self.point.moving else 1):
            if not chain.pause:
                warm_up([chain], len(stage), run)
        rung.point[:] = best.saved
        if refine and self.neighbourhoods.patience and not chain.pause:
            improve(self.neighbourhoods, chain.stream)
            self.score()  # This updates the energy.
            chain.pause = best.energy[0] <= best.goal
        self.point.replica.copy_from(rung.replica)
        made = chain.iterations // every
        return replace(self.point.mode(), trace=trace[:made], schedule=powers[every - 1 :: every][:made])


def _scales(changes: Sequence[float]) -> tuple[float, float]:
    """The root mean square of the finite changes, and the size of a small one that is more than rounding."""
    finite = np.array([abs(change) for change in changes if np.isfinite(change)])
    if not finite.any():
        return 1.0, 1.0
    typical = math.sqrt(finite @ finite / len(finite))
    return typical, float(np.quantile(finite[finite > 1e-9 * typical], 0.1))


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
