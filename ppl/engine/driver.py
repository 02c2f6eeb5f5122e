"""The compiled loop that steps a chain and stores its draws, with no return to Python in between."""

from typing import Any

import numpy as np

from ppl.engine.kernel import OK, advance
from ppl.native.jit import entry, inline
from ppl.native.memory import Array, address, call, copy_bytes, pointer, poll

ACTION, SOURCE, SIZE, CURSOR, STRIDE, EVERY, WAIT = range(7)
"""A plan has a row for each thing to store: what to do, with what, where it goes, and when."""
ROW = 8  # Words, so that each row has a cache line to itself.

RUN, GATHER, COPY, ADD, COUNT, CLEAR = range(6)
"""RUN a program that writes SIZE numbers; GATHER words through SIZE addresses; COPY bytes; ADD a program's
numbers into running sums, which SIZE more of scratch follow; COUNT codes, for SIZE sites; CLEAR a word."""

STOP, FAILURES, ITERATIONS, PAUSE = range(4)
"""The words of a chain's control array. STOP abandons the iteration under way; PAUSE lets it finish."""


@inline
def _store(row: Any) -> None:
    action, source, size, cursor = row[ACTION], row[SOURCE], row[SIZE], row[CURSOR]
    if action == RUN:
        call(pointer(source, np.int64)[0], (0, 0, cursor, source + 8, source))
    elif action == GATHER:
        cells, out = pointer(source, np.int64), pointer(cursor, np.int64)
        for k in range(size):
            out[k] = pointer(cells[k], np.int64)[0]
    elif action == COPY:
        copy_bytes(cursor, source, size)
    elif action == ADD:
        call(pointer(source, np.int64)[0], (0, 0, cursor + 8 * size, source + 8, source))
        sums = pointer(cursor, np.float64)
        for k in range(size):
            sums[k] += sums[size + k]
    elif action == COUNT:
        codes, counts = pointer(source, np.uint8), pointer(cursor, np.float64)
        for k in range(size):
            counts[codes[k] * size + k] += 1
    else:
        pointer(source, np.int64)[0] = 0
    row[CURSOR] += row[STRIDE]


@entry
def drive(sweep: int, rng: Array, control: Array, count: int, tune: bool, plan: Array) -> bool:
    """Run `count` iterations, or fewer if the chain is stopped or paused. False if a step failed."""
    for _ in range(count):
        if advance(sweep, rng, tune, False) != OK:
            return False
        if poll(address(control) + 8 * STOP) != 0:
            break
        for k in range(len(plan)):
            row = pointer(address(plan) + k * 8 * ROW, np.int64)
            row[WAIT] -= 1
            if row[WAIT] == 0:
                row[WAIT] = row[EVERY]
                _store(row)
        control[ITERATIONS] += 1
        if poll(address(control) + 8 * PAUSE) != 0:
            break
    return True
