"""One sampler at work on one block of one chain, as a C function, whether it was written for Numba or not."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import types

from ppl.engine.kernel import OK
from ppl.engine.sampler import Kernel, State
from ppl.engine.target import Target
from ppl.native.failure import Callback
from ppl.native.jit import c_function
from ppl.native.memory import Array, address, call
from ppl.native.record import Layout, Record, RecordType

_LARGEST = sys.float_info.max


class BrokenSampler(ValueError):
    """A sampler gave the runner something that no correct one could."""


@functools.cache
def _compile(kernel: Kernel, state: Layout, target: Layout) -> int:
    signature = types.int64(RecordType(state), RecordType(target), types.CPointer(types.uint64))
    return c_function(kernel, signature)


def _guarded(guard: Any, target: Any, rng: Any) -> int:
    """A kernel, and then a look at the position that it left. `complain` says what is wrong with that."""
    if call(guard.kernel, (guard.state, address(target), address(rng))) != OK:
        return 0
    for part in range(len(guard.limits)):
        start, stop = int(guard.limits[part, 0]), int(guard.limits[part, 1])
        low, high, discrete, fine = guard.limits[part, 2], guard.limits[part, 3], guard.limits[part, 4], True
        for i in range(np.uint64(start), np.uint64(stop)):  # Unsigned, so that the loop is vectorised.
            value = np.float64(guard.position[i])
            fine &= (value >= low) & (value <= high) & ((discrete == 0) | (value == np.floor(value)))
        if not fine:
            return call(guard.complain, (0,))  # type: ignore[no-any-return]
    return OK


class _Trap:
    """A handle in place of a function that was not compiled. It is -inf, and stops the chain with an error."""

    def __init__(self, message: str, target: Target) -> None:
        control = target.replica.control

        def spring(*_: int) -> int:
            control[0] = 1
            raise BrokenSampler(message)

        self._context = Record({"code": Callback(spring, 5), "value": -np.inf})
        self.address = self._context.address


class Block:
    """`words` are the addresses of the step, its state and its target. `stats` holds the latest statistics."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.sampler, self.rng = target, target.sampler, rng
        self.name = type(self.sampler).__name__
        self.state: Any = self._accept(self.sampler.init(target, target.position.copy(), rng), "init")
        kernel = self.sampler.kernel(target, self.state)
        self.compiled = kernel is not None
        self._traps: list[_Trap] = []
        blank = {name: kind() for name, kind in self.sampler.stats.items()}
        if kernel is None:
            self.stats = Record(blank)
            self._cells = {name: self.stats.cell(name) for name in blank}
            self._tune, self._changed = target.record.cell("tune"), target.record.cell("changed")
            self._callback = Callback(self._step, 3)
            code = self._callback.address
        else:
            typed = {name: type(zero)(self.state.get(name, zero)) for name, zero in blank.items()}
            self.state = self.stats = Record({**self.state, **typed, "position": target.position})
            whole = target.dim == sum(target.replica[name].size for name in target.names)
            for need, field in (("log_density", "density"), ("gradient", "gradient")):
                if need in self.sampler.needs and whole:
                    target.record[field] = target.function(need == "gradient").address
                elif not kernel.__module__.startswith("ppl."):
                    advice = (
                        f"Add {need!r} to its needs" if whole else "Set joint = False, to keep fields apart"
                    )
                    trap = _Trap(
                        f"{self.name}.kernel asked for a {need} that it was not given. {advice}.", target
                    )
                    self._traps.append(trap)
                    target.record[field] = trap.address
            code = self._compile(kernel, self.state)
        self.words = (code, self.stats.address, target.record.address)
        # The built-in kernels are spared the cost of a guard, which shows in a step of some nanoseconds.
        if kernel is not None and not kernel.__module__.startswith("ppl."):
            self._guard = self._new_guard(code)
            self.words = (self._compile(_guarded, self._guard), self._guard.address, target.record.address)

    def _compile(self, kernel: Kernel, state: Record) -> int:
        try:
            return _compile(kernel, state.layout, self.target.record.layout)
        except Exception as error:
            error.add_note(f"This is {self.name}'s kernel, whose state has {', '.join(state)}.")
            raise

    @functools.cached_property
    def _limits(self) -> dict[str, tuple[int, int, float, float, bool]]:
        """For each variable in the position: its slice, its least and greatest value, and whether it is discrete."""
        limits, codes = {}, self.target.position.dtype == np.uint8
        for part in self.target.parts:
            if (part.kind == "field") == codes:
                discrete = part.kind != "continuous"
                low, high = part.bounds if discrete else (-_LARGEST, _LARGEST)
                span = (part.slice.start, part.slice.stop)
                limits[part.name] = (*span, max(low, -_LARGEST), min(high, _LARGEST), discrete)
        return limits

    @functools.cached_property
    def _discrete(self) -> bool:
        return any(part.kind != "continuous" for part in self.target.parts)

    def _new_guard(self, code: int) -> Record:
        position = self.target.position

        def complain(_: int) -> int:
            self._require_values(position, "kernel")
            return 0

        limits = np.array(list(self._limits.values()), float)
        return Record(
            dict(kernel=code, state=self.state.address, position=position, limits=limits)
            | {"complain": Callback(complain, 1)}
        )

    def _require_values(self, position: Array, method: str) -> None:
        for name, (start, stop, low, high, discrete) in self._limits.items():
            values = position[start:stop]
            fine = (values >= low) & (values <= high) if discrete else np.isfinite(values)
            if discrete and values.dtype.kind == "f":
                fine &= values == np.floor(values)
            if np.count_nonzero(fine) < fine.size:
                rule = "A position must be finite."
                if self.target.position.dtype == np.uint8:
                    rule = f"A field's position holds codes from 0 to {high:g}, not its values."
                elif discrete:
                    rule = "It must be a whole number in the variable's support."
                raise BrokenSampler(
                    f"{self.name}.{method} gave {name!r} the position {values[~fine][0]}. {rule}"
                )

    def _accept(self, state: Any, method: str) -> State:
        """Check a state that Python code returned, and make its position the block's value."""
        current = self.target.position
        if not isinstance(state, dict) or "position" not in state:
            found = f"one with {list(state)}" if isinstance(state, dict) else type(state).__name__
            raise TypeError(
                f"{self.name}.{method} must give its state as a dict with a 'position', not {found}."
            )
        position = np.asarray(state["position"])
        if position.shape != current.shape:
            raise BrokenSampler(
                f"{self.name}.{method} gave a position of shape {position.shape}, but the block's is "
                f"{current.shape}."
            )
        if position.dtype.kind not in "fiub":
            raise BrokenSampler(
                f"{self.name}.{method} gave a position of {position.dtype}, not of real numbers."
            )
        # A first state nearly always holds the position that it was given, and a large field is slow to check.
        if np.count_nonzero(np.isfinite(position)) < position.size or (method == "step" and self._discrete):
            self._require_values(position, method)
        current[...] = position
        return state

    def _step(self, *_: int) -> int:
        target, declared = self.target, self.sampler.stats
        if self._changed:
            self.state["position"] = target.position.copy()
        result = self.sampler.step(target, self.state, self.rng, bool(self._tune))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], (dict, Mapping))):
            raise TypeError(
                f"{self.name}.step must return its state and a dict of statistics, which may be empty."
            )
        self.state, stats = self._accept(result[0], "step"), result[1]
        if stats.keys() != declared.keys():
            raise BrokenSampler(
                f"{self.name}.step reported {sorted(stats)}, but declares {sorted(declared)}."
            )
        for name, value in stats.items():
            kind = declared[name]
            try:
                if kind is not float and kind(value) != value:
                    raise ValueError
                self._cells[name][()] = value if kind is not float else float(value)
            except (TypeError, ValueError, OverflowError):
                raise BrokenSampler(
                    f"{self.name}.step reported {name}={value!r}, but declares one {kind.__name__}."
                ) from None
        return OK
