"""Compiling Python with Numba, once, with a disk cache that never serves stale code.

Numba's cache watches only the file of the function that it stores. Here only entry points are stored,
under a name that holds a digest of everything that they can reach.
"""

import functools
import hashlib
import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])
_LIBRARIES = {"numba", "numpy", "llvmlite", "scipy", *sys.stdlib_module_names}


def jit(function: F) -> F:
    """Make a function callable from compiled code. Division by zero follows IEEE, as in NumPy."""
    return cast(F, numba.njit(function, error_model="numpy", no_cfunc_wrapper=True))


def inline(function: F) -> F:
    """As `jit`, for a small function on a hot path: LLVM always inlines it."""
    return cast(F, numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, forceinline=True))


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.extending.intrinsic`, with a type."""
    return cast(Callable[..., Any], numba.extending.intrinsic(function))


def entry(function: F) -> F:
    """Compile a function that Python calls. It is cached on disk and runs without the GIL."""
    dispatcher = functools.cache(lambda: _cached(functools.partial(numba.njit, nogil=True), function, ""))
    return cast(F, functools.wraps(function)(lambda *args: dispatcher()(*args)))


@functools.cache
def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function with the C calling convention, for the life of the process. See `.address`.

    An exception inside it is printed, and the call returns zero.
    """
    with event.install_listener("numba:compile", _Announcer(function)):
        return _cached(functools.partial(numba.cfunc, signature), function, str(signature))


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the pause when the cache misses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.subject = f"{function.__module__}.{function.__name__}"

    def on_start(self, _: Any) -> None:
        if self.subject:
            print(f"ppl: compiling {self.subject}; later runs load it from a cache", file=sys.stderr)
        self.subject = ""

    def on_end(self, _: Any) -> None:
        pass


def _cached(decorator: Callable[..., Any], function: Any, salt: str) -> Any:
    source = getattr(function, "py_func", function)
    copy = FunctionType(source.__code__, source.__globals__, None, source.__defaults__, source.__closure__)
    copy.__qualname__ = f"{source.__name__}_{_digest(source, salt)}"
    try:
        return decorator(cache=True, error_model="numpy")(copy)
    except RuntimeError as error:  # No source file, or no folder that can be written.
        if "cannot cache" not in str(error):
            raise
        return decorator(error_model="numpy")(copy)


def _digest(function: FunctionType, salt: str) -> str:
    digest = hashlib.sha1(salt.encode())
    files = {__file__, str(Path(__file__).with_name("record.py"))}
    seen, pending = set(), [function]
    while pending:
        item: Any = pending.pop()
        item = getattr(item, "py_func", None) or getattr(item, "__wrapped__", item)
        if isinstance(item, np.ndarray):
            digest.update(item.tobytes())
        elif isinstance(item, int | float | str | np.generic):
            digest.update(repr(item).encode())
        elif isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, FunctionType) and item not in seen and not _is_library(item.__module__):
            seen.add(item)
            files.add(item.__code__.co_filename)
            pending.extend(_references(item))
    for file in sorted(files):
        digest.update("".join(linecache.getlines(file)).encode())
    return digest.hexdigest()[:16]


def _references(function: FunctionType) -> Iterator[Any]:
    """The globals, attributes of modules and closed-over values that a function's code names."""
    names = list(_names(function.__code__))
    scopes = [function.__globals__]
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                yield value
            elif not _is_library(value.__name__) and all(vars(value) is not known for known in scopes):
                scopes.append(vars(value))
    yield from (cell.cell_contents for cell in function.__closure__ or ())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
