"""`field` and `energy`: values on the sites of a graph, and their Boltzmann weight."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import as_array, first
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
from ppl.expressions.numpy_api.axes import axes_of, joined
from ppl.expressions.numpy_api.tensor import Operand, Tensor
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import declaring
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.variables import EdgeEnds, Energy, Levels
from ppl.modeling.variables import Field as FieldVariable
from ppl.native.memory import Array

MAX_FIELD_VALUES = 256


class Field(Named):
    """One value on each site of a graph."""

    __slots__ = ("graph",)
    graph: Lattice | Graph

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
        ends = (Node(EdgeEnds(graph, side), (), (graph.n_edges,), "int") for side in (0, 1))
        u, v = (Tensor(movement.take(self.node, sites)) for sites in ends)
        return u, v

    def components(self) -> Tensor:
        """The values as numbers whose products make sense."""
        return Tensor(self.node)


def field(
    name: str, graph: Lattice | Graph | int, *, values: Any = (-1, 1), observed: Any = None, dims: Dims = None
) -> Field:
    """One of `values` on each site. Its law is uniform until an `energy` says otherwise."""
    with declaring("field", name) as draft:
        if isinstance(graph, int | np.integer):
            graph = Graph(int(graph), np.zeros((0, 2), int))
        if not isinstance(graph, Lattice | Graph):
            raise TypeError(f"Expected a ppl.Lattice, a ppl.Graph or a number of sites, not {graph!r}.")
        levels = as_array(values, "values").astype(float)
        distinct = levels.ndim == 1 and np.isfinite(levels).all() and len(set(levels)) == len(levels)
        if not distinct or not 2 <= len(levels) <= MAX_FIELD_VALUES:
            raise ValueError(
                f"values must be 2 to {MAX_FIELD_VALUES} different finite numbers, not {values!r}."
            )
        dtype: DType = "int" if (levels == np.floor(levels)).all() and abs(levels).max() < 2**31 else "float"
        shape, names = draft.shape(dims, graph.shape, ())
        node = placeholder(name, shape, dtype, (float(levels.min()), float(levels.max())))
        data = None if observed is None else const(field_values(observed, levels, shape), dtype)
        joined(draft.aligned(names, graph, "The graph"), axes_of(observed), "The observed field")
        variable = draft.add(
            name, FieldVariable, node, names, graph=graph, support=Levels(tuple(levels.tolist())), data=data
        )
    result = Field(node, variable.dims, draft.dimensions)
    result.graph = graph
    return result


def field_values(data: Any, levels: Array, shape: Shape) -> Array:
    values = as_array(data, "observed field")
    if values.shape != shape:
        raise ValueError(f"The graph has shape {shape}, but the observed field has {values.shape}.")
    if (bad := ~np.isin(values, levels)).any():
        raise ValueError(f"The observed field has {first(bad, values)}, which is not in {levels.tolist()}.")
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
