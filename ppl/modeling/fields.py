"""`field` and `energy`: values on the sites of a graph, and their Boltzmann weight."""

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import Circle, Support, principal
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.movement import Deposit, Strided
from ppl.expressions.graph.node import (
    Const,
    DType,
    Node,
    Shape,
    const,
    input_names,
    is_number,
    placeholder,
    walk,
)
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import axes_of, joined
from ppl.expressions.numpy_api.shaping import stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor
from ppl.modeling.copies import shared_copies, spans
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import Draft, declaring
from ppl.modeling.graphs import MAX_SITES, Graph, Lattice
from ppl.modeling.variables import ContinuousField, DiscreteField, EdgeEnds, Energy, Levels
from ppl.modeling.variables import Field as FieldVariable
from ppl.native.memory import Array

MAX_FIELD_VALUES = 256
_Declared: TypeAlias = tuple[Callable[..., FieldVariable], Node, list[str], Levels | Support]
"""What a field's `values` decide: how its variable is made, its Input, the names of its axes, and its support."""


class Field(Named):
    """What `field` returns: a `Tensor` with one value on each site of a graph."""

    __slots__ = ("_variable", "copies", "graph")
    graph: Lattice | Graph
    copies: Shape
    """The lengths of the leading axes that run over its copies."""
    _variable: FieldVariable

    def pairs(self, offsets: Iterable[Any] | None = None) -> tuple[Tensor, Tensor]:
        """The values at the two ends of every edge, in the order of `graph.edges`, after any axes of copies.

        On a lattice, `offsets` such as [(1, 1), (1, -1)] pair each site with those that far from it instead, in
        the order of `graph.with_bonds(offsets).edges`. Where a cell has several sites, they are bonds.
        """
        graph = self.graph
        if offsets is not None:
            if not isinstance(graph, Lattice):
                raise TypeError(
                    "offsets need a ppl.Lattice. On a Graph, index the field with its sites: x[i], x[j]."
                )
            graph = graph.with_bonds(offsets)
        if (
            isinstance(self._variable, ContinuousField)
            and isinstance(graph, Lattice)
            and graph.cell_size == 1
            and graph.kind != "honeycomb"
        ):
            u, v = _by_slices(self.node, graph, self.copies)
        else:
            whole = (self._variable if offsets is None else replace(self._variable, graph=graph)).whole_graph
            shape = (*self.copies, graph.n_edges)
            u, v = (self._at(Node(EdgeEnds(whole, side), (), shape, "int")) for side in (0, 1))
        return self._labelled(u), self._labelled(v)

    def _at(self, sites: Node) -> Node:
        event = self.shape[len(self.copies) + len(self.graph.shape) :]
        if not event:
            return movement.take(self.node, sites)
        columns = Tensor(self.node).reshape(self._variable.n_sites, -1).T
        taken = stack([Tensor(movement.take(column.node, sites)) for column in columns], -1)
        return movement.reshape(taken.node, (*sites.shape, *event))

    def _labelled(self, node: Node) -> Tensor:
        """An array whose leading axes are the field's copies."""
        own = self._dimensions.axes(self.dims[: len(self.copies)])
        return Tensor(node, (*own, *[None] * (len(node.shape) - len(own))) if own else ())

    def components(self) -> Tensor:
        """The values as numbers that can be added and multiplied: angles become (cos, sin), along a last axis."""
        x, field = Tensor(self.node), self._variable
        has_angles = isinstance(field, ContinuousField) and field.has_angles
        return self._labelled((stack([fn.cos(x), fn.sin(x)], -1) if has_angles else x).node)


def _by_slices(node: Node, lattice: Lattice, copies: Shape) -> tuple[Node, Node]:
    """The two ends of the edges as blocks of sites, which compiled code makes faster than gathers."""
    event, start = node.shape[len(copies) + len(lattice.shape) :], 0
    # A site's components join the last axis, so that the blocks run along whole rows.
    width = math.prod(event)
    rows = movement.reshape(node, (*copies, *lattice.shape[:-1], lattice.shape[-1] * width))
    by_copy = movement.contiguous((*copies, lattice.n_edges * width)).strides[:-1]
    ends: tuple[list[Deposit], list[Deposit]] = [], []
    for step in (step for step in lattice.steps if lattice.origins(step).any()):
        *axes, last = zip(lattice.shape, step, lattice.periodic)
        runs = [_runs(*axis) for axis in (*axes, (last[0] * width, last[1] * width, last[2]))]
        box = tuple(sum(length for *_, length in own) for own in runs)
        strides = movement.contiguous(box).strides
        origins = tuple(slice(own[0][1], own[0][1] + length) for own, length in zip(runs, box))
        firsts = movement.view(rows, operator.itemgetter((..., *origins)))
        ends[0].append(Deposit(Strided(start, by_copy + strides), firsts))
        for block in itertools.product(*runs):
            placement = Strided(
                start + sum(run[0] * stride for run, stride in zip(block, strides)), by_copy + strides
            )
            partners = tuple(slice(partner, partner + length) for _, _, partner, length in block)
            ends[1].append(Deposit(placement, movement.view(rows, operator.itemgetter((..., *partners)))))
        start += math.prod(box)
    u, v = (movement.accumulate((*copies, lattice.n_edges, *event), parts) for parts in ends)
    return u, v


def _runs(side: int, move: int, wraps: bool) -> list[tuple[int, int, int, int]]:
    """Along one axis, the stretches of pairs: (place among the pairs, first site, its partner, length)."""
    if wraps:
        move %= side
        runs = [(0, 0, move, side - move), (side - move, side - move, 0, move)]
    else:
        runs = [(0, max(-move, 0), max(move, 0), side - abs(move))]
    return [run for run in runs if run[-1] > 0]


def field(
    name: str,
    graph: Lattice | Graph | int,
    *,
    values: Any = (-1, 1),
    observed: Any = None,
    dims: Dims = None,
    copies: int | Mapping[str, Any] | None = None,
) -> Field:
    """A value on each site of a `graph`, or of that many sites with no edges. An `energy` gives the field its law.

    `values` lists 2 to 256 numbers, which are equally likely but for the energies. Or it is a continuous
    distribution, the measure on each site: `ppl.Circle()` for angles, `ppl.Sphere(3)` for unit vectors along a
    last axis, `ppl.Normal(0, 1)` or any other. `observed` gives the field's data, and `dims` names its axes.
    `name` is what results call it.

    `copies` puts independent copies of the field on leading axes: a number of them along the dimension "copy", or
    a length or labels for each of some dimensions, as in `{"disorder": 100, "replica": 2}`.
    """
    with declaring("field", name) as draft:
        if isinstance(graph, int | np.integer):
            graph = Graph(int(graph), np.zeros((0, 2), int))
        if not isinstance(graph, Lattice | Graph):
            raise TypeError(f"Expected a ppl.Lattice, a ppl.Graph or a number of sites, not {graph!r}.")
        if isinstance(values, type) and issubclass(values, Distribution):
            raise TypeError(f"values is the class {values.__name__}. Call it: ppl.{values.__name__}(...).")
        lengths = _copy_dims(draft, copies, graph)
        declare = _continuous if isinstance(values, Distribution) else _discrete
        kind, node, names, support = declare(draft, name, graph, values, dims, lengths)
        data = None
        if observed is not None:
            data = const(_observations(observed, support, node.shape, bool(lengths)), node.dtype)
        variable = draft.add(name, kind, node, names, graph=graph, data=data, copies=tuple(lengths.values()))
        sites, axes = len(variable.copies) + len(graph.shape), axes_of(observed)
        labels = draft.aligned(list(variable.dims[:sites]), graph, "The graph")
        joined(labels, axes[:sites] if len(axes) == len(variable.shape) else axes, "The observed field")
    result = Field(variable.node, variable.dims, draft.dimensions)
    result.graph, result.copies, result._variable = graph, variable.copies, variable
    return result


def _copy_dims(draft: Draft, copies: Any, graph: Lattice | Graph) -> dict[str, int]:
    """The name and the length of each axis of copies."""
    if copies is None:
        return {}
    given = copies if isinstance(copies, Mapping) else {"copy": copies}
    for value in given.values():
        is_count = isinstance(value, int | np.integer) and not isinstance(value, bool) and value > 0
        if not is_count and not (given is copies and np.ndim(value) and len(value)):
            raise ValueError(
                "copies must be a whole number from 1, or a dict of such numbers or of labels, as in "
                f"{{'disorder': 100, 'replica': 2}}: got {copies!r}."
            )
    sizes = {dim: draft.dimensions.sizes[dim] for dim in draft.dimensions.declare(given)}
    if (count := math.prod(sizes.values())) * graph.n > MAX_SITES:
        raise ValueError(
            f"{count:,} copies of {graph.n:,} sites are more than the {MAX_SITES:,} that a field holds."
        )
    draft.has_copies = True
    return sizes


def _stacked(name: str, copies: dict[str, int], shape: Shape, names: list[str]) -> tuple[Shape, list[str]]:
    """The shape and the dimensions of all copies, from those of one."""
    if repeated := [dim for dim in names if dim in copies]:
        raise ValueError(f"{repeated[0]!r} is in both copies and dims. dims names the axes of one copy.")
    names = names or [f"{name}_dim_{axis}" for axis in range(len(shape))]
    return (*copies.values(), *shape), [*copies, *names]


def _discrete(
    draft: Draft, name: str, graph: Lattice | Graph, values: Any, dims: Dims, copies: dict[str, int]
) -> _Declared:
    levels = as_array(values, "values").astype(float)
    distinct = levels.ndim == 1 and np.isfinite(levels).all() and len(set(levels)) == len(levels)
    if not distinct or not 2 <= len(levels) <= MAX_FIELD_VALUES:
        raise ValueError(
            f"values must be 2 to {MAX_FIELD_VALUES} different finite numbers, or a continuous distribution, "
            f"not {values!r}."
        )
    dtype: DType = "int" if (levels == np.floor(levels)).all() and abs(levels).max() < 2**31 else "float"
    shape, names = _stacked(name, copies, *draft.shape(dims, graph.shape, ()))
    node = placeholder(name, shape, dtype, (float(levels.min()), float(levels.max())))
    support = Levels(tuple(levels.tolist()))
    return functools.partial(DiscreteField, support=support), node, names, support


def _continuous(
    draft: Draft, name: str, graph: Lattice | Graph, dist: Distribution, dims: Dims, copies: dict[str, int]
) -> _Declared:
    if dist.support.discrete:
        raise ValueError(
            f"{type(dist).__name__} is discrete. List the values, as in values=(0, 1), and put their weights in "
            "an energy."
        )
    if len(dist.event_shape) < dist.event_ndim:
        raise ValueError(f"{type(dist).__name__} does not say how many components a site has.")
    shape, names = graph.shape + dist.event_shape, draft.dimensions.declare(dims)
    if len(names) == len(graph.shape):  # The axes of a site's components need no names.
        names += [f"{name}_dim_{axis}" for axis in range(len(names), len(shape))]
    shape, names = _stacked(name, copies, *draft.shape(names, shape, ()))
    node = draft.random(name, dist, shape, "The field's")
    dist.require_aligned(draft.dimensions.axes(names))
    kind = functools.partial(ContinuousField, dist=dist, term=dist.term(Tensor(node)).node)
    return kind, node, names, dist.support


def _observations(data: Any, support: Levels | Support, shape: Shape, has_copies: bool) -> Array:
    values = as_array(data, "observed field")
    if values.shape != shape:
        raise ValueError(
            f"The graph{' with its copies' * has_copies} has shape {shape}, but the observed field has {values.shape}."
            + " For a stack of configurations, give copies=." * (values.shape[-len(shape) :] == shape)
        )
    if not (bad := ~np.isfinite(values)).any():
        values = principal(values) if isinstance(support, Circle) else values
        bad = support.violations(values)
    if bad.any():
        raise ValueError(f"The observed field has {first(bad, values)}, which is not {support}.")
    return values


def energy(name: str, expr: Operand, *, beta: Operand = 1.0) -> Tensor:
    """Weight the fields in `expr` by exp(-beta * expr), normalised, and record it as `name`. An array is summed.

    If the fields have copies, `expr` has one number for each, which depends on that copy alone.
    """
    with declaring("energy", name) as draft:
        node, inverse_temperature = draft.expression(expr), draft.expression(beta, "beta")
        if inverse_temperature.shape:
            raise ValueError(
                f"beta must be one number, but has shape {inverse_temperature.shape}. Put weights in the energy."
            )
        used = [draft.variables[source] for source in input_names([node])]
        if copied := [own for own in used if isinstance(own, FieldVariable) and own.copies]:
            dims = _energy_dims(node, copied)
        else:
            node, dims = movement.sum_over(node), []
        empty = is_number(node, 0)  # A sum over a graph that has no edges.
        if not empty and not any(isinstance(variable, FieldVariable) for variable in used):
            raise ValueError("It involves no field. To add a term in other variables, use ppl.factor.")
        _warn_of_unused_weights(name, node)
        term = node if empty else ops.multiply(ops.negative(inverse_temperature), node)
        draft.add(name, Energy, node, dims, term=term, beta=inverse_temperature)
    return Tensor(node, draft.dimensions.axes(dims))


def _energy_dims(node: Node, fields: Sequence[FieldVariable]) -> list[str]:
    """The dimensions of the fields' copies, once an energy is seen to have one number of its own for each."""
    (dims, shape), name = shared_copies(fields), fields[0].name
    if others := [own for own in fields if own.copies != shape]:
        raise ValueError(
            f"Its fields {[own.name for own in fields]} have different copies. Give them all the same copies= as "
            f"{others[0].name!r}."
        )
    if node.shape != shape:
        raise ValueError(
            f"Field {name!r} has the copies {dict(zip(dims, shape))}, so the energy needs the shape {shape}, but it "
            f"has {node.shape}. Sum over the sites or the edges alone, as in (u * v).sum(-1)."
        )
    for span in spans([node], [own.node for own in fields], math.prod(shape)) or ():
        for element in span.strays(shape, len(shape))[:1]:
            raise ValueError(
                f"The energy of copy {list(map(int, np.unravel_index(element, shape)))} depends on other copies of "
                f"{name!r}. Look for a .sum() or .mean() that lacks its axis=. To couple copies, use a ppl.factor."
            )
    return list(dims)


def _warn_of_unused_weights(name: str, expr: Node) -> None:
    """An energy means what it says, so edge weights count only as a factor that the user writes."""
    nodes = walk([expr])
    sizes = [node.size for node in nodes if isinstance(node.op, Const)]
    for graph, edges in {(node.op.graph, node.shape[-1]) for node in nodes if isinstance(node.op, EdgeEnds)}:
        weighted = isinstance(graph, Graph) and len(np.unique(graph.weights)) > 1
        if weighted and all(size % edges for size in sizes):
            warnings.warn(
                f"The graph has edge weights, but energy {name!r} does not use them. Multiply by them, as in "
                "(graph.weights * u * v).sum(). If that is not meant, build the graph without weights: "
                "ppl.Graph(graph.n, graph.edges).",
                stacklevel=3,
            )
