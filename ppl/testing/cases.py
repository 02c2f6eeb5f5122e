"""A model to check a sampler on, with a way to draw from it exactly and without any sampler."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.engine.assignment import can_move, closest_kind
from ppl.engine.sampler import Sampler, State
from ppl.engine.target import Target
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Prior
from ppl.native.memory import Array
from ppl.workflow import enumerate_states, simulate

Values = Mapping[str, Array]
Draw = Callable[[np.random.Generator, int], Values]
"""Makes that many independent, exact draws of all the latent variables, along a new first axis."""


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    model: Model
    draw: Draw
    others: Mapping[str, str | Sampler | None] = field(default_factory=dict)
    """The variables that the sampler on trial does not move, and the sampler of each: None for the default."""

    @property
    def own(self) -> tuple[str, ...]:
        return tuple(name for name in self.model.latents if name not in self.others)

    @property
    def demands(self) -> frozenset[str]:
        """What a sampler must have in its `handles` and `needs`."""
        kinds = {closest_kind(self.model, name) for name in self.own}
        inside = {name for group in self.model.normalisers for name in group.latents}
        return frozenset(kinds if inside.isdisjoint(self.own) else {*kinds, "normaliser"})


def forward(model: Model) -> Draw:
    """For a model of priors alone."""

    def draw(rng: np.random.Generator, count: int) -> Values:
        drawn = simulate(model, draws=count, seed=int(rng.integers(2**63)))["prior"]
        return {name: drawn[name].values[0] for name in model.latents}

    return draw


def enumerated(model: Model) -> Draw:
    """For a model with few enough states to list."""
    states = functools.cache(lambda: enumerate_states(model))

    def draw(rng: np.random.Generator, count: int) -> Values:
        chosen = rng.choice(len(states().probabilities), count, p=states().probabilities)
        return {name: states().values(name)[chosen] for name in model.latents}

    return draw


class _Resimulate(Sampler):
    """New data from their distribution. They are always accepted, unless a later variable depends on them."""

    handles = frozenset({"continuous", "finite", "integer", "composition"})
    needs = frozenset({"user_scale"})

    def step(self, target: Target, state: State, rng: np.random.Generator, tune: bool) -> tuple[State, Any]:
        new = target.draw_prior(rng)
        log_ratio = target.log_likelihood(new) - target.log_likelihood(state["position"])
        return {"position": new} if -rng.exponential() < log_ratio else state, {}

    def warmup(self, target: Target) -> int:
        return 0


def authors_case(model: Model, sampler: Sampler) -> Case:
    """The posterior if it can be enumerated. Otherwise the joint law of the priors and the data, in which
    the sampler takes turns with new data (Geweke, 2004, "Getting it right").
    """
    if not isinstance(model, Model):
        raise TypeError(f"models= takes models, not {model!r}. Call the @ppl.model function with its data.")
    own = [name for name in model.latents if can_move(sampler, closest_kind(model, name))]
    if not own:
        raise ValueError(f"{type(sampler).__name__} handles no variable of the model {model.name!r}.")
    others: dict[str, Sampler | None] = {name: None for name in model.latents if name not in own}
    try:
        (draw := enumerated(model))(np.random.default_rng(0), 1)
    except ValueError as error:
        for variable in (*model.fields.values(), *model.factors.values(), *model.energies.values()):
            raise ValueError(
                f"check_sampler has no exact draws of the model {model.name!r}. Its {variable.noun} "
                f"{variable.name!r} rules out forward simulation, and {error}"
            ) from None
        data = {
            name: Prior(name, v.node, v.dims, v.dist, v.dist.term(Tensor(v.node)).node)
            for name, v in model.likelihoods.items()
        }
        model = Model(model.name, {**model.variables, **data}, model.dimensions)
        others |= dict.fromkeys(data, _Resimulate())
        (draw := forward(model))(np.random.default_rng(0), 1)  # It refuses an improper prior.
    return Case(repr(model.name), model, draw, others)
