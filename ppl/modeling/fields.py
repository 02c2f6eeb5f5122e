"""`field` and `energy`: values on the sites of a graph, and their Boltzmann weight."""

import itertools
import math
import operator
import warnings
from collections.abc import Iterable
from typing import Any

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
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import Draft, declaring
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.variables import ContinuousField, DiscreteField, EdgeEnds, Energy, Levels, Variable
from ppl.modeling.variables import Field as FieldVariable
from ppl.native.memory import Array

MAX_FIELD_VALUES = 256


class Field(Named):
    """One value on each site of a graph."""

    __slots__ = ("_has_angles", "_is_continuous", "graph")
    graph: Lattice | Graph
    _has_angles: bool
    _is_continuous: bool

    def pairs(self, offsets: Iterable[Any] | None = None) -> tuple[Tensor, Tensor]:
        """The values at the two ends of every edge, in the order of `graph.edges`.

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
            self._is_continuous
            and isinstance(graph, Lattice)
            and graph.cell_size == 1
            and graph.kind != "honeycomb"
        ):
            return _by_slices(self.node, graph)
        ends = (Node(EdgeEnds(graph, side), (), (graph.n_edges,), "int") for side in (0, 1))
        u, v = map(self._at, ends)
        return u, v

    def _at(self, sites: Node) -> Tensor:
        event = self.shape[len(self.graph.shape) :]
        if not event:
            return Tensor(movement.take(self.node, sites))
        columns = Tensor(self.node).reshape(self.graph.n, -1).T
        return stack([Tensor(movement.take(column.node, sites)) for column in columns], -1).reshape(
            -1, *event
        )

    def components(self) -> Tensor:
        """The values as numbers that can be added and multiplied: angles become (cos, sin), along a last axis."""
        x = Tensor(self.node)
        return stack([fn.cos(x), fn.sin(x)], -1) if self._has_angles else x


def _by_slices(node: Node, lattice: Lattice) -> tuple[Tensor, Tensor]:
    """The two ends of the edges as copies of blocks of sites, which compiled code makes faster than gathers."""
    event, start = node.shape[len(lattice.shape) :], 0
    width = math.prod(
        event
    )  # A site's components join the last axis, so that the copies run along whole rows.
    rows = movement.reshape(node, (*lattice.shape[:-1], lattice.shape[-1] * width))
    ends: tuple[list[Deposit], list[Deposit]] = [], []
    for step in (step for step in lattice.steps if lattice.origins(step).any()):
        *axes, last = zip(lattice.shape, step, lattice.periodic)
        runs = [_runs(*axis) for axis in (*axes, (last[0] * width, last[1] * width, last[2]))]
        box = tuple(sum(length for *_, length in own) for own in runs)
        strides = movement.contiguous(box).strides
        origins = tuple(slice(own[0][1], own[0][1] + length) for own, length in zip(runs, box))
        ends[0].append(Deposit(Strided(start, strides), movement.view(rows, operator.itemgetter(origins))))
        for block in itertools.product(*runs):
            placement = Strided(start + sum(run[0] * stride for run, stride in zip(block, strides)), strides)
            partners = tuple(slice(partner, partner + length) for _, _, partner, length in block)
            ends[1].append(Deposit(placement, movement.view(rows, operator.itemgetter(partners))))
        start += math.prod(box)
    u, v = (Tensor(movement.accumulate((lattice.n_edges, *event), parts)) for parts in ends)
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
    name: str, graph: Lattice | Graph | int, *, values: Any = (-1, 1), observed: Any = None, dims: Dims = None
) -> Field:
    """A value on each site of a `graph`, or of that many sites with no edges. An `energy` gives the field its law.

    `values` lists 2 to 256 numbers, which are equally likely but for the energies. Or it is a continuous
    distribution, the measure on each site: `ppl.Circle()` for angles, `ppl.Sphere(3)` for unit vectors along a
    last axis, `ppl.Normal(0, 1)` or any other. `observed` gives the field's data, and `dims` names its axes.
    """
    with declaring("field", name) as draft:
        if isinstance(graph, int | np.integer):
            graph = Graph(int(graph), np.zeros((0, 2), int))
        if not isinstance(graph, Lattice | Graph):
            raise TypeError(f"Expected a ppl.Lattice, a ppl.Graph or a number of sites, not {graph!r}.")
        if isinstance(values, type) and issubclass(values, Distribution):
            raise TypeError(f"values is the class {values.__name__}. Call it: ppl.{values.__name__}(...).")
        declare = _continuous if isinstance(values, Distribution) else _discrete
        variable = declare(draft, name, graph, values, observed, dims)
        sites, axes = len(graph.shape), axes_of(observed)
        labels = draft.aligned(list(variable.dims[:sites]), graph, "The graph")
        joined(labels, axes[:sites] if len(axes) == len(variable.shape) else axes, "The observed field")
    result = Field(variable.node, variable.dims, draft.dimensions)
    result.graph, result._has_angles = graph, isinstance(variable, ContinuousField) and variable.has_angles
    result._is_continuous = isinstance(variable, ContinuousField)
    return result


def _discrete(
    draft: Draft, name: str, graph: Lattice | Graph, values: Any, observed: Any, dims: Dims
) -> Variable:
    levels = as_array(values, "values").astype(float)
    distinct = levels.ndim == 1 and np.isfinite(levels).all() and len(set(levels)) == len(levels)
    if not distinct or not 2 <= len(levels) <= MAX_FIELD_VALUES:
        raise ValueError(
            f"values must be 2 to {MAX_FIELD_VALUES} different finite numbers, or a continuous distribution, "
            f"not {values!r}."
        )
    dtype: DType = "int" if (levels == np.floor(levels)).all() and abs(levels).max() < 2**31 else "float"
    shape, names = draft.shape(dims, graph.shape, ())
    node = placeholder(name, shape, dtype, (float(levels.min()), float(levels.max())))
    support = Levels(tuple(levels.tolist()))
    data = None if observed is None else const(_observations(observed, support, shape), dtype)
    return draft.add(name, DiscreteField, node, names, graph=graph, support=support, data=data)


def _continuous(
    draft: Draft, name: str, graph: Lattice | Graph, dist: Distribution, observed: Any, dims: Dims
) -> Variable:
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
    names = draft.shape(names, shape, ())[1]
    node = draft.random(name, dist, shape, "The field's")
    dist.require_aligned(draft.dimensions.axes(names))
    data = None if observed is None else const(_observations(observed, dist.support, shape), "float")
    term = dist.term(Tensor(node)).node
    return draft.add(name, ContinuousField, node, names, graph=graph, dist=dist, term=term, data=data)


def _observations(data: Any, support: Levels | Support, shape: Shape) -> Array:
    values = as_array(data, "observed field")
    if values.shape != shape:
        raise ValueError(f"The graph has shape {shape}, but the observed field has {values.shape}.")
    if not (bad := ~np.isfinite(values)).any():
        values = principal(values) if isinstance(support, Circle) else values
        bad = support.violations(values)
    if bad.any():
        raise ValueError(f"The observed field has {first(bad, values)}, which is not {support}.")
    return values


def energy(name: str, expr: Operand, *, beta: Operand = 1.0) -> Tensor:
    """Weight the fields in `expr` by exp(-beta * expr), normalised. An array is summed."""
    with declaring("energy", name) as draft:
        node, inverse_temperature = (
            movement.sum_over(draft.expression(expr)),
            draft.expression(beta, "beta"),
        )
        if inverse_temperature.shape:
            raise ValueError(
                f"beta must be one number, but has shape {inverse_temperature.shape}. Put weights in the energy."
            )
        used = [draft.variables[source] for source in input_names([node])]
        empty = is_number(node, 0)  # A sum over a graph that has no edges.
        if not empty and not any(isinstance(variable, FieldVariable) for variable in used):
            raise ValueError("It involves no field. To add a term in other variables, use ppl.factor.")
        _warn_of_unused_weights(name, node)
        term = node if empty else ops.multiply(ops.negative(inverse_temperature), node)
        draft.add(name, Energy, node, [], term=term, beta=inverse_temperature)
    return Tensor(node)


def _warn_of_unused_weights(name: str, expr: Node) -> None:
    """An energy means what it says, so edge weights count only as a factor that the user writes."""
    nodes = walk([expr])
    sizes = [node.size for node in nodes if isinstance(node.op, Const)]
    for graph in {node.op.graph for node in nodes if isinstance(node.op, EdgeEnds)}:
        weighted = isinstance(graph, Graph) and len(np.unique(graph.weights)) > 1
        if weighted and all(size % graph.n_edges for size in sizes):
            warnings.warn(
                f"The graph has edge weights, but energy {name!r} does not use them. Multiply by them, as in "
                "(graph.weights * u * v).sum(). If that is not meant, build the graph without weights: "
                "ppl.Graph(graph.n, graph.edges).",
                stacklevel=3,
            )
