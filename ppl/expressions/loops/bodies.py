"""The body of a loop: a graph of its own, traced from a Python function, with short arrays split into scalars.

Scalars stay in registers, where a loop over two or three elements would spend its time on overhead.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate, Deposit, Indexed, Read
from ppl.expressions.graph.node import (
    DType,
    Node,
    Shape,
    const,
    dependents,
    evaluate,
    placeholder,
    substitute,
    walk,
)
from ppl.expressions.graph.routines import Routine
from ppl.native.memory import Array

LONGEST_UNROLLED = 36
"""Elements in an array that is split into scalars."""

MOST_SCALARS = 3000
"""A body that would have more operations than this keeps its arrays."""

_numbers = itertools.count()


def tracer(shape: Shape, dtype: DType = "float", limits: tuple[float, float] = (-math.inf, math.inf)) -> Node:
    """A new Input, for something that changes from one step to the next."""
    return placeholder(f"<step {next(_numbers)}>", shape, dtype, limits)


@dataclass(frozen=True)
class Body:
    """Results as a function of inputs, and of nothing else. Equal bodies name their inputs alike."""

    inputs: tuple[Node, ...]
    results: tuple[Node, ...]

    @staticmethod
    def closing(
        tracers: Sequence[Node], results: Sequence[Node], sources: Iterable[Node] = ()
    ) -> tuple["Body", list[Node]]:
        """A body of the tracers, then of what it uses from outside; and a list of those outside nodes.

        Whatever depends on no tracer, and on none of `sources`, is computed once, outside.
        """
        order = walk(results, set(tracers))
        varying = dependents(order, [*tracers, *sources])
        used = [*(arg for node in order if node in varying for arg in node.args), *results]
        outside = [node for node in dict.fromkeys(used) if node not in varying and not node.constant]
        inputs = {
            node: placeholder(f"<input {k}>", node.shape, node.dtype)
            for k, node in enumerate([*tracers, *outside])
        }
        return Body(tuple(inputs.values()), tuple(substitute(results, inputs))), outside

    def at(self, args: Sequence[Node]) -> list[Node]:
        """The results as expressions in other nodes."""
        return substitute(self.results, dict(zip(self.inputs, args, strict=True)))

    def evaluate(self, *values: Any) -> list[Array]:
        return evaluate(self.results, dict(zip(self.inputs, values, strict=True)), batched=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (walk(self.results), self.inputs, self.results)


def _unpickle(_: list[Node], inputs: tuple[Node, ...], results: tuple[Node, ...]) -> Body:
    return Body(inputs, results)


@dataclass(frozen=True)
class Looping(Routine):
    """An operation that runs a body many times, and so has the traits of the operations in it."""

    body: Body

    def __post_init__(self) -> None:
        inner = [node.op for node in walk(self.body.results)]
        vars(self).update(
            differentiable=all(op.differentiable for op in inner),
            fallible=type(self).fallible or any(getattr(op, "fallible", False) for op in inner),
            python=any(op.python for op in inner),
        )

    def __str__(self) -> str:
        return type(self).__name__


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    return (
        ops.not_equal(node, 0) if dtype == "bool" else (ops.to_int if dtype == "int" else ops.to_float)(node)
    )


def part_of(source: Node, start: int, shape: Shape) -> Node:
    """Consecutive elements of a flat array."""
    return movement.read(source, movement.contiguous(shape, start), shape)


def packed(parts: Sequence[Node], dtype: DType = "float") -> Node:
    """The elements of some nodes, one after another in a flat array."""
    starts = [0, *itertools.accumulate(part.size for part in parts)]
    deposits = [Deposit(movement.contiguous(part.shape, at), part) for part, at in zip(parts, starts)]
    return movement.accumulate((starts[-1],), deposits, dtype)


def is_short(node: Node) -> bool:
    return 0 < node.size <= LONGEST_UNROLLED


def is_worth_unrolling(results: Sequence[Node], tracers: Sequence[Node]) -> bool:
    varying = dependents(walk(results), tracers)
    computed = [node for node in varying if isinstance(node.op, ops.Elementwise)]
    return sum(node.size for node in computed if is_short(node)) <= MOST_SCALARS


class Unrolled:
    """A graph rewritten so that its short arrays that depend on `sources` are scalars.

    `split` gives the scalars that replace some of the sources.
    """

    def __init__(
        self, results: Sequence[Node], sources: Iterable[Node], split: Mapping[Node, Sequence[Node]]
    ) -> None:
        self._scalars = dict(split)
        self._arrays: dict[Node, Node] = {}
        order = walk(results)
        varying = dependents(order, sources)
        for node in order:
            if node in varying and node.args:
                if is_short(node) and (scalars := self._split(node)):
                    self._scalars[node] = [cast(scalar, node.dtype) for scalar in scalars]
                else:
                    self._arrays[node] = node.op.rebuild(node, [self.whole(arg) for arg in node.args])

    def whole(self, node: Node) -> Node:
        if node not in self._scalars:
            return self._arrays.get(node, node)
        scalars = self._scalars[node]
        return movement.reshape(packed(scalars, node.dtype), node.shape) if node.shape else scalars[0]

    def element(self, node: Node, position: int) -> Node:
        if node in self._scalars:
            return self._scalars[node][position]
        return part_of(self.whole(node), position, ())

    def elements(self, node: Node) -> list[Node]:
        return [self.element(node, position) for position in range(node.size)]

    def _split(self, node: Node) -> list[Node] | None:
        op, positions = node.op, range(node.size)
        if isinstance(op, ops.Elementwise):
            return [op(*[self.element(arg, k if arg.shape else 0) for arg in node.args]) for k in positions]
        if isinstance(op, Read):
            source, *key = node.args
            if (places := movement.positions(op.placement, node.shape, key)) is not None:
                return [self.element(source, k) for k in np.ravel(places).tolist()]
            if isinstance(op.placement, Indexed):
                table = self.whole(source)
                return [movement.read(table, op.placement, (), self.element(key[0], k)) for k in positions]
        if isinstance(op, Accumulate):
            terms: list[list[Node]] = [[] for _ in positions]
            for placement, values, keys in movement.deposits_of(node):
                if (
                    not is_short(values)
                    or (places := movement.positions(placement, values.shape, keys)) is None
                ):
                    return None
                for k, term in zip(np.ravel(places), self.elements(values)):
                    terms[k].append(term)
            return [add_all(parts) if parts else const(0) for parts in terms]
        return None
