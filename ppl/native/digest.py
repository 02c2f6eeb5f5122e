"""A digest of all the Python that goes into a compiled function.

It reads code objects and the values that they name, never source files, which may have changed since
they were imported.
"""

import enum
import hashlib
import operator
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.typing.templates import builtin_registry

_LIBRARIES = {"numba", "numpy", "llvmlite", "scipy", *sys.stdlib_module_names}
_EXTENSIONS = hashlib.sha256(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in ("record.py", "simd.py"))
).hexdigest()
"""These files teach Numba new types, so compiled code depends on them without naming their functions."""
_compiled_from: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Digest:
    """`text` changes whenever the machine code of the function could."""

    def __init__(self, function: FunctionType) -> None:
        self._known: dict[int, str] = {}
        self._alive: list[Any] = []  # So that the ids in `_known` stay their own.
        self._lookups: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._helpers: list[Any] = []  # Each comes after those that it calls.
        own = self._of(function)
        overloads = [
            self._of(template._overload_func)
            for template in builtin_registry.functions
            if not _in_library(getattr(template, "_overload_func", len))
            and (id(template.key) in self._known or _in_library(template.key))
        ]
        self.text = _hash([_EXTENSIONS, own, *sorted(overloads)])
        self._scopes, self._names, self._values = zip(({}, "", None), *self._lookups.values())

    def is_current(self) -> bool:
        """False once a name that the code uses is bound to something else, as after `importlib.reload`."""
        return all(map(operator.is_, map(dict.get, self._scopes, self._names), self._values))

    def refresh_helpers(self) -> None:
        """Numba freezes a helper's globals when it first compiles it. Compile again if they may have changed."""
        for helper in self._helpers:
            if helper.overloads and _compiled_from.get(helper) != self._known[id(helper)]:
                helper.recompile()
            _compiled_from[helper] = self._known[id(helper)]

    def _of(self, item: Any) -> str:
        if type(item) in (str, int, bytes, float):  # Most items are, so they come first.
            return repr(item)
        if isinstance(item, np.ndarray):
            return _hash([str(item.dtype), str(item.shape), hashlib.sha256(item.tobytes()).hexdigest()])
        if isinstance(item, tuple | list):
            return _hash([*getattr(item, "_fields", ()), *map(self._of, item)])
        if isinstance(item, set | frozenset):
            return _hash(sorted(map(self._of, item)))
        if isinstance(item, dict):
            return self._of(list(item.items()))
        if isinstance(item, CodeType):
            shape = item.co_argcount, item.co_kwonlyargcount, item.co_flags, item.co_varnames
            return self._of((item.co_code, item.co_exceptiontable, item.co_consts, item.co_names, shape))
        if not callable(item):
            return type(item).__name__ if repr(item) == object.__repr__(item) else repr(item)
        if id(item) not in self._known:
            self._known[id(item)] = "recursion"
            self._known[id(item)] = self._of(self._parts(item))
            self._alive.append(item)
            if isinstance(item, Dispatcher):
                self._helpers.append(item)
        return self._known[id(item)]

    def _parts(self, item: Any) -> list[Any]:
        if isinstance(item, Dispatcher):
            return [item.py_func, item.targetoptions, item.locals]
        name = [getattr(item, "__module__", None), getattr(item, "__qualname__", None) or str(item)]
        if not isinstance(item, FunctionType) and hasattr(item, "__wrapped__"):
            return [item.__wrapped__]
        if _in_library(item):
            return name
        if isinstance(item, FunctionType):
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            named = list(self._globals(item, cells))
            return [name, item.__code__, item.__defaults__, item.__kwdefaults__, cells, named]
        if isinstance(item, enum.EnumMeta):
            return [name, list(item.__members__.values())]
        methods = getattr(getattr(item, "class_type", None), "jit_methods", None)
        return [name, getattr(item, "_fields", None), getattr(item, "_field_defaults", None), methods]

    def _globals(self, function: FunctionType, cells: list[Any]) -> Iterator[tuple[str, Any]]:
        """The globals that a function names, and the attributes that it may take from modules."""
        names = dict.fromkeys(_names(function.__code__))
        scopes = [function.__globals__, *(vars(cell) for cell in cells if isinstance(cell, ModuleType))]
        for scope in scopes:
            for name in (name for name in names if name in scope):
                value = scope[name]
                self._lookups[id(scope), name] = scope, name, value
                if not isinstance(value, ModuleType):
                    yield name, value
                    continue
                yield name, value.__name__
                if not _in_library(value) and all(vars(value) is not known for known in scopes):
                    scopes.append(vars(value))


def _hash(parts: list[str]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _in_library(item: Any) -> bool:
    module = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", "builtins")
    return (module or "").partition(".")[0] in _LIBRARIES
