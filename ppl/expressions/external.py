"""`ppl.external`: a Python function as part of a model, called from compiled code."""

import ctypes
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ppl.expressions.graph.node import Node, Shape, folded
from ppl.expressions.graph.routines import Routine
from ppl.expressions.loops.bodies import part_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_node
from ppl.native.failure import Callback
from ppl.native.memory import Array


class External:
    """A function that takes a model's variables. Given plain numbers, it is the function that it wraps."""

    def __init__(
        self, function: Callable[..., Any], gradient: Callable[..., Any] | bool, shape: Shape
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.gradient, self.shape = function, gradient, shape
        self.name = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **options: Any) -> Any:
        given: dict[int | str, Any] = dict([*enumerate(args), *options.items()])
        nodes = {key: as_node(value) for key, value in given.items() if _varies(value)}
        if not nodes:
            result = self.function(*args, **options)
            return result[0] if self.gradient is True else result
        fixed = {key: None if key in nodes else value for key, value in given.items()}
        call = Call(self, fixed, nodes, "both" if self.gradient is True else "value")
        return Tensor(part_of(call.on(list(nodes.values())), 0, self.shape))

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, by which pickle would look for the function."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return External, (self.function, self.gradient, self.shape)


def external(
    function: Callable[..., Any] | None = None,
    *,
    gradient: Callable[..., Any] | bool = False,
    shape: int | Shape = (),
) -> Any:
    """Let a Python function take a model's variables, as NumPy arrays. Use it as a call or as a decorator.

    `shape` is that of its result. `gradient` is a function of the same arguments, or True if `function`
    returns (value, gradient). A gradient has the result's axes and then the argument's; with several
    arguments that depend on the model's variables, it is a tuple with one for each.
    """
    if function is None:
        return functools.partial(external, gradient=gradient, shape=shape)
    if not callable(function) or not (callable(gradient) or isinstance(gradient, bool)):
        raise TypeError(
            f"external takes a function, and as its gradient a function or True, not {function!r} and {gradient!r}."
        )
    return External(function, gradient, np.broadcast_shapes(shape))


def _varies(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(_varies, value)))


class Call(Routine):
    """One use of an external function. Its node is flat: the value, the gradients, or both in that order."""

    python = True

    def __init__(
        self,
        owner: External,
        fixed: Mapping[int | str, Any],
        nodes: Mapping[int | str, Node],
        gives: Literal["value", "gradient", "both"],
    ) -> None:
        self.owner, self.fixed, self.gives = owner, fixed, gives
        self.arguments = {key: (node.shape, node.dtype) for key, node in nodes.items()}
        self.differentiable = owner.gradient is not False
        gradients = [(*owner.shape, *node.shape) for node in nodes.values()]
        self.shapes = [owner.shape] * (gives != "gradient") + gradients * (gives != "value")
        self.size = sum(map(math.prod, self.shapes))

    def on(self, args: Sequence[Node]) -> Node:
        return folded(Node(self, args, (self.size,), "float"))

    def _results(self, arrays: Sequence[Array]) -> Iterator[Any]:
        given = dict(self.fixed)
        for (key, (shape, dtype)), array in zip(self.arguments.items(), arrays):
            # A copy, which the function may keep or change.
            given[key] = array.astype(dtype).reshape(shape)[()]
        args = [given.pop(key) for key in self.fixed if isinstance(key, int)]
        function: Any = self.owner.gradient if self.gives == "gradient" else self.owner.function
        result = function(*args, **{str(name): value for name, value in given.items()})
        if self.gives == "both":
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(
                    f"{self} has gradient=True, so it must return (value, gradient), not {result!r}."
                )
            yield result[0]
            result = result[1]
        if self.gives == "value" or len(arrays) == 1:
            yield result
        elif isinstance(result, tuple | list) and len(result) == len(arrays):
            yield from result
        else:
            raise TypeError(
                f"{self} has {len(arrays)} arguments that depend on the model's variables, so its gradient must "
                f"be a tuple of {len(arrays)}, not {result!r}."
            )

    def fill(self, out: Array, arrays: Sequence[Array]) -> None:
        """Call the function. A point that has overflowed is rejected without it."""
        if not all(math.isfinite(array.sum()) for array in arrays):
            out[:] = np.nan
            return
        start = 0
        for k, (result, shape) in enumerate(zip(self._results(arrays), self.shapes)):
            array = np.asarray(result)
            if array.dtype.kind not in "fiub" or array.shape != shape:
                is_value = k == 0 and self.gives != "gradient"
                found = f"has shape {array.shape}" if array.dtype.kind in "fiub" else f"is {result!r}"
                raise ValueError(
                    f"The {'result' if is_value else 'gradient'} of {self} must be real numbers of shape {shape}, "
                    f"but {found}."
                    + " Give external the result's shape=."
                    * (is_value and array.shape != shape)
                )
            out[start : start + array.size] = array.ravel()
            start += array.size

    def evaluate(self, node: Node, *values: Any) -> Array:
        results = np.empty((max(map(len, values)), self.size))
        for k, out in enumerate(results):
            self.fill(out, [np.asarray(value[k % len(value)]) for value in values])
        return results

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        if not self.differentiable:
            raise NotImplementedError(
                f"{self} has no gradient. Give external one, or use a sampler that needs none, such as 'slice'."
            )
        if self.gives == "gradient":
            raise NotImplementedError(f"{self} has no second derivatives.")
        if self.gives == "value" and "_gradient" not in vars(self):
            self._gradient = Call(self.owner, self.fixed, dict(zip(self.arguments, node.args)), "gradient")
        count, arg = math.prod(self.owner.shape), node.args[index]
        flat = node if self.gives == "both" else self._gradient.on(node.args)
        start = count * ((self.gives == "both") + sum(earlier.size for earlier in node.args[:index]))
        weights = Tensor(part_of(adjoint, 0, (count, 1)))
        jacobian = Tensor(part_of(flat, start, (count, arg.size)))
        return fn.strong_multiply(weights, jacobian).sum(0).reshape(arg.shape).node

    def _new_callback(self) -> Callback:
        sizes = [self.size, *(math.prod(shape) for shape, _ in self.arguments.values())]
        kinds = [ctypes.c_double * size for size in sizes]
        call = weakref.proxy(self)  # It owns the callback.

        def run(*places: int) -> int:
            out, *arrays = [np.frombuffer(kind.from_address(at)) for kind, at in zip(kinds, places)]
            call.fill(out, arrays)
            return 0

        return Callback(run, len(sizes))

    def address(self, node: Node) -> int:
        # If two threads ask at once, both get the callback that was stored first.
        callback: Callback = vars(self).setdefault("_callback", self._new_callback())
        return callback.address

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return f"the external function {self.owner.name}"
