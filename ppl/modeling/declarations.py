"""What a model function calls. Each declaration is checked as it is made."""

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, ParamSpec

import numpy as np

from ppl.distributions.base import Distribution
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import as_array, first, position
from ppl.expressions.graph.finite import checked_nodes
from ppl.expressions.graph.node import (
    Const,
    DType,
    Input,
    Node,
    Shape,
    const,
    input_names,
    is_number,
    placeholder,
    walk,
)
from ppl.expressions.numpy_api.axes import Axes, axes_of, joined
from ppl.expressions.numpy_api.columns import deferring, explaining_polars
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_node
from ppl.modeling.arguments import numeric_arguments
from ppl.modeling.dimensions import Dimensions, Dims, Named, as_shape, check_name
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.joint import Model
from ppl.modeling.variables import Derived, EdgeEnds, Energy, Factor, Levels, Likelihood, Prior, Variable
from ppl.modeling.variables import Field as FieldVariable
from ppl.native.memory import Array

P = ParamSpec("P")
MAX_FIELD_VALUES = 256


class _Draft:
    """A model while its function runs."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.dimensions = Dimensions()
        self.checked: set[Node] = set()

    def check(self, roots: Iterable[Node]) -> None:
        """Refuse data that are not finite, and variables of another model."""
        for node in checked_nodes(roots, self.checked):
            if isinstance(node.op, Input):
                raise ValueError(f"It uses {node.op.name!r}, which is a variable of another model.")

    def shape(self, dims: Dims, shape: Any, default: Shape) -> tuple[Shape, list[str]]:
        """The declared shape, and the names of its axes if it has any."""
        names = self.dimensions.declare(dims)
        found = default if shape is None else as_shape(shape)
        if names and shape is None and all(name in self.dimensions.sizes for name in names):
            return tuple(self.dimensions.sizes[name] for name in names), names
        if names and len(names) != len(found):
            raise ValueError(
                f"dims names the axes {tuple(names)}, but the shape is {found}. "
                "Name every axis, and give a new dimension its labels: dims={name: labels}."
            )
        for name, size in zip(names, found):
            self.dimensions.resize(name, size)
        return found, names

    def aligned(self, names: list[str], value: Any, what: str) -> Axes:
        """A variable's axes, once the labels of the value that it is given are seen to agree with them."""
        return joined(self.dimensions.axes(names), axes_of(value), what)

    def add(
        self, name: str, cls: Callable[..., Variable], node: Node, dims: list[str], **details: Any
    ) -> Variable:
        axes = tuple(dims or (f"{name}_dim_{k}" for k in range(len(node.shape))))
        for axis, size in zip(axes, node.shape):
            self.dimensions.resize(axis, size)
        for clash in (name, *axes):
            if clash in self.dimensions.sizes and (clash == name or clash in self.variables):
                raise ValueError(f"{clash!r} names both a variable and a dimension. Rename one.")
        self.checked.add(node)
        self.variables[name] = cls(name, node, axes, **details)
        return self.variables[name]


_current: contextvars.ContextVar[_Draft] = contextvars.ContextVar("model")


@contextlib.contextmanager
def _declaring(noun: str, name: str) -> Iterator[_Draft]:
    """The current draft. An error raised inside is told as being about this variable."""
    if (draft := _current.get(None)) is None:
        raise RuntimeError(f"ppl.{noun} belongs inside a function that is decorated with @ppl.model.")
    if check_name(name, "variable") in draft.variables:
        raise ValueError(
            f"The name {name!r} is declared twice. In a loop, write f'{name}{{i}}', or use shape=."
        )
    try:
        yield draft
    except (ValueError, TypeError, IndexError) as error:
        error.args = (f"{noun} {name!r}: {error}",)
        raise


def model(function: Callable[P, object]) -> Callable[P, Model]:
    """Make a function of data into one that returns a `Model`. Calling it runs it once and checks it."""
    declared = inspect.signature(function).parameters.values()
    positional = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    @functools.wraps(function)
    def build(*args: P.args, **options: P.kwargs) -> Model:
        draft = _Draft()
        if _current.get(None) is not None:
            raise RuntimeError(
                f"{function.__name__} is a model, called inside another. To share declarations, "
                "put them in a plain function, without @ppl.model."
            )
        token = _current.set(draft)
        try:
            with explaining_polars():
                function(*map(deferring, args), **{name: deferring(value) for name, value in options.items()})
        finally:
            _current.reset(token)
        data = [v.data for v in draft.variables.values() if isinstance(v, Likelihood) and v.data is not None]
        arguments = numeric_arguments(dict(zip(positional, args)) | options, [*data, *draft.checked])
        return Model(function.__name__, draft.variables, draft.dimensions, arguments=arguments)

    vars(build)["builds_model"] = True  # For the advice to a user who forgets to call it.
    return build


def _random(draft: _Draft, name: str, dist: Distribution, shape: Shape, whose: str) -> Node:
    """The Input for a variable with this distribution, once that is checked."""
    dist.check()
    draft.check(dist.parameter_nodes())
    own, event = dist.shape, dist.event_shape
    batch, rank = dist.batch_shape, len(shape) - dist.event_ndim
    fits = len(batch) <= rank and all(m in (1, n) for m, n in zip(batch[::-1], shape[:rank][::-1]))
    if not fits or shape[len(shape) - len(event) :] != event:
        column = (len(own) == 2 and own[1] == 1) or (len(shape) == 2 and shape[1] == 1) or own == shape * 2
        hint = " A column of shape (N, 1) does not match a vector (N,): flatten it with .ravel()." * column
        hint += f" It needs {dist.event_ndim} more axis for each draw: give shape= or dims=." * (
            rank < len(batch) and not event and dist.event_ndim > 0
        )
        raise ValueError(f"{whose} shape is {shape}, but the distribution's is {own}.{hint}")
    return placeholder(name, shape, "int" if dist.support.discrete else "float", dist.support.bounds())


def _distribution(dist: object) -> Distribution:
    if not isinstance(dist, Distribution):
        raise TypeError(f"Expected a distribution such as ppl.Normal(0, 1), not {dist!r}.")
    return dist


def prior(
    name: str, dist: Distribution, *, shape: Any = None, dims: Dims = None, noncentered: bool = False
) -> Named:
    """A latent variable. With `noncentered`, samplers move its standardised form; results keep the variable."""
    with _declaring("prior", name) as draft:
        full, names = draft.shape(dims, shape, _distribution(dist).shape)
        if 0 in full:
            raise ValueError(f"Its shape {full} has no elements.")
        node = _random(draft, name, dist, full, "The declared")
        dist.require_aligned(draft.dimensions.axes(names))
        if noncentered:
            dist.standardized()
        term = dist.term(Tensor(node)).node
        variable = draft.add(name, Prior, node, names, dist=dist, term=term, noncentered=noncentered)
    return Named(node, variable.dims, draft.dimensions)


def likelihood(
    name: str,
    dist: Distribution,
    data: Any,
    *,
    shape: Any = None,
    dims: Dims = None,
    missing: Literal["error", "omit"] = "error",
) -> Named:
    """Observed data, or None to simulate or predict them.

    Masked entries are left out, and so are NaN and null with `missing="omit"`. `predict` imputes them.
    """
    with _declaring("likelihood", name) as draft:
        values, absent = (None, None) if data is None else _observations(data, missing)
        own = _distribution(dist).shape
        full, names = draft.shape(dims, shape, own if values is None else values.shape)
        if values is not None and values.shape != full:
            raise ValueError(f"The declared shape is {full}, but the data's is {values.shape}.")
        node = _random(draft, name, dist, full, "The declared" if values is None else "The data's")
        dist.require_aligned(draft.aligned(names, data, "The observed array"))
        if values is None:
            observed, term = None, dist.term(Tensor(node)).node
        else:
            bad = dist.support.violations(values) & (True if absent is None else ~absent)
            if bad.any():
                raise ValueError(
                    f"{type(dist).__name__} data must be {dist.support}, but have {first(bad, values)}."
                )
            observed = const(values, node.dtype)
            term = dist.term(Tensor(observed)).node if absent is None else _present(dist, observed, absent)
        variable = draft.add(
            name, Likelihood, node, names, dist=dist, term=term, data=observed, missing=absent
        )
    return Named(node, variable.dims, draft.dimensions)


def _observations(data: Any, missing: str) -> tuple[Array, Array | None]:
    """The data with NaN in what is missing, and where that is, if anywhere."""
    if missing not in ("error", "omit"):
        raise ValueError(f"missing must be 'error' or 'omit', not {missing!r}.")
    if isinstance(data, Tensor) and not data.node.constant:
        raise TypeError(
            "Its data depend on a variable. Write ppl.factor(name, dist.logp(expression)) for that."
        )
    masked = isinstance(data, np.ma.MaskedArray)
    values = as_array(data.data if masked else data).astype(float, copy=False)
    absent = np.asarray(
        (np.ma.getmaskarray(data) if masked else False) | (np.isnan(values) & (missing == "omit"))
    )
    if (bad := ~np.isfinite(values) & ~absent).any():
        hint = " To leave missing values out, pass missing='omit' or a masked array." * bool(
            np.isnan(values[bad]).any()
        )
        raise ValueError(f"The data have {first(bad, values)}.{hint}")
    return (np.where(absent, np.nan, values), absent) if absent.any() else (values, None)


def _present(dist: Distribution, data: Node, absent: Array) -> Node:
    """Each event's log-density, and 0 for those that are missing. Those are never computed."""
    event = tuple(range(absent.ndim - dist.event_ndim, absent.ndim))
    if (partly := absent.any(event) & ~absent.all(event)).any():
        gap = np.argwhere(absent & np.expand_dims(partly, event))[0]
        if marginal := getattr(dist, "term_with_gaps", None):
            return as_node(marginal(Tensor(data)))
        raise ValueError(
            f"{type(dist).__name__} cannot leave out part of an event, and the data have a gap"
            f"{position(tuple(gap))}. Leave out the whole event, or declare its missing elements as a prior."
        )
    rows = np.flatnonzero(~absent.all(event))
    assert isinstance(data.op, Const)
    events = data.op.value.reshape(-1, *absent.shape[absent.ndim - dist.event_ndim :])
    if not rows.size:
        return const(np.zeros(absent.all(event).shape))
    filled = const(np.where(absent, events[rows[0]], data.op.value), data.dtype)
    term = dist.term(Tensor(filled)).node
    kept = ops.pushed(term, lambda node: movement.take(node, const(rows)))
    return movement.accumulate(term.shape, [movement.Deposit(movement.Indexed(), kept, (const(rows),))])


class Field(Named):
    """One value on each site of a graph."""

    __slots__ = ("graph",)
    graph: Lattice | Graph

    def pairs(self) -> tuple[Tensor, Tensor]:
        """The values at the two ends of every edge, in the order of `graph.edges`."""
        ends = (Node(EdgeEnds(self.graph, side), (), (self.graph.n_edges,), "int") for side in (0, 1))
        u, v = (Tensor(movement.take(self.node, sites)) for sites in ends)
        return u, v


def field(
    name: str, graph: Lattice | Graph | int, *, values: Any = (-1, 1), observed: Any = None, dims: Dims = None
) -> Field:
    """One of `values` on each site. Its law is uniform until an `energy` says otherwise."""
    with _declaring("field", name) as draft:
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


def _expression(draft: _Draft, expr: Operand, what: str = "expression") -> Node:
    node = as_node(expr, what)
    draft.check([node])
    if isinstance(node.op, Const) and (bad := ~np.isfinite(node.op.value)).any():
        raise ValueError(f"Its {what} is {first(bad, node.op.value)}.")
    return node


def energy(name: str, expr: Operand, *, beta: Operand = 1.0) -> Tensor:
    """Weight the fields in `expr` by exp(-beta * expr), normalised. An array is summed."""
    with _declaring("energy", name) as draft:
        node, inverse_temperature = (
            movement.sum_over(_expression(draft, expr)),
            _expression(draft, beta, "beta"),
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


def factor(name: str, expr: Operand) -> None:
    """Add `expr` to the log-density as it is. An array is summed."""
    with _declaring("factor", name) as draft:
        node = _expression(draft, expr)
        if node.dtype == "bool":
            raise TypeError("It is a condition, not a log-density. Write np.where(condition, 0, -np.inf).")
        draft.add(name, Factor, node, [])


def derived(name: str, expr: Operand, *, dims: Dims = None) -> Named:
    """Record a quantity with each draw."""
    with _declaring("derived", name) as draft:
        node = _expression(draft, expr)
        names = draft.shape(dims, node.shape, ())[1]
        axes = draft.aligned(names, expr, "The expression")
        variable = draft.add(name, Derived, node, names)
    return Named(node, variable.dims, draft.dimensions, axes)
