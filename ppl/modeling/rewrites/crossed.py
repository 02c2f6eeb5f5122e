"""Coordinates for crossed effects: several priors that add up in one linear predictor.

The data fix only the sum, so there are ridges, and they bend as the effects' scales change. The small priors become
*leaders*, in a fixed order. Each has a site with a full precision matrix, in which the later ones are integrated out,
and whose b is linear in the earlier ones. This is a block Cholesky factorisation of a Gaussian approximation, in which
each block's own scale stays variable. The largest other effect, and any that is indexed like it, is a *follower*: its
b is linear in all the leaders, so it moves to make up for them. The method is our own.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Read
from ppl.expressions.graph.node import Node, Shape, placeholder, walk
from ppl.expressions.graph.routines import CumulativeSum
from ppl.expressions.linalg.matrix_ops import Product
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.coordinates import Affine, Coordinates, Elementwise, Placed
from ppl.modeling.rewrites.effects import Uses
from ppl.native.memory import Array

LARGEST_LEADER = 32
"""More levels than this fix their scale well enough that the ridges are nearly straight, and a metric removes them."""
MOST_LEADING = 160
"""The elements of all leaders. A gradient's cost grows as their square."""
MOST_PRIORS = 48
"""A model with more has them from a Python loop, and gets no leaders. Compile time grows as their square."""
MOST_COUPLINGS = 2**19
"""The most entries of a follower's `coupling`, which has one for each of its elements and each of the leaders'."""


@dataclass(frozen=True, eq=False)
class Leader(Coordinates):
    """A site with a full precision matrix, stored as its eigenvalues h and its eigenvectors, the columns of `axes`.

    The effect is the standardised u, flattened, turned onto those axes and scaled by `outer`.
    """

    @property
    def site_shapes(self) -> tuple[Shape, Shape]:
        return (math.prod(self.shape),), (math.prod(self.shape),)

    @property
    def is_crossed(self) -> bool:
        return True

    @property
    def axes(self) -> Tensor:
        return Tensor(placeholder(f"/{self.name}/axes", self.h.shape * 2))

    def parameters(self) -> dict[Node, Array]:
        return super().parameters() | {self.axes.node: np.eye(self.h.size)}

    @functools.cached_property
    def _components(self) -> Elementwise:
        return Elementwise(self.name, self.h.shape, Affine(), self.outer, leaders=self.leaders)

    def _free(self, components: Tensor) -> Tensor:
        return self.prior((self.axes @ components).reshape(self.shape))

    def place(self, z: Tensor) -> Placed:
        components, effect, log_jacobian, _ = self._components.place(z.ravel())
        log_scales = broadcast_to(fn.log(self.prior.scale), self.shape).ravel()
        return Placed(self._free(components), effect, log_jacobian + log_scales, {})

    def to_coordinates(self, free: Tensor) -> Tensor:
        return self._components.to_coordinates(self.prior.inverse(free).ravel() @ self.axes).reshape(
            self.shape
        )

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        components, z = self._components.from_effect(effect)
        return self._free(components), z.reshape(self.shape)


def addends(model: Model, names: Collection[str], effects: set[str]) -> set[str]:
    """Those of the named priors that add up in a linear predictor with one of the `effects`.

    A sum of just one effect and an intercept is left out, since the effect's own site already covers that sum. So is
    a sum that a latent array multiplies, whose curvature changes with that array.
    """
    linear, multiplied = {model.priors[name].node: frozenset([name]) for name in names}, set[str]()
    for node in walk(model.terms.values()):
        parts = [linear[arg] for arg in node.args if arg in linear]
        is_sum = node.op in (ops.add, ops.subtract, ops.negative)
        is_moved = isinstance(node.op, Read | Accumulate | CumulativeSum)
        is_scaled = len(parts) == 1 and (node.op is ops.multiply or isinstance(node.op, Product))
        is_divided = node.op is ops.divide and node.args[1] not in linear
        if parts and (is_sum or is_moved or is_scaled or is_divided):
            linear[node] = frozenset().union(*parts)
        if is_scaled and len(parts[0]) > 1 and all(arg.shape and not arg.constant for arg in node.args):
            multiplied |= parts[0]
    sums = (own for own in linear.values() if len(own & effects) > 1 or (own & effects and len(own) > 2))
    return {name for own in sums for name in own} - multiplied


def cross(
    effects: Mapping[str, Coordinates],
    fixed: Mapping[str, Coordinates],
    groups: Mapping[str, object],
    uses: Uses,
) -> list[Coordinates]:
    """The coordinates of the leaders, in order, and then of any followers. Empty if there is nothing to cross.

    `effects` have latent scales, and `fixed` are the predictor's other coefficients. Parents come before children.
    Effects with equal `groups` are indexed alike, as varying intercepts and slopes are.
    """
    scales = {name: uses.sources(*own.scales()) for name, own in effects.items()}
    in_scales = uses.lineage({name for own in scales.values() for name in own})
    found: dict[str, Coordinates] = {}
    for name, own in {**fixed, **effects}.items():
        # A leader's coordinates leave out its location, so that may only be made of other leaders.
        made_of_leaders = uses.sources(own.outer.offset) <= set(found).union(
            *(scales.get(n, ()) for n in found)
        )
        is_plain = isinstance(own, Elementwise) and own.outer.scale.size == 1 and made_of_leaders
        if is_plain and own.h.size <= LARGEST_LEADER and name not in in_scales:
            found[name] = Leader(name, own.shape, own.prior, Affine(scale=own.outer.scale.reshape(())))
    size = sum(own.h.size for own in found.values())
    if not (effects and 0 < size <= MOST_LEADING):
        return []

    def rank(name: str) -> tuple[int, int]:
        """A later leader is integrated out at its typical scale, so those whose scales vary most come first."""
        has_parent = len(uses.lineage({name}) & {*found}) > 1
        return (2, 0) if has_parent else (1, 0) if name in fixed else (0, found[name].h.size)

    ordered = [found[name] for name in sorted(found, key=rank)]
    before = uses.lineage({*found}).union(in_scales, *(uses.lineage({name}) - {name} for name in effects))
    others = [
        own
        for name, own in effects.items()
        if name not in before and own.effect.size * size <= MOST_COUPLINGS
    ]
    largest = max(others, key=lambda own: own.effect.size).name if others else ""
    leaders = tuple(replace(own, leaders=tuple(ordered[:k])) for k, own in enumerate(ordered))
    followers: list[Coordinates] = []
    for own in reversed(others):
        if groups.get(own.name, own.name) == groups.get(largest, largest):
            has_leaders = not uses.sources(own.outer.offset).isdisjoint(found)
            outer = Affine(scale=own.outer.scale) if has_leaders else own.outer
            followers.append(replace(own, outer=outer, leaders=leaders, partners=tuple(followers)))
    return [*leaders, *followers]
