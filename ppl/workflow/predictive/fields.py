"""Draws of fields from their own law at given parameters, by Markov chains whose lengths are measured."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ppl.compiler.program import Program, invoke
from ppl.engine import plan
from ppl.engine.assignment import assign
from ppl.engine.chain import Chain
from ppl.engine.dispersal import set_best_constant
from ppl.engine.initialize import find_start
from ppl.engine.kernel import OK
from ppl.engine.pilot import Pilot, get_fields, set_fields, set_noise, spread_out
from ppl.engine.registry import builtin
from ppl.engine.sweep import Sweep, advance
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import const
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.lowering.density import density_of
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.space import space_of
from ppl.modeling.joint import Model
from ppl.modeling.submodels import fields_alone
from ppl.native.failure import raise_failure
from ppl.native.jit import entry
from ppl.native.memory import Array, address_of
from ppl.native.pool import Pool
from ppl.native.random import child, generators
from ppl.workflow.predictive.batches import require_room

CHAINS = 4
PILOTS = 5
LONGEST_RUN = 2**14
WATCHED_SITES = 64
TUNING_SWEEPS = 100  # For the steps of continuous spins.


def draw_fields(
    model: Model,
    names: Sequence[str],
    energies: Sequence[str],
    parameters: Mapping[str, Array],
    count: int,
    seed: np.random.SeedSequence,
) -> dict[str, Array]:
    """Fields that share some energies. `parameters` has all else in those, with a first axis of `count` or 1."""
    variables = [model.fields[name] for name in names]
    require_room(count, sum(v.node.size * v.dtype.itemsize for v in variables))
    law = _Law(fields_alone(model, names, energies, parameters), parameters)
    chains = [_FieldChain(law, child(seed, k)) for k in range(CHAINS)]
    varying = [array.reshape(count, -1) for array in parameters.values() if (array != array[:1]).any()]
    pilots = spread_out(np.hstack(varying, dtype=float), PILOTS) if varying else [0]
    times, ordered = zip(*(_measure(chains, draw) for draw in pilots))
    time, annealed = max(times), [start for start in ordered if np.ptp(start)]
    witnesses = [_FieldChain(law, child(seed, CHAINS + k)) for k in range(CHAINS if varying else 0)]
    results = {v.name: np.empty((count, *v.shape), v.dtype) for v in variables}
    space = law.density.space

    def run(k: int) -> None:
        chain = chains[k]
        for draw in range(k, count, CHAINS):
            if chain.control.stop:
                return
            if varying:
                chain.run(max(_burn_in(chain, witnesses[k], draw, annealed), math.ceil(2 * time)))
            else:  # The pilot has left it in equilibrium.
                chain.run(math.ceil(3 * time), changed=draw == k)
            for name in names:
                if name in space.levels:
                    space.levels[name].take(chain.replica[name], out=results[name][draw], mode="clip")
                else:
                    results[name][draw] = chain.replica.evaluate([space.values[name]])[0]

    with closing(Pool()) as pool:
        pool.map(run, min(count, CHAINS), [chain.control for chain in chains])
    return results


class _Law:
    """The fields' density at each draw of the parameters, and the statistics by which mixing is judged."""

    def __init__(self, model: Model, parameters: Mapping[str, Array]) -> None:
        space, self.names, self.parameters = space_of(model, parameters), list(model.fields), parameters
        self.density = density_of(space)
        self.assigned = assign(model, dict.fromkeys(model.continuous_fields, builtin("spins")), self.names)
        statistics = [sums.total(self.density.weighted_terms)]
        for name, field in model.fields.items():
            raw, count = space.raw[name], field.n_sites
            middle = (len(space.levels[name]) - 1) / 2 if name in space.levels else 0
            # A weighted sum of some sites tells apart patterns that have the same energy and total.
            sites = np.unique(np.linspace(0, count - 1, WATCHED_SITES).astype(int))
            weights = np.random.default_rng(0).normal(size=len(sites))
            columns = [raw] if raw.size == count else [part.node for part in Tensor(raw).reshape(count, -1).T]
            watched = [
                ops.multiply(movement.take(own, const(sites, "int")), const(weights)) for own in columns
            ]
            for summed, centre in ((columns, count * middle), (watched, weights.sum() * middle)):
                # Flipping or turning all sites hides from a sum how slowly the rest changes, but not from its square.
                totals = [movement.sum_over(column) for column in summed]
                statistics += [
                    totals[0],
                    add_all([ops.square(ops.subtract(total, centre)) for total in totals]),
                ]
        statistics = with_counts(space, statistics)
        self.width = len(statistics)
        self.program = Program(
            value=statistics[0], vector=movement.concatenate([movement.reshape(s, (1,)) for s in statistics])
        )

    def at(self, draw: int) -> dict[str, Array]:
        return {name: array[draw % len(array)] for name, array in self.parameters.items()}

    def refusal(self, draw: int) -> ValueError:
        shown = ", ".join(f"{name} = {value:g}" for name, value in self.at(draw).items() if not value.shape)
        return ValueError(
            f"Field {self.names[0]!r} has no reliable forward draws{' at ' * bool(shown)}{shown}: chains from "
            f"different starts had not mixed after {LONGEST_RUN} sweeps. Use ppl.sample with 'tempering', and "
            "a finite penalty in place of any hard constraint."
        )


class _FieldChain(Chain):
    def __init__(self, law: _Law, seed: np.random.SeedSequence) -> None:
        self.rng, stream = generators(seed)
        super().__init__(Sweep(law.density, law.assigned), stream)
        self.law, self.statistics, self.row = law, self.replica.bind(law.program), np.empty(law.width)
        self._row_address = address_of(self.row)
        self.set_parameters(0)
        self.find_start(0)
        self.sweep.start(self.rng)
        # What suits one draw of the parameters may be very slow at another, so only a fixed law is tuned for.
        if law.density.space.model.continuous_fields and all(len(x) == 1 for x in law.parameters.values()):
            self.run(TUNING_SWEEPS, tune=True)

    def log_density(self) -> float:
        return self.statistics(0, self._row_address)

    def set_parameters(self, draw: int) -> None:
        for name, value in self.law.at(draw).items():
            self.replica[name][...] = value

    def find_start(self, draw: int) -> Array:
        find_start(self.replica, self.law.at(draw), self.rng, self.log_density)
        return get_fields(self)

    def trace(self, count: int) -> Array:
        rows = np.zeros((count, self.law.width))
        self.run(count, plan.Plan(after=[plan.evaluate(self.statistics).along(rows)]), changed=True)
        return rows


def _measure(chains: Sequence[_FieldChain], draw: int) -> tuple[float, Array]:
    """The autocorrelation time at one draw of the parameters, and an ordered start there."""
    first = chains[0]
    for chain in chains:
        chain.set_parameters(draw)
    pilot = Pilot(chains, lambda k, count: chains[k].trace(count), first.log_density, first.rng)
    random = [first.find_start(draw) for _ in chains[1:]]
    ordered = pilot.ordered(random[0])
    states = [*random, ordered.copy()]
    if (found := pilot.equilibrate(states, LONGEST_RUN)) is None:
        raise first.law.refusal(draw)
    for chain, state in zip(chains, states):
        set_fields(chain, state)
    return found.time, ordered


def _burn_in(chain: _FieldChain, witness: _FieldChain, draw: int, annealed: Sequence[Array]) -> int:
    """Run the chain from noise and the witness from order until they meet, and return the sweeps that took.

    This is our own check, for draws that mix more slowly than any that a pilot saw. Where two phases coexist,
    the runs meet when either changes its phase, so they meet in each phase with that phase's probability.
    """
    chain.set_parameters(draw)
    witness.set_parameters(draw)
    previous = get_fields(chain)
    set_noise(chain, chain.rng)
    if chain.log_density() == -np.inf:
        set_fields(chain, previous)
        if chain.log_density() == -np.inf:
            chain.find_start(draw)
    highest = set_best_constant(witness.replica, chain.law.names, witness.log_density)
    best = get_fields(witness)
    for start in annealed:
        set_fields(witness, start)
        if (found := witness.log_density()) > highest:
            highest, best = found, start
    set_fields(witness, best if highest > -np.inf else witness.find_start(draw))
    programs = chain.statistics.address, witness.statistics.address
    sweeps = _meet(chain, witness, programs, chain.row, witness.row, LONGEST_RUN)
    raise_failure()
    if sweeps < 0:
        raise RuntimeError("A compiled step of a field raised the exception above, or did not return OK.")
    if sweeps > LONGEST_RUN:
        raise chain.law.refusal(draw)
    return sweeps


@entry
def _meet(one: Chain, other: Chain, programs: Any, row: Array, other_row: Array, most: int) -> int:
    """The sweeps until each statistic has been as high in one chain as in the other, and as low; -1 on failure."""
    above, below = np.zeros(row.size, np.bool_), np.zeros(row.size, np.bool_)
    for sweeps in range(1, most + 1):
        for chain in (one, other):
            if advance(chain.sweep, chain.stream, False, sweeps == 1) != OK:
                return -1
        invoke(programs[0], 0, row)
        invoke(programs[1], 0, other_row)
        met = True
        for k in range(row.size):
            rounding = 1e-9 * (1 + abs(row[k]))
            above[k] |= row[k] >= other_row[k] - rounding
            below[k] |= row[k] <= other_row[k] + rounding
            met &= above[k] & below[k]
        if met or one.control.stop:
            return sweeps
    return most + 1
