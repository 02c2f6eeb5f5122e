"""Compiling Python with Numba: helpers, and the entry points that are cached on disk."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc

from ppl.native.cache import Cache, SelfContained
from ppl.native.digest import Digest
from ppl.native.helpers import Helper

F = TypeVar("F", bound=Callable[..., Any])
_c_functions: dict[tuple[Any, Any], tuple[Digest, Any]] = {}


def jit(function: F) -> F:
    """Make a function callable from compiled code. Division by zero follows IEEE, as in NumPy."""
    return cast(F, Helper(function, {}, {}))


def inline(function: F) -> F:
    """As `jit`, for a small function on a hot path: LLVM always inlines it."""
    return cast(F, Helper(function, {}, {"forceinline": True}))


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.extending.intrinsic`, with a type."""
    return cast(Callable[..., Any], numba.extending.intrinsic(function))


def entry(function: F) -> F:
    """Compile a function that Python calls. It is cached on disk and runs without the GIL."""

    @functools.cache
    def dispatcher() -> Any:
        named, digest = _named(function)
        compiled = numba.njit(named, nogil=True, error_model="numpy", pipeline_class=SelfContained)
        compiled._cache = Cache(named, digest, announce=False)
        return compiled

    return cast(F, functools.wraps(function)(lambda *args: dispatcher()(*args)))


def c_function(function: Callable[..., Any], signature: Any) -> int:
    """The address of a function compiled with the C calling convention. It is valid for the life of the process.

    An exception inside it is printed, and the call returns zero.
    """
    compiled: Any
    digest, compiled = _c_functions.get((function, signature), (None, None))
    if digest is None or not digest.is_current():
        named, current = _named(function)
        if digest is None or digest.text != current.text:
            types = signature.args, signature.return_type
            compiled = CFunc(named, types, {}, {"error_model": "numpy"}, SelfContained)
            compiled._cache = Cache(named, current, announce=True)
            compiled.compile()
        _c_functions[function, signature] = current, compiled
    return int(compiled.address)


def _named(function: Any) -> tuple[FunctionType, Digest]:
    """A copy whose symbol holds its digest, so that the linker never takes it for another function."""
    source = getattr(function, "py_func", function)
    digest = Digest(source)
    copy = FunctionType(source.__code__, source.__globals__, None, source.__defaults__, source.__closure__)
    copy.__qualname__ = f"{source.__name__}_{digest.text}"
    return copy, digest
