"""A model as samplers hold it: rewritten, with unconstrained numbers for priors and byte codes for fields."""

import functools
import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import gradient, pull_back
from ppl.expressions.graph.node import Input, Node, const, dependents, evaluate, placeholder, substitute, walk
from ppl.expressions.numpy_api.tensor import Tensor, as_node
from ppl.expressions.random import Random
from ppl.lowering.angles import Angles
from ppl.modeling.joint import Model
from ppl.modeling.rewrites import rewrite
from ppl.modeling.rewrites.coordinates import Bent, Coordinates
from ppl.modeling.rewrites.learning import Learnable
from ppl.modeling.variables import ContinuousField, DiscreteField, Prior, Variable
from ppl.native.memory import Array

Sites: TypeAlias = dict[str, tuple[Array, ...]]
"""The values of the `parameters` of each variable's learnt `Coordinates`."""
MAX_FINITE = 2048
"""A discrete prior with more values than this is of the kind "integer"."""


def kind_of(variable: Variable) -> str:
    """What a sampler must have in its `handles` to move a latent variable."""
    if not isinstance(variable, Prior):
        return "field"
    if not variable.dist.support.discrete:
        return "continuous"
    assert isinstance(variable.node.op, Input)
    low, high = variable.node.op.bounds
    return "composition" if variable.dist.event_ndim else "finite" if high - low < MAX_FINITE else "integer"


def continuous(model: Model) -> tuple[str, ...]:
    """The names of the continuous latent variables."""
    return tuple(name for name, prior in model.priors.items() if not prior.dist.support.discrete)


def space_of(model: Model, untransformed: Iterable[str] = (), brief: bool = False) -> "Space":
    names = frozenset(name for name in untransformed if kind_of(model.variables[name]) == "continuous")
    return model.cached(("space", names, brief), lambda: Space(model.alias(), names, brief=brief))


class Space:
    """Each latent variable's `raw` Input, and everything else as an expression in those.

    `model` is the user's, and `working` its rewrite, whose priors the raw values are transforms of. `values` are
    the variables on the user's scale. `terms` are the named terms of the log-density of the raw values, each a
    list of arrays to be summed: a prior's includes its Jacobian. `user_terms` are the user's own.

    With `learnt`, which continues the rewrite, some raw values are `coordinates`. The expressions then have their
    sites as further Inputs, the `parameters`. `raw` lists each variable after those that its value depends on.

    A `brief` space is for a run that is too short to repay the writing of vector code for its fields.
    """

    def __init__(
        self,
        model: Model,
        untransformed: frozenset[str],
        learnt: Learnable | None = None,
        brief: bool = False,
    ) -> None:
        self.model, self.untransformed, self.brief = model, untransformed, brief
        self._rewritten = learnt.rewritten if learnt else rewrite(model, {*untransformed, *model.fields})
        self.coordinates: dict[str, Coordinates] = learnt.coordinates if learnt else {}
        self.parameters: dict[Node, Array] = {}
        """With their values before anything is learnt."""
        self.site_inputs: dict[str, tuple[Node, ...]] = {}
        """The same Inputs, by variable."""
        self.working = self._rewritten.model
        self.raw: dict[str, Node] = {}
        self.levels: dict[str, Array] = {}
        """The variables that are held as byte codes, each with the value that each code stands for."""
        self._known: dict[Node, Node] = {}
        self._jacobians: dict[str, list[Node]] = {}
        self.effects: dict[str, Node] = {}
        """Of each variable that has coordinates."""
        self._angles = Angles()
        for name in graphlib.TopologicalSorter(learnt.parents).static_order() if learnt else model.latents:
            variable = self.working.variables[name]
            self._known[variable.node] = self._declare(variable)
        self.values = dict(zip(model.latents, self.express([model.variables[n].node for n in model.latents])))
        self.user_terms = dict(zip(model.terms, self.express(list(model.terms.values()))))
        unchanged = self.working is model
        own = self.user_terms.values() if unchanged else self.express([*self.working.terms.values()])
        self.terms = {name: [term, *self._jacobians.get(name, ())] for name, term in zip(model.terms, own)}

    def _declare(self, variable: Variable) -> Node:
        name = variable.name
        if isinstance(variable, DiscreteField):
            codes = Input(name, (0, len(variable.support) - 1), codes=True, raw=True)
            self.raw[name] = Node(codes, (), variable.shape, "int")
            self.levels[name] = variable.values
            return _decoded(self.raw[name], variable)
        assert isinstance(variable, Prior) and isinstance(variable.node.op, Input)
        support = variable.dist.support
        if support.discrete or name in self.untransformed:
            as_declared = Input(name, variable.node.op.bounds, raw=True)
            self.raw[name] = Node(as_declared, (), variable.shape, variable.node.dtype)
            return self.raw[name]
        self.raw[name] = Node(Input(name, raw=True), (), support.free_shape(variable.shape), "float")
        free, *own = self._placed(name) if name in self.coordinates else [self.raw[name]]
        value, log_jacobian = self.express([t.node for t in support.constrain(Tensor(free))])
        self._jacobians[name] = [log_jacobian, *own]
        if isinstance(variable, ContinuousField) and variable.has_angles:
            self._angles.add(value, self.raw[name])
        for plain, stable in support.stable_forms(Tensor(variable.node), Tensor(free)).items():
            node = movement.uniform_value(plain.node) or plain.node  # One element is held as a scalar.
            full = movement.broadcast(self.express([as_node(stable)])[0], plain.shape)
            self._known[node] = movement.reshape(full, node.shape)
        return value

    def _placed(self, name: str) -> list[Node]:
        """The unconstrained value of a prior whose raw value is learnt coordinates, and the log-Jacobian of that."""
        coordinates = self.coordinates[name]
        free, effect, log_jacobian, known = coordinates.place(Tensor(self.raw[name]))
        self.parameters |= (parameters := coordinates.parameters())
        self.site_inputs[name] = tuple(parameters)
        self.effects[name], *found = self.express(
            [effect.node, free.node, log_jacobian.node, *known.values()]
        )
        self._known.update(zip(known, found[2:]))
        self._known[coordinates.effect.node] = self.effects[name]
        return found[:2]

    def express(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions in the user's variables or the working ones, as expressions in the raw ones and the data."""
        return substitute(self._rewritten.back(nodes), self._known, self._angles)

    def recorded(self, name: str) -> Node:
        """A latent variable, an energy or a derived quantity."""
        return self.express([self.model.variables[name].node])[0]

    def is_rewritten(self, name: str) -> bool:
        return self.working.variables[name] is not self.model.variables[name]

    def corrections(self) -> list[Node]:
        """Arrays to add to the sum of `terms` to get the log-density on the user's scale."""
        rewritten = [name for name in self.terms if self.is_rewritten(name)]
        removed = [
            *(node for own in self._jacobians.values() for node in own),
            *(self.terms[name][0] for name in rewritten),
        ]
        return [*map(ops.negative, removed), *(self.user_terms[name] for name in rewritten)]

    def unconstrain(self, name: str, value: Node) -> Node:
        """A prior's raw value, from one on the user's scale. It may use the raw values of earlier variables."""
        if name in self.untransformed:
            return value
        prior = self.working.priors[name]
        (own,) = substitute(
            [self._rewritten.inverse.get(prior.node, prior.node)], {self.model.priors[name].node: value}
        )
        return self._from_free(name, prior.dist.support.unconstrain(Tensor(own)))

    def raw_value(self, name: str, value: Array, values: Mapping[Node, Array]) -> Array:
        """As `unconstrain`, for numbers, given the raw values of earlier variables and the parameters."""
        variable = self.model.priors[name].node
        given = placeholder("/given", variable.shape, variable.dtype)
        node = self.model.cached((self, "raw value", name), lambda: self.unconstrain(name, given))
        return evaluate([node], {**values, given: value})[0]

    def prior_draw(self, name: str) -> Node:
        """A random raw value from a prior, given the raw values of earlier variables. ValueError if it has none."""
        prior, rng = self.working.priors[name], Random(name)
        draw = prior.dist.draw_unconstrained if name in self._jacobians else prior.dist.draw
        return self._from_free(name, draw(rng, prior.shape))

    def _from_free(self, name: str, free: Tensor) -> Node:
        raw = self.coordinates[name].to_coordinates(free) if name in self.coordinates else free
        return self.express([raw.node])[0]

    def start(self, name: str, noise: Array, values: Mapping[Node, Array]) -> Array:
        """Learnt coordinates for a random start, given the raw values of earlier variables and the parameters."""
        given, node = self._starts[name]
        return evaluate([node], {**values, given: noise})[0]

    @functools.cached_property
    def _starts(self) -> dict[str, tuple[Node, Node]]:
        noises = {name: placeholder("/noise", own.shape) for name, own in self.coordinates.items()}
        nodes = self.express([own.start(Tensor(noises[name])).node for name, own in self.coordinates.items()])
        return dict(zip(noises, zip(noises.values(), nodes)))

    @functools.cached_property
    def effect_gradients(self) -> dict[str, tuple[Node, Node, Node, Node]]:
        """For each variable with a site, an Input for the log-density's gradient in it, and three expressions:
        its effect, the log-density's gradient in the effect, and the part of that which is due to its own prior.
        """
        return {
            name: self._effect_gradient(name)
            for name, own in self.coordinates.items()
            if not isinstance(own, Bent)
        }

    def _effect_gradient(self, name: str) -> tuple[Node, Node, Node, Node]:
        coordinates, prior = self.coordinates[name], self.working.priors[name]
        seed, effect = (
            placeholder(f"/{name}/gradient", coordinates.shape),
            placeholder("/effect", coordinates.b.shape),
        )
        free, z = coordinates.from_effect(Tensor(effect))
        value, log_jacobian = prior.dist.support.constrain(free)
        (term,) = substitute([self.working.terms[name]], {prior.node: value.node})
        own = ops.add(movement.sum_over(term), movement.sum_over(log_jacobian.node))
        found = self.express([*pull_back({z.node: seed}, [effect]), *gradient(own, [effect])])
        whole, from_prior = substitute(found, {effect: self.effects[name]})
        return seed, self.effects[name], whole, from_prior

    @functools.cached_property
    def _value_graph(self) -> list[Node]:
        return walk(self.values.values())

    def moved_by(self, names: Iterable[str]) -> list[str]:
        """The variables whose values change with these raw values: themselves, and those that they bound or scale."""
        moved = dependents(self._value_graph, [self.raw[name] for name in names])
        return [name for name, value in self.values.items() if value in moved]


def _decoded(codes: Node, field: DiscreteField) -> Node:
    values = np.array(field.support.values)
    steps = np.diff(values)
    if field.node.dtype == "int" and (steps == steps[0]).all():
        return ops.add(ops.multiply(codes, int(steps[0])), int(values[0]))
    return movement.take(const(values, field.node.dtype), codes)
