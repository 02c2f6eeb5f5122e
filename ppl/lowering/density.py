"""A log-density over a space, compiled on demand for any block."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from ppl.compiler.program import Program
from ppl.compiler.rolling import rolled
from ppl.compiler.rows import reduced
from ppl.compiler.rows.lookups import cheaper_lookups
from ppl.compiler.rows.shards import Sharded, shards
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import Input, Node, dependents, is_coded, substitute, walk
from ppl.expressions.graph.routines import Routine
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.random import STREAM
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.space import Space

T = TypeVar("T")


def density_of(space: Space) -> "Density":
    """The model's own density."""
    terms = [array for arrays in space.terms.values() for array in arrays]
    return space.model.cached(("density", space), lambda: Density(space, terms))


class Density:
    """The sum of all elements of `terms`, which are expressions in the space's raw values.

    They may also use `parameters`, further Inputs such as a temperature, given here with their first values,
    and the space's own.
    """

    def __init__(
        self, space: Space, terms: Sequence[Node], parameters: Mapping[Node, Any] | None = None
    ) -> None:
        self.space, self.terms = space, terms
        self.parameters = {**space.parameters, **(parameters or {})}

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something once, for all replicas."""
        return self.space.model.cached((self, key), build)

    @functools.cached_property
    def weighted_terms(self) -> list[WeightedTerm]:
        return sums.weighted_terms(self.terms)

    @functools.cached_property
    def _graph(self) -> list[Node]:
        return walk(node for weighted in self.weighted_terms for node in weighted)

    @functools.cached_property
    def fallible(self) -> bool:
        """Whether it has a routine, such as a solver, whose failures are counted."""
        return any(isinstance(node.op, Routine) and node.op.fallible for node in self._graph)

    def conditional(self, names: Sequence[str]) -> list[WeightedTerm]:
        """The terms that change with a block. For a block of all variables, all: constants too."""
        if len(names) == len(self.space.raw):
            return self.weighted_terms
        moving = self._moving(names)
        return [weighted for weighted in self.weighted_terms if not moving.isdisjoint(weighted)]

    def split(self, names: tuple[str, ...]) -> tuple["Density", "Density"]:
        """The priors of a block, and the rest."""

        def build() -> tuple[Density, Density]:
            priors = [term for name in names for term in self.space.terms.get(name, ())]
            rest = list(self.terms)
            for term in priors:
                if term in rest:
                    rest.remove(term)
                else:
                    rest.append(ops.negative(term))
            return Density(self.space, priors), Density(self.space, rest, self.parameters)

        return self.cached((names, "split"), build)

    def differentiable(self, names: Sequence[str]) -> bool:
        no_gradient = [node for node in self._graph if not node.op.differentiable]
        return not no_gradient or self._moving(names).isdisjoint(no_gradient)

    def _moving(self, names: Sequence[str]) -> set[Node]:
        return dependents(self._graph, [self.space.raw[name] for name in names])

    def flattened(self, names: Sequence[str], nodes: Sequence[Node]) -> tuple[Node, list[Node]]:
        """One flat Input for a block's position, and the expressions in terms of it."""
        raws = [self.space.raw[name] for name in names]
        codes = all(is_coded(raw) for raw in raws)
        position = Node(
            Input("position", codes=codes, raw=True), (), (sum(raw.size for raw in raws),), "float"
        )
        parts, start = {}, 0
        for raw in raws:
            parts[raw] = movement.read(position, movement.contiguous(raw.shape, start), raw.shape)
            start += raw.size
        return position, substitute(nodes, parts, rolled)

    def summed(self, weighted_terms: Sequence[WeightedTerm]) -> Node:
        """The sum of some terms, in the form that is cheapest to evaluate many times."""
        return self.cached(
            ("summed", *weighted_terms),
            lambda: cheaper_lookups(with_counts(self.space, [sums.total(self._reduced(weighted_terms))])[0]),
        )

    def _reduced(self, weighted_terms: Sequence[WeightedTerm]) -> list[WeightedTerm]:
        return self.cached(("reduced", *weighted_terms), lambda: reduced(weighted_terms))

    def program(self, names: tuple[str, ...], with_gradient: bool) -> Program:
        """A block's log-density, as a function of its position."""
        return self.cached(
            (names, with_gradient),
            lambda: self._compile(names, self.summed(self.conditional(names)), with_gradient),
        )

    def sharded(self, names: tuple[str, ...], with_gradient: bool) -> Program | Sharded:
        """As `program`, but in shards if the sum is long enough to share among threads."""

        def cut() -> list[Node]:
            weighted_terms = self.conditional(names)
            return [
                cheaper_lookups(sums.total(part))
                for part in shards(weighted_terms, self._reduced(weighted_terms))
            ]

        def build() -> Program | Sharded:
            programs = [
                self._compile(names, part, with_gradient) for part in self.cached((names, "cut"), cut)
            ]
            size = sum(self.space.raw[name].size for name in names) * with_gradient
            return Sharded(programs, size) if programs else self.program(names, with_gradient)

        return self.cached((names, with_gradient, "sharded"), build)

    def _compile(self, names: Sequence[str], total: Node, with_gradient: bool) -> Program:
        position, (value,) = self.flattened(names, [total])
        vector = gradient(value, [position])[0] if with_gradient else None
        return Program(argument=position, value=sums.defined(value), vector=vector)

    def total(self) -> Program:
        """The whole log-density, at a replica's own values."""
        return self.cached("total", lambda: Program(value=sums.defined(self.summed(self.weighted_terms))))


def draw_program(space: Space, draws: Mapping[str, Node], order: Sequence[str]) -> Program:
    """Writes the raw values of some priors, in this order, each drawn given the new values of its parents.

    Its argument is the random stream.
    """
    drawn: dict[Node, Node] = {}
    for name, raw in space.raw.items():
        if name in draws:
            drawn[raw] = substitute([draws[name]], drawn)[0]
    return Program(
        argument=STREAM, vector=movement.concatenate([movement.ravel(drawn[space.raw[n]]) for n in order])
    )
