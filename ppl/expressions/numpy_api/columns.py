"""Data frames and columns on the left of an operator.

pandas never lets the right operand answer `@`, nor polars any operator. While a model function runs, those
methods step aside for a tensor. For any other operand they do as they always do.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ppl.expressions.numpy_api.tensor import Tensor

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_METHODS = {
    ("pandas", "DataFrame"): ["__matmul__", "dot"],
    ("pandas", "Series"): ["__matmul__", "dot"],
    ("polars", "Series"): [f"__{name}__" for name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne")],
}
_lock = threading.Lock()
_running: list[object] = []
_originals: dict[tuple[type, str], Any] = {}


@functools.cache
def _deferring(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return original(self, other)
        return other.__rmatmul__(self) if name == "dot" else NotImplemented

    return method


@contextlib.contextmanager
def deferring_to_tensors() -> Iterator[None]:
    """The last thread to leave puts the libraries' own methods back."""
    with _lock:
        _running.append(None)
        for (library, kind), names in _METHODS.items():
            if cls := getattr(sys.modules.get(library), kind, None):
                for name in names:
                    original = _originals.setdefault((cls, name), getattr(cls, name))
                    setattr(cls, name, _deferring(original, name))
    try:
        yield
    finally:
        with _lock:
            _running.pop()
            while _originals and not _running:
                (cls, name), original = _originals.popitem()
                setattr(cls, name, original)
