"""Cosines and sines of a field's angles, as polynomials in the unit vectors that samplers hold.

By the addition theorems, cos(u - v) is cos(u) cos(v) + sin(u) sin(v). So compiled code calls no trigonometric
function, and every spelling of the XY energy shows itself as the same quadratic form.
"""

import math
from typing import TypeAlias

import numpy as np

from ppl.distributions.directions import components
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Read
from ppl.expressions.graph.node import Node, const, dependents, is_number, value_of, walk
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

Phase: TypeAlias = tuple[Node, Node]
"""The cosine and the sine of an angle."""
HIGHEST_HARMONIC = 16


class Angles:
    """A rule for `substitute`, which knows the angles that were added to it."""

    def __init__(self) -> None:
        self._phases: dict[Node, Phase] = {}

    def add(self, angle: Node, raw: Node) -> None:
        """`angle` is the direction of the points `raw`, whose last axis has their two coordinates."""
        cosine, sine = components(Tensor(raw))
        self._phases[angle] = cosine.node, sine.node

    def __call__(self, node: Node) -> Node:
        op, args = node.op, node.args
        if not self._phases:
            return node
        if op in (ops.cos, ops.sin) and (phase := self._expanded(args[0], 1)):
            return phase[op is ops.sin]
        if (
            op is ops.square
            and args[0].op in (ops.cos, ops.sin)
            and (phase := self._expanded(args[0].args[0], 2))
        ):
            return ops.multiply(0.5, (ops.add if args[0].op is ops.cos else ops.subtract)(1.0, phase[0]))
        if op is ops.less_equal and (
            self._is_limit(args[0], args[1], -math.pi) or self._is_limit(args[1], args[0], math.pi)
        ):
            return movement.broadcast(const(True), node.shape)
        return node

    def _is_limit(self, bound: Node, angle: Node, limit: float) -> bool:
        return is_number(bound, limit) and angle in self._phases

    def _expanded(self, angle: Node, multiple: float) -> Phase | None:
        """The phase of `multiple * angle`, if that adds up whole multiples of known angles and anything else."""
        moving = dependents(walk([angle]), self._phases)
        known: dict[tuple[Node, float], Phase | None] = {}

        def phase(node: Node, k: float) -> Phase | None:
            if (node, k) not in known:
                known[node, k] = expand(node, k)
            return known[node, k]

        def expand(node: Node, k: float) -> Phase | None:
            op, args = node.op, node.args
            if node not in moving:
                return ops.cos(ops.multiply(k, node)), ops.sin(ops.multiply(k, node))
            if node in self._phases:
                return _harmonic(self._phases[node], k)
            if op in (ops.add, ops.subtract):
                a, b = phase(args[0], k), phase(args[1], k if op is ops.add else -k)
                return a and b and _sum(a, b)
            if op is ops.negative:
                return phase(args[0], -k)
            if op in (ops.multiply, ops.divide):
                other, factor = args if args[0] in moving or op is ops.divide else args[::-1]
                number = float(value_of(factor)) if factor.constant and not factor.shape else 0
                return phase(other, k * number if op is ops.multiply else k / number) if number else None
            if op is ops.where:
                a, b = phase(args[1], k), phase(args[2], k)
                return a and b and (ops.where(args[0], a[0], b[0]), ops.where(args[0], a[1], b[1]))
            if isinstance(op, Read) and not isinstance(op.placement, Matrix) and (a := phase(args[0], k)):
                return op.rebuild(node, [a[0], *args[1:]]), op.rebuild(node, [a[1], *args[1:]])
            if isinstance(op, Accumulate) and (counts := _deposit_counts(node)).max() <= 1:
                return _placed(node, [phase(part.values, k) for part in movement.deposits_of(node)], counts)
            return None

        return phase(angle, multiple) if angle in moving else None


def _sum(a: Phase, b: Phase) -> Phase:
    cosine = ops.subtract(ops.multiply(a[0], b[0]), ops.multiply(a[1], b[1]))
    return cosine, ops.add(ops.multiply(a[1], b[0]), ops.multiply(a[0], b[1]))


def _harmonic(phase: Phase, k: float) -> Phase | None:
    if k != round(k) or not 1 <= abs(k) <= HIGHEST_HARMONIC:
        return None
    first = result = phase if k > 0 else (phase[0], ops.negative(phase[1]))
    for bit in f"{abs(round(k)):b}"[1:]:
        result = _sum(result, result)
        result = _sum(result, first) if bit == "1" else result
    return result


def _deposit_counts(node: Node) -> Array:
    """How many terms each element of an accumulation has: at most 1 where arrays are only joined or padded."""
    counts = np.zeros((1, node.size))
    for placement, values, key in movement.deposits_of(node):
        if isinstance(placement, Matrix) or not all(index.constant for index in key):
            return np.full(node.shape, np.inf)
        placement.add(counts, np.ones((1, *values.shape)), *(value_of(index)[None] for index in key))
    return counts.reshape(node.shape)


def _placed(node: Node, phases: list[Phase | None], counts: Array) -> Phase | None:
    """The phases of its parts, in their places. Where nothing is placed the angle is 0, and so the cosine 1."""
    if None in phases:
        return None
    parts = [(part, phase) for part, phase in zip(movement.deposits_of(node), phases) if phase]
    cosine, sine = (
        movement.accumulate(node.shape, [part._replace(values=phase[k]) for part, phase in parts])
        for k in (0, 1)
    )
    return cosine if counts.all() else ops.add(cosine, const(1 - counts)), sine
