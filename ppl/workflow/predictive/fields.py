"""Draws of fields from their own law at given parameters, by a Markov chain whose length is measured first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ppl.compiler.program import Program
from ppl.diagnostics import agree, ess, suggest_burn_in
from ppl.distributions import Flat
from ppl.engine import plan
from ppl.engine.assignment import assign
from ppl.engine.chain import Chain
from ppl.engine.initialize import find_start
from ppl.engine.sweep import Sweep
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import const
from ppl.lowering.density import density_of
from ppl.lowering.discrete.tallies import tallied
from ppl.lowering.space import space_of
from ppl.modeling.joint import Model
from ppl.modeling.variables import Prior, Variable
from ppl.native.failure import Control
from ppl.native.memory import Array, address_of
from ppl.native.pool import in_threads
from ppl.native.random import child, generators
from ppl.workflow.predictive.batches import require_room

CHAINS = 4
PILOTS = 7
LONGEST_PILOT = 2**14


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
    law = _Law(model, names, energies, parameters)
    varying = any((array != array[:1]).any() for array in parameters.values())
    pilots = law.extremes(count) if varying else [0]
    measured = [law.measure(draw, child(child(seed, 0), k)) for k, draw in enumerate(pilots)]
    burn_in = max(transient + gap for transient, gap in measured)
    # When the parameters change, each draw starts as far from its law as the first does.
    gap = burn_in if varying else measured[0][1]
    results = {v.name: np.empty((count, *v.shape), v.dtype) for v in variables}
    levels = {v.name: v.values for v in variables}

    def run(k: int, control: Control) -> None:
        chain = _FieldChain(law, k, child(child(seed, 1), k), control)
        chain.run(burn_in)
        for draw in range(k, count, CHAINS):
            if control.stop:
                return
            law.set_parameters(chain.sweep, draw)
            chain.run(gap, changed=True)
            for name in names:
                levels[name].take(chain.sweep.replica[name], out=results[name][draw], mode="clip")

    in_threads(run, min(count, CHAINS))
    return results


class _Law:
    """A model of the fields and their energies alone, in which every other variable is a number to set."""

    def __init__(
        self, model: Model, names: Sequence[str], energies: Sequence[str], parameters: Mapping[str, Array]
    ) -> None:
        variables = dict[str, Variable]()
        variables |= {n: Prior(n, model.variables[n].node, (), Flat(), const(0.0)) for n in parameters}
        variables |= {name: replace(model.fields[name], data=None) for name in names}
        variables |= {name: model.energies[name] for name in energies}
        alone = Model(model.name, variables, model.dimensions)
        space = space_of(alone, parameters)
        self.names, self.parameters = names, parameters
        self.density, self.assigned = density_of(space), assign(alone, None, names)
        totals = [movement.sum_over(space.raw[name]) for name in names]
        # A flip of all sites hides from their total how slowly the rest changes, but not from its square.
        centres = [space.raw[name].size * (len(model.fields[name].support) - 1) / 2 for name in names]
        spreads = [ops.square(ops.subtract(total, centre)) for total, centre in zip(totals, centres)]
        summaries = tallied(space, [sums.total(self.density.pieces), *totals, *spreads])
        self.width = len(summaries)
        self.summary = Program(
            value=summaries[0], vector=movement.concatenate([movement.reshape(s, (1,)) for s in summaries])
        )

    def at(self, draw: int) -> dict[str, Array]:
        return {name: array[draw % len(array)] for name, array in self.parameters.items()}

    def set_parameters(self, sweep: Sweep, draw: int) -> None:
        for name, value in self.at(draw).items():
            sweep.replica[name][...] = value

    def extremes(self, count: int) -> list[int]:
        """Draws that span the parameters' range, in the order of their total size."""
        sizes = sum(abs(array).reshape(len(array), -1).sum(1) for array in self.parameters.values())
        return sorted({*np.argsort(sizes)[np.linspace(0, count - 1, PILOTS).astype(int)].tolist()})

    def measure(self, draw: int, seed: np.random.SeedSequence) -> tuple[int, int]:
        """The sweeps that forget an ordered or a random start, and those between independent draws."""
        import xarray as xr

        def trace(k: int, control: Control) -> Array:
            chain = _FieldChain(self, draw, child(child(seed, length), k), control, ordered=k % 2 == 1)
            return chain.trace(length)

        length = 128
        while length <= LONGEST_PILOT:
            traces = np.stack(in_threads(trace, CHAINS))
            late = traces[:, length // 2 :]
            time = np.nanmax([1, *(late[..., 0].size / ess(late, "mean"))])
            if agree(late) and length >= 20 * time:
                whole = xr.Dataset({"summary": (("chain", "draw", "k"), traces)})
                return suggest_burn_in({"posterior": whole}), math.ceil(3 * time)
            length *= 4 if length < 4096 else 2
        shown = ", ".join(f"{name} = {value:g}" for name, value in self.at(draw).items() if not value.shape)
        raise ValueError(
            f"Field {self.names[0]!r} has no reliable forward draws{' at ' * bool(shown)}{shown}: chains from "
            f"different starts had not mixed after {LONGEST_PILOT} sweeps. Use ppl.sample with 'tempering'."
        )


class _FieldChain(Chain):
    def __init__(
        self, law: _Law, draw: int, seed: np.random.SeedSequence, control: Control, ordered: bool = False
    ) -> None:
        (rng, stream), sweep = generators(seed), Sweep(law.density, law.assigned, control)
        self._summary, self._width = sweep.replica.bind(law.summary), law.width
        scratch = np.empty(law.width)

        def log_density() -> float:
            return self._summary(0, address_of(scratch))

        law.set_parameters(sweep, draw)
        if not (ordered and np.isfinite(log_density())):  # A new replica has code 0 on every site.
            find_start(sweep.replica, law.at(draw), rng, log_density)
        super().__init__(sweep.start(rng), stream)

    def trace(self, count: int) -> Array:
        rows = np.zeros((count, self._width))
        self.run(count, plan.Plan(after=[plan.evaluate(self._summary).along(rows)]))
        return rows
