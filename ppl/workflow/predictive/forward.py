"""Drawing a model's variables in order, each given those before it."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.gaps import Gaps
from ppl.expressions.graph.node import Node, const, placeholder, substitute
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.modeling.joint import Model
from ppl.modeling.variables import Field, Likelihood, Normaliser, Prior, Variable
from ppl.native.memory import Array
from ppl.native.random import child
from ppl.workflow.predictive.batches import Batched, typed
from ppl.workflow.predictive.fields import draw_fields


class Extension(NamedTuple):
    """A variable of which a part is known."""

    new: Array
    """Which events are new, and drawn whole. It broadcasts to the variable's shape."""
    steps: int = 0
    """If not zero, the other events are series of which this many steps are known."""


class Forward:
    """A plan to draw `wanted`, and whatever that needs, short of the `known` variables.

    `drawn` is what it will draw or compute, and `needed` the known and extended variables that it will read.
    The variables in `at_data` may be drawn too, but their children read their data.
    """

    def __init__(
        self,
        model: Model,
        verb: str,
        wanted: Iterable[str],
        known: Collection[str],
        extended: Mapping[str, Extension] | None = None,
        at_data: Collection[str] = (),
    ) -> None:
        self.at_data = at_data
        self.model, self.verb, self.known, self.extended = model, verb, set(known), extended or {}
        self._expressions: dict[str, list[Node]] = {}  # The value, then whether it is valid if it is random.
        self._parents: dict[str, set[str]] = {}
        pending, reached = list(wanted), set()
        while pending:
            if (name := pending.pop()) not in reached and name not in self.known:
                self._parents[name] = self._plan(model.variables[name])
                pending += self._parents[name]
            reached.add(name)
        self.drawn = [name for name in model.variables if name in self._parents]
        self.needed = [n for n in model.variables if n in reached and (n in known or n in self.extended)]
        self._refuse_factors()

    def _group(self, field: str) -> Normaliser:
        alone = Normaliser((field,), (), ())
        return next((group for group in self.model.normalisers if field in group.fields), alone)

    def _plan(self, variable: Variable) -> set[str]:
        """Write the variable's expressions, and return the variables that they use."""
        group = self._group(variable.name) if isinstance(variable, Field) else None
        if group and (group.energies or not isinstance(variable, Prior)):
            measures = self.model.continuous_fields
            nodes = [self.model.energies[name].term for name in group.energies]
            nodes += [measures[name].term for name in group.fields if name in measures]
            unknown = set(group.fields) - self.known
            return set(self.model.depends_on(nodes)) - unknown - set(self.at_data)
        try:
            if isinstance(variable, Prior | Likelihood):
                written = with_data(self.model, self._random(variable), self.at_data)
            else:
                written = [computed(self.model, variable.name, self.at_data)]
        except ValueError as error:
            advice = " Or fix it with given=." * (self.verb in ("simulate", "predict"))
            raise ValueError(f"{self.verb} cannot draw {variable.name!r}. {error}{advice}") from None
        self._expressions[variable.name] = written
        return self.model.variables.keys() & self.model.depends_on(written)

    def _random(self, variable: Prior | Likelihood) -> list[Node]:
        dist: Any = variable.dist
        rng = Random(variable.name)
        if isinstance(dist, Gaps) and self.model.depends_on([dist.source])[0] not in self.at_data:
            # The likelihood is drawn whole, so its gaps are just some of those values.
            return [dist.picked(Tensor(dist.source)).node, const(True)]
        value = dist.draw(rng, variable.shape)
        if (extension := self.extended.get(variable.name)) is not None:
            old = Tensor(_known_part(variable))
            if extension.steps:
                past = (..., slice(extension.steps), *[slice(None)] * (-1 - dist.time_axis))
                old = dist.continued(rng, old[past], variable.shape)
            value = fn.where(extension.new, value, old)
        if (
            isinstance(variable, Likelihood)
            and variable.missing is not None
            and variable.name in self.at_data
        ):
            # A gap inside a series or a vector follows the elements that are present, and they stay as they are.
            events = variable.missing.any(tuple(range(-dist.event_ndim, 0)), keepdims=True)
            data = as_tensor(variable.data)
            if variable.imputed:
                prior: Any = self.model.priors[variable.imputed]
                value = fn.where(events, prior.dist.completed(Tensor(prior.node), data), value)
            elif hasattr(dist, "term_with_gaps"):
                value = fn.where(events, dist.imputed(rng, data), value)
        conditions = [condition.all() for condition in (*dist.conditions(), value == value)]
        return [value.node, functools.reduce(Tensor.__and__, conditions).node]

    def _refuse_factors(self) -> None:
        fix = "fix it with given=" if self.verb == "simulate" else "leave the factor out of this model"
        for factor in self.model.factors.values():
            for name in self.model.depends_on([factor.node]):
                if name in self._parents:
                    raise ValueError(
                        f"{self.verb} cannot draw {name!r}: factor {factor.name!r} changes its law, and a forward "
                        f"draw would ignore that. Say the same with a distribution, draw it with ppl.sample, or {fix}."
                    )

    def run(self, values: Mapping[str, Array], count: int, seed: np.random.SeedSequence) -> dict[str, Array]:
        """All that is `drawn`, from the values of all that is `needed`, whose first axis is `count` or 1."""
        variables = self.model.variables
        inputs = {
            _known_part(variables[name]) if name in self.extended else variables[name].node: array
            for name, array in values.items()
        }
        results: dict[str, Array] = {}
        while waiting := [name for name in self.drawn if name not in results]:
            ready, stage = self.known | results.keys(), []
            for name in waiting:
                if name in self._expressions and self._parents[name] <= ready:
                    stage.append(name)
                    ready.add(name)
            own = child(seed, len(results))
            found = (
                self._draw(stage, inputs, count, own) if stage else self._field(waiting, inputs, count, own)
            )
            results |= found
            inputs |= {variables[name].node: array for name, array in found.items()}
        return {name: results[name] for name in self.drawn}

    def _draw(
        self, names: Sequence[str], inputs: Mapping[Node, Array], count: int, seed: np.random.SeedSequence
    ) -> dict[str, Array]:
        variables, drawn, values, checks = self.model.variables, dict[Node, Node](), {}, {}
        for name in names:
            values[name], *valid = substitute(self._expressions[name], drawn)
            if valid:
                drawn[variables[name].node], checks[name] = values[name], valid[0]
        arrays = Batched([*values.values(), *checks.values()])(inputs, count, seed)
        for name, passed in zip(checks, arrays[len(values) :]):
            if not passed.all():
                dist = self.model.distributed[name].dist
                raise ValueError(
                    f"{self.verb} cannot draw {name!r}: in {count - np.count_nonzero(passed)} of {count} draws the "
                    f"parameters of {dist!r} are invalid or could not be computed. Give what "
                    "they depend on priors that keep them valid, and that neither overflow nor underflow."
                )
        return {name: typed(array, variables[name].dtype) for name, array in zip(values, arrays)}

    def _field(
        self, waiting: Sequence[str], inputs: Mapping[Node, Array], count: int, seed: np.random.SeedSequence
    ) -> dict[str, Array]:
        variables = self.model.variables
        fields = [name for name in waiting if name in self.model.fields]
        for field in (name for name in fields if self._parents[name].isdisjoint(waiting)):
            group = self._group(field)
            parameters = {name: inputs[variables[name].node] for name in sorted(self._parents[field])}
            names = [name for name in group.fields if name not in self.known]
            return draw_fields(self.model, names, group.energies, parameters, count, seed)
        raise ValueError(
            f"{self.verb} cannot draw field {fields[0]!r}: its energy uses a variable that depends on it in turn."
        )


def with_data(model: Model, nodes: Sequence[Node], names: Iterable[str]) -> list[Node]:
    """Expressions with the data of these variables in their place."""
    return substitute(nodes, {model.variables[name].node: model.observed[name] for name in names})


def computed(model: Model, name: str, at_data: Collection[str]) -> Node:
    """A derived quantity or an energy. That of an observed field is of its replicate, to check the fit by."""
    return with_data(model, [model.variables[name].node], model.likelihoods.keys() & at_data)[0]


def _known_part(variable: Variable) -> Node:
    return placeholder(f"/{variable.name}", variable.shape, variable.node.dtype)
