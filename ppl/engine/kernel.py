"""What a compiled step can call. Its `target` has `dim`, `tune` and `changed`."""

from typing import Any

import numpy as np

from ppl.native.jit import inline
from ppl.native.memory import Array, address, call, pointer, poll
from ppl.native.random import Stream

OK = 1
"""What a kernel returns. Numba turns an exception into 0, which therefore cannot mean success."""


@inline
def evaluate(function: int, argument: Array, out: Array) -> float:
    """Call a compiled function of the model by its handle. Returns its value, and writes its vector to `out`."""
    context = pointer(function, np.int64)  # Word 0 holds the code's address, and word 1 takes the value.
    call(context[0], (argument.size, argument, out, function + 8, function))
    return pointer(function, np.float64)[1]  # type: ignore[no-any-return]


@inline
def log_density(target: Any, position: Array) -> float:
    """The block's log-density up to a constant. Never NaN: -inf is a point to reject."""
    return evaluate(target.density, position, position)


@inline
def log_density_and_gradient(target: Any, position: Array, gradient: Array) -> float:
    """As `log_density`, and writes the gradient, which means nothing where the value is -inf."""
    return evaluate(target.gradient, position, gradient)


@inline
def stopped(target: Any) -> bool:
    """Whether to return at once: the run was interrupted or has failed, and discards this iteration."""
    return poll(target.control) != 0  # type: ignore[no-any-return]


@inline
def advance(sweep: int, rng: Stream, tune: bool, changed: bool) -> int:
    """Step each block of a `Sweep` once. `changed` says that its values or density were altered from outside."""
    table = pointer(sweep, np.int64)
    count = table[0]
    for block in range(count):
        kernel, state, target = table[1 + 3 * block], table[2 + 3 * block], table[3 + 3 * block]
        flags = pointer(target, np.int64)  # A target's first two fields: tune and changed.
        flags[0] = tune
        flags[1] |= changed or count > 1
        if call(kernel, (state, target, address(rng))) != OK:
            return 0
        flags[1] = False
    return OK
