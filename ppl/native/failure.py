"""Stopping compiled code, and carrying a Python exception out through it."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from ppl.native.record import Flag, Workspace

FATAL = -1
_thread = threading.local()


class Control(Workspace):
    """What all the compiled code of one chain shares."""

    stop: Flag = False
    """Set by Ctrl-C or by a fatal error. The iteration under way is then discarded."""
    failures: int = 0
    """A count of the routines, such as ODE solves, that could not compute their result."""
    steps_in_python = False
    """Whether any of the chain's samplers, however deeply wrapped, has no kernel. Compiled code does not see it."""


class Callback:
    """A Python function of `arity` integers as a C function. If it raises, the caller sees FATAL.

    A method's object is held weakly: it owns the callback, and a cycle would keep its memory from being freed.
    """

    def __init__(self, function: Callable[..., int], arity: int) -> None:
        if isinstance(function, MethodType):
            function = MethodType(function.__func__, weakref.proxy(function.__self__))

        def guarded(*words: int) -> int:
            try:
                return function(*words)
            except BaseException as error:
                vars(_thread).setdefault("error", error)
                return FATAL

        self._function: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arity + 1))(guarded)
        self.address: int = ctypes.c_int64.from_buffer(self._function).value


def raise_failure() -> None:
    """Raise the first exception that a callback met on this thread, if any did."""
    if (error := vars(_thread).pop("error", None)) is not None:
        raise error
