"""A sum of terms, as one number for each independent copy of some fields."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, Shape, const, dependents, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.density import Density
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.replica import Replica
from ppl.lowering.space import Space
from ppl.modeling.copies import independent_axes, own_axes, shared_copies, spans
from ppl.native.memory import Array, address_of


def independent_shape(density: Density, names: Sequence[str]) -> Shape:
    """The leading axes of a block along which its copies are independent, given the other blocks. Often ()."""

    def find() -> Shape:
        _, shape = shared_copies([density.space.model.variables[name] for name in names])
        if not shape:
            return ()
        terms, raws = density.conditional(names), [density.space.raw[name] for name in names]
        scales = [term.scale for term in terms]
        if not dependents(walk(scales), raws).isdisjoint(scales):
            return ()
        return shape[: independent_axes([term.values for term in terms], raws, shape)]

    return density.cached(("independent copies", *names), find)


def count_copies(density: Density, names: Sequence[str]) -> int:
    """How many independent copies a block is. It is 1 if it has none, or if something joins them."""
    return math.prod(independent_shape(density, names))


def independent_dims(density: Density, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For some recorded quantities, the dimensions along which their elements are of independent copies."""
    space, found = density.space, {}
    shape, raws = independent_shape(density, space.model.latents), list(space.raw.values())
    dims, _ = shared_copies([space.model.variables[name] for name in space.raw])
    for name in names:
        own = space.model.variables[name].dims[: own_axes(space.recorded(name), raws, shape)]
        found[name] = tuple(dim for dim, expected in zip(own, dims) if dim == expected)
    return found


def by_copy(space: Space, names: Sequence[str], terms: Sequence[WeightedTerm], count: int) -> Node:
    """The sum of the terms in each of `count` independent copies of a block. A constant is shared equally."""
    found = spans([term.values for term in terms], [space.raw[name] for name in names], count)
    assert found is not None
    parts = [const(np.zeros(count))]
    for (scale, values), span in zip(terms, found):
        if (span.last < 0).all():
            own = ops.divide(movement.sum_over(values), count)
        elif values.size % count == 0 and not span.strays((count,), 1).size:
            own = _row_sums(values, count)
        else:
            own = movement.scatter(values, np.maximum(span.last, 0), (count,))
        parts.append(ops.multiply(scale, own))
    return with_counts(space, [add_all(parts)])[0]


def _row_sums(values: Node, count: int) -> Node:
    leading = [axes for axes in range(len(values.shape) + 1) if math.prod(values.shape[:axes]) == count]
    if not leading:
        values, leading = movement.reshape(values, (count, values.size // count)), [1]
    return movement.ravel(movement.sum_over(values, range(leading[0], len(values.shape))))


def totals(density: Density) -> Program:
    """Writes the log-density of each independent copy of the whole model, at a replica's own values."""
    names = list(density.space.raw)

    def build() -> Program:
        found = by_copy(density.space, names, density.weighted_terms, count_copies(density, names))
        return Program(vector=sums.defined(found))

    return density.cached("totals by copy", build)


def log_densities(density: Density, names: tuple[str, ...]) -> Program:
    """Writes the log-density of each independent copy of a block, at the position that is its argument."""

    def build() -> Program:
        found = by_copy(density.space, names, density.conditional(names), count_copies(density, names))
        position, (vector,) = density.flattened(names, [found])
        return Program(argument=position, vector=sums.defined(vector))

    return density.cached((names, "by copy"), build)


def stretches(replica: Replica, count: int) -> Array:
    """Rows (first byte, bytes in a copy): where the variables lie in the buffer of `count` independent copies."""
    if count == 1:
        return np.array([[0, replica.buffer.size]])
    start, arrays = address_of(replica.buffer), [replica[name] for name in replica.order]
    return np.array([[address_of(array) - start, array.nbytes // count] for array in arrays], np.int64)
