"""Copies of the fields whose Z depends on a block, under their own law: the energies alone, with no data."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ppl.engine.sampler import Assigned, Sampler
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph.node import inputs_of, value_of
from ppl.lowering.density import Density
from ppl.lowering.space import space_of
from ppl.modeling.joint import Model
from ppl.modeling.variables import Normaliser
from ppl.plugin.wrapping import Copies


class Auxiliary:
    """For a sampler that needs "normaliser". All four attributes are handles for a kernel.

    `advance(sweep)` moves the copies, and `invoke(density)` is their log-density but for Z, at the values
    that the last `copy_all(parameters)` took from the chain. `copy_all(fields)` sets them to the chain's
    own fields, observed or not.
    """

    def __init__(self, target: Target, sampler: Sampler, rng: np.random.Generator) -> None:
        replica, model = target.replica, target.replica.space.model
        moved = set(replica.space.moved_by(target.names))
        groups = tuple(group for group in model.normalisers if not moved.isdisjoint(group.latents))
        if not groups:
            raise ValueError(
                f"{type(target.sampler).__name__} is for variables inside an energy, and {target.names[0]!r} "
                "is in none. Leave it to the default sampler."
            )
        for group in groups:
            _require_observations(model, group)
        self.names = [name for group in groups for name in group.fields]
        density = replica.density.cached(("own law", groups), lambda: _own_law(replica.density, groups))
        self.sweep = Sweep(density, [Assigned((name,), sampler) for name in self.names], replica.control)
        own, used = self.sweep.replica, set(inputs_of(density.terms))
        priors = [name for name, raw in own.space.raw.items() if raw in used and name not in self.names]
        self.parameters = Copies((own[name], replica[name]) for name in priors)
        self.fields = Copies(
            (
                own[name],
                replica[name]
                if name in replica.space.raw
                else model.fields[name].support.encode(value_of(model.observed[name])),
            )
            for name in self.names
        )
        self.parameters()
        self.fields()
        self.density = own.bind(density.total())
        self.sweep.start(rng)


def _own_law(density: Density, groups: Iterable[Normaliser]) -> Density:
    model = density.space.model
    freed = {name: dataclasses.replace(model.fields[name], data=None) for g in groups for name in g.fields}
    space = space_of(
        Model(model.name, {**model.variables, **freed}, model.dimensions), density.space.untransformed
    )
    return Density(space, [term for g in groups for name in g.energies for term in space.terms[name]])


def _require_observations(model: Model, group: Normaliser) -> None:
    """Refuse fields on which no data depend, even through other variables."""
    parents = {n: set(model.depends_on([v.term])) for n, v in model.distributed.items()}
    parents |= {name: {*other.fields, *other.latents} for other in model.normalisers for name in other.fields}
    reached = set(group.fields)
    while new := {
        name for name, own in parents.items() if name not in reached and not own.isdisjoint(reached)
    }:
        reached |= new
    if reached.isdisjoint(model.observed):
        raise ValueError(
            f"{group.latents[0]!r} is inside an energy of field {group.fields[0]!r}, but nothing is observed "
            "of that field, so it would only follow its prior. Give the field observed=, or put its data in a "
            "ppl.likelihood: an energy is normalised over the field, and a factor is not data. "
            "To draw from the prior, use ppl.simulate."
        )
