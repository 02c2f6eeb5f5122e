"""A model as samplers hold it: unconstrained numbers for priors, and byte codes for fields."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Input, Node, const, dependents, substitute, walk
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Variable

MAX_FINITE = 2048
"""A discrete prior with more values than this is of the kind "integer"."""


def kind_of(variable: Variable) -> str:
    """One of the sampler's KINDS."""
    if variable.dist is None:
        return "field"
    if not variable.dist.support.discrete:
        return "continuous"
    assert isinstance(variable.node.op, Input)
    low, high = variable.node.op.bounds
    return "composition" if variable.dist.event_ndim else "finite" if high - low < MAX_FINITE else "integer"


def space_of(model: Model, untransformed: Iterable[str] = ()) -> "Space":
    names = frozenset(name for name in untransformed if kind_of(model.variables[name]) == "continuous")
    return model.cached(("space", names), lambda: Space(model, names))


class Space:
    """Each latent variable's `raw` Input, and everything else as an expression in those.

    `values` are the variables on the user's scale. `terms` are the named terms of the log-density of
    the raw values: a prior's includes its Jacobian. Each is a list of arrays, to be summed.
    """

    def __init__(self, model: Model, untransformed: frozenset[str]) -> None:
        self.model, self.untransformed = model, untransformed
        self.raw: dict[str, Node] = {}
        self.values: dict[str, Node] = {}
        self._known = {v.node: v.data for v in model.variables.values() if v.data is not None}
        self._jacobians: dict[str, Node] = {}
        self._standard_terms: dict[str, Node] = {}
        for name in model.latents:
            variable = model.variables[name]
            self.values[name] = self._known[variable.node] = self._declare(variable)
        self.user_terms = dict(zip(model.terms, self.express(list(model.terms.values()))))
        self.terms = {
            name: [self._standard_terms.get(name, term), *filter(None, [self._jacobians.get(name)])]
            for name, term in self.user_terms.items()
        }

    def _declare(self, variable: Variable) -> Node:
        name, dist = variable.name, variable.dist
        assert isinstance(variable.node.op, Input)
        if dist is None:
            codes = Input(name, (0, len(variable.values) - 1), codes=True, raw=True)
            self.raw[name] = Node(codes, (), variable.shape, "int")
            return _decoded(self.raw[name], variable)
        if dist.support.discrete or name in self.untransformed:
            self.raw[name] = Node(
                Input(name, variable.node.op.bounds, raw=True), (), variable.shape, variable.node.dtype
            )
            return self.raw[name]
        scaled = dist.standardized() if variable.noncentered else None
        support = (scaled.standard if scaled else dist).support
        self.raw[name] = Node(Input(name, raw=True), (), support.free_shape(variable.shape), "float")
        value, jacobian = support.constrain(Tensor(self.raw[name]))
        results = (
            [scaled.to_value(value), jacobian, scaled.standard.term(value)] if scaled else [value, jacobian]
        )
        result, self._jacobians[name], *standard = self.express([tensor.node for tensor in results])
        if standard:
            self._standard_terms[name] = standard[0]
        return result

    def express(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions in the user's variables, as expressions in the raw ones and the data."""
        return substitute(nodes, self._known)

    def recorded(self, name: str) -> Node:
        """A latent variable, an energy or a derived quantity."""
        return self.express([self.model.variables[name].node])[0]

    def corrections(self) -> list[Node]:
        """Arrays to add to the sum of `terms` to get the log-density on the user's scale."""
        removed = [*self._jacobians.values(), *self._standard_terms.values()]
        return [*map(ops.negative, removed), *(self.user_terms[name] for name in self._standard_terms)]

    def unconstrain(self, name: str, value: Node) -> Node:
        """A prior's raw value. The expression may use the raw values of earlier variables."""
        variable = self.model.variables[name]
        dist, x = variable.dist, Tensor(value)
        assert dist is not None
        if name in self.untransformed:
            return value
        if variable.noncentered:
            dist, _, to_standard = dist.standardized()
            x = to_standard(x)
        return self.express([dist.support.unconstrain(x).node])[0]

    @functools.cached_property
    def _value_graph(self) -> list[Node]:
        return walk(self.values.values())

    def moved_by(self, names: Iterable[str]) -> list[str]:
        """The variables whose values change with these raw values: themselves, and those that they bound or scale."""
        moved = dependents(self._value_graph, [self.raw[name] for name in names])
        return [name for name, value in self.values.items() if value in moved]


def _decoded(codes: Node, field: Variable) -> Node:
    levels = const(np.array(field.values), field.node.dtype)
    steps = np.diff(field.values)
    if field.node.dtype == "int" and (steps == steps[0]).all():
        return ops.add(ops.multiply(codes, int(steps[0])), int(field.values[0]))
    return movement.take(levels, codes)
