"""Running sums in batches of iterations, for the errors of ratios of normalising constants."""

import math

import numpy as np

from ppl.plugin import Array, Record, inline, jit

BATCHES = 8


class LogSums(Record):
    """The logs of some sums (batch, sum) of positive terms. Batches double in length as the run goes on."""

    logs: Array
    iterations: int = 0
    batch_length: int = 1

    def __init__(self, count: int) -> None:
        super().__init__(logs=np.full((BATCHES, count), -np.inf))

    @property
    def used(self) -> Array:
        """The batches that have been begun."""
        return self.logs[: -(-self.iterations // self.batch_length)]


@inline
def log_add(a: float, b: float) -> float:
    """log(exp(a) + exp(b)). Only the absolute error matters, so this avoids `log1p`, which is slow."""
    return a if b == -math.inf else max(a, b) + math.log(1 + math.exp(-abs(a - b)))


@jit
def next_iteration(sums: LogSums) -> int:
    """Count an iteration, and return the batch that its terms belong to."""
    logs = sums.logs
    if sums.iterations == BATCHES * sums.batch_length:  # All batches are full: merge them in pairs.
        sums.batch_length *= 2
        for batch in range(BATCHES):
            for k in range(logs.shape[1]):
                merged = 2 * batch < BATCHES
                logs[batch, k] = log_add(logs[2 * batch, k], logs[2 * batch + 1, k]) if merged else -math.inf
    sums.iterations += 1
    return (sums.iterations - 1) // sums.batch_length


def standard_error(influences: Array) -> Array:
    """Of an estimate, from what each batch adds to it. Infinite if it is unknown."""
    count = len(influences)
    variance = np.square(influences).sum(0) * (count / (count - 1) if count > 1 else math.nan)
    return np.asarray(np.nan_to_num(np.sqrt(variance), nan=math.inf))
