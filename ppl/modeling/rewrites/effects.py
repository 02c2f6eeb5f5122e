"""Following a prior to its effect: the last array that is affine in it, and through which alone it acts.

This is how `mu + tau * z`, `L @ z` and `cumsum(z)` are seen through. What is found only chooses a change of
variables, so a miss or a mistake costs speed and leaves the posterior as it is.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Matrix, Read, Strided
from ppl.expressions.graph.node import Node, const, evaluate, substitute, value_of, walk
from ppl.expressions.graph.routines import CumulativeSum
from ppl.expressions.linalg.matrix_ops import Product
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, stack
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.coordinates import Affine
from ppl.native.memory import Array

_ARITHMETIC = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.divide)


@dataclass
class Stretch:
    """A run of elementwise steps and of indexing: `end` is `affine` of the start, with its elements rearranged."""

    end: Node
    index: Array
    """For each element of the end, the element of the start that it comes from."""
    affine: Affine = field(default_factory=Affine)
    rearranged: bool = False
    shifts: list[Node] = field(default_factory=list)
    """The addends that the offset took in."""


class Uses:
    """Which nodes of a model's density use each node, and which offsets the effects have taken in so far."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._users: dict[Node, list[Node]] = collections.defaultdict(list)
        self._graph = dict.fromkeys(walk(model.terms.values()))
        for node in self._graph:
            for arg in set(node.args) if node.dtype != "bool" else ():
                self._users[arg].append(node)
        self._takers: dict[Node, list[str]] = collections.defaultdict(list)
        direct = {name: {*model.depends_on([term])} - {name} for name, term in model.terms.items()}
        self.parents = {name: direct[name] for name in model.priors}
        """For each prior, the variables that its density or its coordinates use."""
        self.used = set[str]().union(*direct.values())
        """The variables on which some term other than their own depends."""

    def users(self, node: Node, name: str) -> list[Node]:
        """Those outside the named prior's own term."""
        own = set(walk([self.model.terms[name]])) if node is self.model.priors[name].node else set()
        return [user for user in self._users[node] if user not in own]

    def lineage(self, names: set[str]) -> set[str]:
        """These variables, and all that they depend on."""
        found, waiting = set(names), list(names)
        while waiting:
            waiting += (new := self.parents.get(waiting.pop(), set()) - found)
            found |= new
        return found

    def sources(self, *tensors: Tensor) -> set[str]:
        return {*self.model.depends_on(tensor.node for tensor in tensors)}

    def take(self, name: str, stretch: Stretch) -> None:
        for shift in stretch.shifts:
            self._takers[shift].append(name)

    def follow(self, name: str, start: Node, usable: Callable[[set[str], bool], bool]) -> Stretch:
        """The longest stretch from a node. `usable(names, is_scale)` says which variables it may involve."""
        stretch = Stretch(start, np.arange(start.size).reshape(start.shape))
        may_shift = may_multiply = may_divide = True
        while len(users := self.users(stretch.end, name)) == 1:
            node, (user,) = stretch.end, users
            others = [arg for arg in user.args if arg is not node]
            if isinstance(user.op, Read) and not stretch.rearranged and self.product(name, node):
                break
            if is_indexing(user):
                stretch.index = evaluate([user], {node: stretch.index})[0].astype(int)
                stretch.rearranged = True
            elif isinstance(user.op, Read) and isinstance(user.op.placement, Matrix):
                # Of all that follows a product with a basis, only a common factor belongs to each coefficient.
                stretch.index, stretch.rearranged, may_shift = np.zeros(user.shape, int), True, False
            elif user.op not in _ARITHMETIC or user.shape != node.shape or len(others) != len(user.args) - 1:
                break
            elif user.op is ops.negative:
                stretch.affine = Affine(scale=as_tensor(-1.0)).after(stretch.affine)
            elif user.op in (ops.multiply, ops.divide):
                factor = _aligned(others[0], stretch.index, start)
                allowed = may_multiply if user.op is ops.multiply else may_divide and user.args[0] is node
                if factor is None or not allowed or not self._is_free(name, factor, usable, True):
                    break
                scale = factor if user.op is ops.multiply else 1 / factor
                stretch.affine = Affine(scale=scale).after(stretch.affine)
            else:
                if user.op is ops.subtract and user.args[1] is node:
                    stretch.affine = Affine(scale=as_tensor(-1.0)).after(stretch.affine)
                sign = -1.0 if user.op is ops.subtract and user.args[0] is node else 1.0
                for addend in _addends(others[0]):
                    shift = _aligned(addend, stretch.index, start)
                    if may_shift and shift is not None and self._may_shift(name, addend, usable):
                        stretch.affine = Affine(sign * _finite(shift)).after(stretch.affine)
                        stretch.shifts.append(addend)
                    else:
                        # A later scale would move the site's centre, unless what is left out follows this effect.
                        may_multiply &= name in self.lineage(self.sources(Tensor(addend)))
                        may_divide = False
            stretch.end = user
        return stretch

    def _is_free(
        self, name: str, tensor: Tensor, usable: Callable[[set[str], bool], bool], is_scale: bool
    ) -> bool:
        sources = self.sources(tensor)
        return usable(sources, is_scale) and name not in self.lineage(sources)

    def _may_shift(self, name: str, addend: Node, usable: Callable[[set[str], bool], bool]) -> bool:
        """If two crossed effects each made up for a change of the intercept, they would overshoot."""
        takers = () if addend.constant else self._takers[addend]
        unrivalled = all(name in self.lineage({taker}) for taker in takers)
        return unrivalled and self._is_free(name, Tensor(addend), usable, False)

    def running_sum(self, name: str, node: Node) -> Node | None:
        """The cumulative sum along the last axis, if that is the node's only use."""
        match self.users(node, name):
            case [user] if user.op == CumulativeSum(len(node.shape) - 1):
                return user
        return None

    def product(self, name: str, node: Node) -> tuple[Node, Tensor, int] | None:
        """If a node's only use is in a product with a square matrix: that product, the matrix, and the node's axis."""
        users = self.users(node, name)
        if not 0 < len(node.shape) <= 2 or not users:
            return None
        return (
            self._unrolled_product(name, node, users)
            if len(users) > 1
            else self._whole_product(node, users[0])
        )

    def _whole_product(self, node: Node, user: Node) -> tuple[Node, Tensor, int] | None:
        """Equal expressions are one node, so a guess at the product is checked by building it."""
        x, nearby = Tensor(node), [user, *self._users[user]]
        products = [near for near in nearby if isinstance(near.op, Product) or near.op is ops.multiply]
        for arg in (arg for product in products for arg in product.args):
            for source in (arg, *arg.args[:1]) if isinstance(arg.op, Read) else (arg,):
                if len(source.shape) != 2 or source.shape[0] != source.shape[1] or source is node:
                    continue
                for matrix in (Tensor(source), Tensor(source).T):
                    if len(matrix) == node.shape[0] and (found := (matrix @ x).node) in self._graph:
                        return found, matrix, 0
                    if len(matrix) == node.shape[-1] and (found := (x @ matrix.T).node) in self._graph:
                        return found, matrix, -1
        return None

    def _unrolled_product(self, name: str, node: Node, users: list[Node]) -> tuple[Node, Tensor, int] | None:
        """A short axis is unrolled into a sum of slices. The matrix's columns are that sum at the unit vectors."""
        count = len(users)
        places = [user.op.placement for user in users if isinstance(user.op, Read)]
        offsets = sorted(place.offset for place in places if isinstance(place, Strided))
        axis = -1 if offsets == [*range(count)] else 0
        if (
            len(offsets) != count
            or count != node.shape[axis]
            or count > reductions.SHORT_AXIS
            or (axis == 0 and len(node.shape) == 1)
        ):
            return None
        frontier = set(users)
        for later in self._graph:  # In order, until all paths from the slices have met.
            if len(frontier) > 1 and not frontier.isdisjoint(later.args):
                if later.op not in (ops.add, ops.multiply) or later.shape != node.shape:
                    return None
                frontier = frontier - {*later.args} | {later}
        if len(frontier) > 1:
            return None
        (total,) = frontier

        def first_vector(array: Array) -> Array:
            return array if array.ndim == 1 else array[0] if axis else array[:, 0]

        columns = []
        for unit in np.eye(count):
            at = np.broadcast_to(unit if axis else unit[:, None], node.shape)
            (column,) = substitute([total], {node: const(at)})
            columns.append(Tensor(ops.pushed(column, lambda own: movement.view(own, first_vector))))
        return total, stack(columns, -1), axis


def is_indexing(node: Node) -> bool:
    constant_key = all(key.constant for key in node.args[1:])
    return isinstance(node.op, Read) and not isinstance(node.op.placement, Matrix) and constant_key


def _addends(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        if (last := waiting.pop()).op is ops.add:
            waiting += last.args[::-1]
        else:
            yield last


def _finite(shift: Tensor) -> Tensor:
    """A row with no exposure has the offset log(0). It says nothing of its effect, so any other offset will do."""
    graph = walk([shift.node])
    infinite = any(not np.isfinite(value_of(node)).all() for node in graph if node.constant and not node.args)
    if infinite or any(node.op is ops.log for node in graph):
        return fn.where(abs(shift) < np.inf, shift, 0.0)
    return shift


def _aligned(operand: Node, index: Array, start: Node) -> Tensor | None:
    """An operand, laid out like the start of a stretch. None if several of its elements may meet one of those."""
    if not operand.shape:
        return Tensor(operand)
    if index.size > start.size or np.bincount(index.ravel()).max() > 1:
        return None
    places = np.zeros(start.size, int)
    places[index.ravel()] = np.arange(index.size)
    whole = broadcast_to(Tensor(operand), index.shape).node
    return Tensor(movement.take(whole, const(places.reshape(start.shape))))
