"""One sampler at work on one block of one chain, as a C function, whether it was written for Numba or not."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import types

from ppl.native.failure import Callback
from ppl.native.jit import c_function
from ppl.native.record import Layout, Record, RecordType
from ppl.plugin.kernel import OK
from ppl.plugin.sampler import Kernel, State
from ppl.plugin.target import Target


@functools.cache
def _compile(kernel: Kernel, state: Layout, target: Layout) -> int:
    signature = types.int64(RecordType(state), RecordType(target), types.CPointer(types.uint64))
    return int(c_function(kernel, signature).address)


class Block:
    """`words` are the addresses of the step, its state and its target. `stats` holds the latest statistics."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.sampler, self.rng = target, target.sampler, rng
        self.name = type(self.sampler).__name__
        self.state: Any = self._accept(self.sampler.init(target, target.position.copy(), rng), "init")
        kernel = self.sampler.kernel(target, self.state)
        self.compiled = kernel is not None
        blank = {name: kind() for name, kind in self.sampler.stats.items()}
        if kernel is None:
            self.stats = Record(blank)
            self._callback = Callback(self._step, 3)
            code = self._callback.address
        else:
            typed = {name: type(zero)(self.state.get(name, zero)) for name, zero in blank.items()}
            self.state = self.stats = Record({**self.state, **typed, "position": target.position})
            for need, field in (("log_density", "density"), ("gradient", "gradient")):
                if need in self.sampler.needs and target.dim == sum(
                    target.replica[n].size for n in target.names
                ):
                    target.record[field] = target.function(need == "gradient").address
            code = _compile(kernel, self.state.layout, target.record.layout)
        self.words = (code, self.stats.address, target.record.address)

    def _accept(self, state: Any, method: str) -> State:
        """Check a state that Python code returned, and make its position the block's value."""
        current, where = self.target.position, f"{self.name}.{method}"
        if not isinstance(state, dict) or "position" not in state:
            raise TypeError(
                f"{where} must give its state as a dict with a 'position', not {type(state).__name__}."
            )
        position = np.asarray(state["position"])
        if position.shape != current.shape:
            raise ValueError(
                f"{where} gave a position of shape {position.shape}, but the block's is {current.shape}."
            )
        if not np.isfinite(position).all():
            raise ValueError(
                f"{where} gave a position that is not finite, for {', '.join(self.target.names[:5])}."
            )
        current[:] = position
        return state

    def _step(self, *_: int) -> int:
        target = self.target
        if target.changed and not np.array_equal(self.state["position"], target.position):
            self.state["position"] = target.position.copy()
        result = self.sampler.step(target, self.state, self.rng, target.record["tune"])
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(
                f"{self.name}.step must return its state and a dict of statistics, which may be empty."
            )
        self.state, stats = self._accept(result[0], "step"), result[1]
        if stats.keys() != self.sampler.stats.keys():
            raise ValueError(
                f"{self.name}.step reported {sorted(stats)}, but declares {sorted(self.sampler.stats)}."
            )
        for name, value in stats.items():
            self.stats[name] = value
        return OK
