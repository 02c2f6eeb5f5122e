"""Copies of the fields whose Z depends on a block, under their own law: the energies alone, with no data."""

import numpy as np

from ppl.compiler.program import Program
from ppl.engine.registry import builtin
from ppl.engine.sampler import Assigned, Sampler
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import value_of
from ppl.lowering.density import Density, density_of
from ppl.lowering.space import Space, space_of
from ppl.modeling.joint import Model
from ppl.modeling.submodels import fields_alone
from ppl.modeling.variables import Normaliser
from ppl.native.memory import Array, address_of
from ppl.native.record import Handle, Record
from ppl.plugin.wrapping import Copies

__all__ = ["Auxiliary"]


class Auxiliary(Record):
    """For a sampler that needs "normaliser". `sampler` moves the copies of discrete fields, and "spins" the rest."""

    sweep: Sweep
    """`advance` it to move the copies."""
    density: Handle
    """`invoke(density, 0, 0)` is their log-density but for Z, at `parameters`."""
    parameters: Array
    read_parameters: Handle
    """`invoke(read_parameters, 0, parameters)` takes the values of the energies' parameters from the chain."""
    fields: Copies
    """`copy_all(fields)` sets the copies to the chain's own fields, observed or not."""

    def __init__(self, target: Target, sampler: Sampler, rng: np.random.Generator) -> None:
        replica, space, model = target.replica, target.replica.space, target.replica.space.model
        moved = set(space.moved_by(target.names))
        groups = tuple(group for group in model.normalisers if not moved.isdisjoint(group.latents))
        if not groups:
            raise ValueError(
                f"{type(target.sampler).__name__} is for variables inside an energy, and {target.names[0]!r} "
                "is in none. Leave it to the default sampler."
            )
        for group in groups:
            _require_observations(model, group)
        self.names = [name for group in groups for name in group.fields]
        density, parameters = model.cached(("auxiliary", space, groups), lambda: _lower(space, groups))
        samplers = {
            name: sampler if name in model.discrete_fields else builtin("spins") for name in self.names
        }
        sweep = Sweep(density, [Assigned((name,), own) for name, own in samplers.items()], replica.control)

        def raw(name: str) -> Array:
            if (data := model.fields[name].data) is None:
                return replica[name]
            if name in model.discrete_fields:
                return model.discrete_fields[name].support.encode(value_of(data))
            return sweep.replica.evaluate([density.space.unconstrain(name, data)])[0].copy()

        self._read, self.log_density = replica.bind(parameters), sweep.replica.bind(density.total())
        super().__init__(
            sweep=sweep,
            density=self.log_density,
            parameters=sweep.replica.position([name for name in density.space.raw if name not in samplers]),
            read_parameters=self._read,
            fields=Copies((sweep.replica[name], raw(name)) for name in self.names),
        )
        self.follow()
        sweep.start(rng)

    def follow(self) -> None:
        """From Python, take both the parameters and the fields from the chain."""
        self._read(0, address_of(self.parameters))
        self.fields()


def _lower(space: Space, groups: tuple[Normaliser, ...]) -> tuple[Density, Program]:
    """The density of the fields alone, and a program that writes its parameters from a chain's raw values."""
    names = list(dict.fromkeys(name for group in groups for name in group.latents))
    fields, energies = [n for g in groups for n in g.fields], [n for g in groups for n in g.energies]
    density = density_of(space_of(fields_alone(space.model, fields, energies, names), names))
    return density, Program(
        vector=movement.concatenate([movement.ravel(space.values[name]) for name in names])
    )


def _require_observations(model: Model, group: Normaliser) -> None:
    """Refuse fields on which no data depend, even through other variables."""
    parents = {n: set(model.depends_on([v.term])) for n, v in model.distributed.items()}
    parents |= {name: {*other.fields, *other.latents} for other in model.normalisers for name in other.fields}
    reached = set(group.fields)
    while new := {name for name, own in parents.items() if own & reached} - reached:
        reached |= new
    if reached.isdisjoint(model.observed):
        raise ValueError(
            f"{group.latents[0]!r} is inside an energy of field {group.fields[0]!r}, but nothing is observed "
            "of that field, so it would only follow its prior. Give the field observed=, or put its data in a "
            "ppl.likelihood: an energy is normalised over the field, and a factor is not data. "
            "To draw from the prior, use ppl.simulate."
        )
