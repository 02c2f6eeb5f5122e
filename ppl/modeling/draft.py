"""`@ppl.model`, and the draft that a model function's declarations are added to."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ppl.distributions.base import Distribution
from ppl.expressions.graph.data import first
from ppl.expressions.graph.finite import checked_nodes
from ppl.expressions.graph.movement import broadcasts_to
from ppl.expressions.graph.node import Const, Input, Node, Shape, input_names, placeholder
from ppl.expressions.numpy_api.axes import Axes, axes_of, joined
from ppl.expressions.numpy_api.columns import deferring_to_tensors
from ppl.expressions.numpy_api.tensor import FILLING, Operand, as_node
from ppl.modeling.arguments import note_categories, numeric_arguments
from ppl.modeling.copies import own_axes, shared_copies
from ppl.modeling.dimensions import Dimensions, Dims, as_shape, check_name
from ppl.modeling.joint import Model
from ppl.modeling.variables import Field, Likelihood, Variable

P = ParamSpec("P")
V = TypeVar("V", bound=Variable)


class Draft:
    """A model while its function runs."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.dimensions = Dimensions()
        self.checked: set[Node] = set()
        self.has_copies = False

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
        if shape is None and len(names) >= len(found):
            # A known dimension has its own length, and a new one that of the axis that it lines up with.
            sizes, lined_up = self.dimensions.sizes, (None,) * (len(names) - len(found)) + found
            mixed = [sizes.get(name, n) if n in (None, 1) else n for name, n in zip(names, lined_up)]
            found = found if None in mixed else as_shape(mixed)
        if names and len(names) != len(found):
            raise ValueError(
                f"dims names the axes {tuple(names)}, but the shape is {found}. "
                "Name every axis, and give a new dimension its labels: dims={name: labels}, "
                "or dims=(known, {name: labels})."
            )
        for name, size in zip(names, found):
            self.dimensions.resize(name, size)
        return found, names

    def aligned(self, names: list[str], value: Any, what: str) -> Axes:
        """A variable's axes, once the labels of the value that it is given are seen to agree with them."""
        return joined(self.dimensions.axes(names), axes_of(value), what)

    def add(self, name: str, cls: Callable[..., V], node: Node, dims: list[str], **details: Any) -> V:
        axes = tuple(dims or (f"{name}_dim_{k}" for k in range(len(node.shape))))
        for axis, size in zip(axes, node.shape):
            self.dimensions.resize(axis, size)
        for clash in (name, *axes):
            if clash in self.dimensions.sizes and (clash == name or clash in self.variables):
                raise ValueError(f"{clash!r} names both a variable and a dimension. Rename one.")
        self.checked.add(node)
        variable = self.variables[name] = cls(name, node, axes, **details)
        return variable

    def copy_dims(self, node: Node) -> tuple[str, ...]:
        """The names of those leading axes of an expression along which each element is of one copy of its fields."""
        used = (
            (self.variables[name] for name in input_names([node])) if node.shape and self.has_copies else ()
        )
        fields = [own for own in used if isinstance(own, Field) and own.copies]
        dims, shape = shared_copies(fields)
        return dims[: own_axes(node, [own.node for own in fields], shape)]

    def random(self, name: str, dist: Distribution, shape: Shape, whose: str) -> Node:
        """The Input for a variable with this distribution, once that is checked."""
        dist.check()
        self.check(dist.parameter_nodes())
        own, event = dist.shape, dist.event_shape
        batch, rank = dist.batch_shape, len(shape) - dist.event_ndim
        if rank < 0 or not broadcasts_to(batch, shape[:rank]) or shape[len(shape) - len(event) :] != event:
            column = not dist.event_ndim and (
                (len(own) == 2 and own[1] == 1) or (len(shape) == 2 and shape[1] == 1) or own == shape * 2
            )
            hint = (
                " A column of shape (N, 1) does not match a vector (N,): flatten it with .ravel()." * column
            )
            hint += f" It needs {dist.event_ndim} more axis for each draw: give shape= or dims=." * (
                rank < len(batch) and not event and dist.event_ndim > 0
            )
            raise ValueError(
                f"{whose} shape is {shape}, but the distribution's is {own}.{dist.shape_advice() or hint}"
            )
        return placeholder(name, shape, "int" if dist.support.discrete else "float", dist.support.bounds())

    def expression(self, expr: Operand, what: str = "expression") -> Node:
        node = as_node(expr, what)
        self.check([node])
        if isinstance(node.op, Const) and (bad := ~np.isfinite(node.op.value)).any():
            raise ValueError(f"Its {what} is {first(bad, node.op.value)}.")
        return node


_current: contextvars.ContextVar[Draft] = contextvars.ContextVar("model")


def current_draft() -> Draft | None:
    return _current.get(None)


@contextlib.contextmanager
def declaring(noun: str, name: str) -> Iterator[Draft]:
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
        draft = Draft()
        if _current.get(None) is not None:
            raise RuntimeError(
                f"{function.__name__} is a model, called inside another. To share declarations, "
                "put them in a plain function, without @ppl.model."
            )
        token = _current.set(draft)
        try:
            with deferring_to_tensors():
                function(*args, **options)
        except ValueError as error:
            # For x[i] = variable, NumPy raises an error of its own, with our advice only as its cause.
            if isinstance(error.__cause__, TypeError) and "array element with a sequence" in str(error):
                raise TypeError(f"A NumPy array cannot hold a model's variables. {FILLING}") from error
            raise
        finally:
            _current.reset(token)
        data = [v.data for v in draft.variables.values() if isinstance(v, Likelihood) and v.data is not None]
        given = dict(zip(positional, args)) | options
        note_categories(given, draft.checked, draft.dimensions)
        arguments = numeric_arguments(given, [*data, *draft.checked])
        return Model(function.__name__, draft.variables, draft.dimensions, arguments=arguments)

    vars(build)["builds_model"] = True  # For the advice to a user who forgets to call it.
    return build


def as_distribution(dist: object) -> Distribution:
    if not isinstance(dist, Distribution):
        raise TypeError(f"Expected a distribution such as ppl.Normal(0, 1), not {dist!r}.")
    return dist
