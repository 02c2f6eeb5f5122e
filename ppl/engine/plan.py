"""What a chain does between its iterations, without returning to Python: store draws, load values, call a hook."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ppl.compiler.program import invoke
from ppl.native.jit import inline
from ppl.native.memory import Array, address_of, call, copy_bytes, pointer
from ppl.native.record import Handle, Record, Workspace, compile_for

_EVALUATE, _VALUE, _GATHER, _COPY, _LOAD, _ADD, _COUNT, _CLEAR, _CALL = range(9)


class Action(Workspace):
    """One thing to do after `wait` iterations and then after each `every`. Its `cursor` runs along some rows.

    The functions below make one of each kind. It keeps `owners` alive, since it holds their addresses.
    """

    kind: int
    source: int
    size: int = 0
    cursor: int = 0
    stride: int = 0
    every: int = 1
    wait: int = 1

    def __init__(self, kind: int, source: int, size: int, *owners: Any) -> None:
        super().__init__(kind=kind, source=source, size=size)
        self._owners = owners

    def along(self, rows: Array) -> Self:
        """Use the next of these rows each time."""
        self._rows, self.cursor, self.stride = rows, address_of(rows), rows.strides[0]
        return self

    def at(self, array: Array) -> Self:
        """Use the same array each time."""
        self._rows, self.cursor = array, address_of(array)
        return self

    def timed(self, every: int, wait: int | None = None) -> Self:
        self.every, self.wait = every, every if wait is None else wait
        return self


def evaluate(program: Handle) -> Action:
    """Write a program's vector."""
    return Action(_EVALUATE, program.address, 0, program)


def value(program: Handle) -> Action:
    """Write a program's value."""
    return Action(_VALUE, program.address, 0, program)


def gather(cells: Sequence[Array]) -> Action:
    """Write the first word of each array."""
    addresses = np.array([address_of(cell) for cell in cells], np.int64)
    return Action(_GATHER, address_of(addresses), len(cells), addresses, cells)


def pick(array: Array, elements: Array) -> Action:
    """Write some elements of a flat array of words."""
    addresses = address_of(array) + 8 * elements.astype(np.int64)
    return Action(_GATHER, address_of(addresses), len(addresses), addresses, array)


def copy(array: Array) -> Action:
    """Write an array's bytes."""
    return Action(_COPY, address_of(array), array.nbytes, array)


def load(array: Array) -> Action:
    """Read an array's bytes: the reverse of `copy`."""
    return Action(_LOAD, address_of(array), array.nbytes, array)


def add(array: Array) -> Action:
    """Add a float array to running sums."""
    return Action(_ADD, address_of(array), array.size, array)


def count(codes: Array) -> Action:
    """Add 1 to each site's count of its code, in floats with the axes (code, site)."""
    return Action(_COUNT, address_of(codes), codes.size, codes)


def clear(cell: Array) -> Action:
    """Set a word to zero."""
    return Action(_CLEAR, address_of(cell), 0, cell)


def hook(function: Callable[[Any], int], state: Record) -> Action:
    """Compile a function of a record, and call it."""
    return Action(_CALL, compile_for(function, state), state.address, state)


class Plan(Workspace):
    """The actions before and after each iteration. One that comes before may alter the values or the density."""

    before: list[Action]
    after: list[Action]

    def __init__(self, before: Sequence[Action] = (), after: Sequence[Action] = ()) -> None:
        super().__init__(before=list(before), after=list(after))


NO_PLAN = Plan()


@inline
def perform(actions: list[Action]) -> bool:
    """Count an iteration, and do the actions that are due. Returns whether any was."""
    acted = False
    for k in range(len(actions)):
        action = actions[k]
        action.wait -= 1
        if action.wait == 0:
            action.wait, acted = action.every, True
            _act(action.kind, action.source, action.size, action.cursor)
            action.cursor += action.stride
    return acted


@inline
def _act(kind: int, source: Any, size: int, cursor: int) -> None:
    if kind <= _VALUE:
        result = invoke(source, 0, cursor)
        if kind == _VALUE:
            pointer(cursor, np.float64)[0] = result
    elif kind == _GATHER:
        cells, out = pointer(source, np.int64), pointer(cursor, np.int64)
        for k in range(size):
            out[k] = pointer(cells[k], np.int64)[0]
    elif kind == _COPY:
        copy_bytes(cursor, source, size)
    elif kind == _LOAD:
        copy_bytes(source, cursor, size)
    elif kind == _ADD:
        values, sums = pointer(source, np.float64), pointer(cursor, np.float64)
        for k in range(size):
            sums[k] += values[k]
    elif kind == _COUNT:
        codes, counts = pointer(source, np.uint8), pointer(cursor, np.float64)
        for k in range(size):
            counts[codes[k] * size + k] += 1
    elif kind == _CLEAR:
        pointer(source, np.int64)[0] = 0
    else:
        call(source, (size,))
