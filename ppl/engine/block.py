"""One sampler at work on one block of one chain, as a C function, whether it was written for Numba or not."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl.compiler.program import Invocable
from ppl.engine.kernel import OK
from ppl.engine.sampler import Kernel, State
from ppl.engine.target import Target
from ppl.native.failure import Callback, Control
from ppl.native.memory import Array, call
from ppl.native.random import Stream
from ppl.native.record import Handle, Record, Workspace, compile_for

_LARGEST = sys.float_info.max
_FUNCTIONS = {"log_density": "density", "gradient": "gradient", "log_likelihood": "likelihood"}
"""Each need of a kernel, and the field of its target that holds the function."""


class BrokenSampler(ValueError):
    """A sampler gave the runner something that no correct one could."""


class Step(Workspace):
    """What `advance` calls for one block: `kernel(state, target, rng)`."""

    kernel: Handle | int
    state: Handle
    target: Target
    diverging: Array
    """The memory of the statistic of that name, or a zero."""


class _Guard(Workspace):
    """A kernel with its state, and the limits of its position: rows of (start, stop, low, high, discrete)."""

    kernel: int
    state: Handle
    position: Array
    limits: Array
    complain: Handle


def _guarded(guard: _Guard, target: Target, rng: Stream) -> int:
    """Run a kernel, and then check the position that it left. `complain` says what is wrong with that."""
    if call(guard.kernel, (guard.state, target, rng)) != OK:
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


def _unavailable(message: str, control: Control) -> Invocable:
    """What a kernel gets in place of a function that was not compiled. It is -inf, and stops the chain."""

    def fail(*_: int) -> int:
        control.stop = True
        raise BrokenSampler(message)

    return Invocable(code=Callback(fail, 5))


class Block:
    """`stats` holds the sampler's own statistics: for a kernel it is the state itself.

    `cells` has the memory of each declared statistic, whether its own or a wrapped sampler's.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.sampler, self.rng = target, target.sampler, rng
        self.name = type(self.sampler).__name__
        self.state = self._accept(self.sampler.init(target, target.position.copy(), rng), "init")
        kernel = self.sampler.kernel(target, self.state)
        self.compiled = kernel is not None
        borrowed = self.sampler.borrowed_stats(target)
        self._own_stats = {name: kind for name, kind in self.sampler.stats.items() if name not in borrowed}
        code: Handle | int
        if kernel is None:
            state = self.stats = Record({name: kind() for name, kind in self._own_stats.items()})
            code = Callback(self._step, 3)
            target.control.steps_in_python = True
        else:
            state = self.state = self.stats = self._as_record(self.state)
            self._supply_functions()
            code = self._compile(kernel, state)
            if "valid_position" not in self.sampler.provides:
                state = self._guard(code)
                code = self._compile(_guarded, state)
        self.cells = {name: self.stats.cell(name) for name in self._own_stats} | dict(borrowed)
        diverging = self.cells.get("diverging", np.zeros(1))
        self.step = Step(kernel=code, state=state, target=target, diverging=diverging.reshape(1).view(float))

    def provided(self, name: str) -> Array | None:
        """The memory of a number that the sampler's kernel `provides`, or None if it does not."""
        return self.stats.cell(name) if self.compiled and name in self.sampler.provides else None

    def _as_record(self, state: State) -> Record:
        if not isinstance(state, Record):
            stats = {name: kind(state.get(name, 0)) for name, kind in self._own_stats.items()}
            state = Record({**state, **stats, "position": self.target.position})
        state["position"] = self.target.position
        provided = dict.fromkeys(self.sampler.provides - {"valid_position"}, float)
        for name, kind in {**provided, **self._own_stats}.items():
            if type(state.get(name)) is not kind:
                raise BrokenSampler(
                    f"{self.name} declares {name!r}, but its state has no such {kind.__name__}."
                )
        return state  # type: ignore[no-any-return]

    def _supply_functions(self) -> None:
        target = self.target
        flat = target.dim == sum(target.replica[name].size for name in target.names)
        for need, field in _FUNCTIONS.items():
            if need in self.sampler.needs and flat:
                target[field] = target.function(need)
            elif target[field] is None:
                advice = f"Add {need!r} to its needs" if flat else "Set joint = False, to keep fields apart"
                message = f"{self.name}.kernel asked for a {need} that it was not given. {advice}."
                target[field] = _unavailable(message, target.control)

    def _compile(self, kernel: Kernel, state: Record) -> int:
        try:
            return compile_for(kernel, state, self.target, Stream)
        except Exception as error:
            error.add_note(f"This is {self.name}'s kernel, whose state has {', '.join(state)}.")
            error.add_note("Numba compiles a kernel, and every path through it must return plugin.OK or 0.")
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

    def _guard(self, kernel: int) -> _Guard:
        limits, complain = np.array(list(self._limits.values()), float), Callback(self._complain, 1)
        return _Guard(
            kernel=kernel, state=self.state, position=self.target.position, limits=limits, complain=complain
        )

    def _complain(self, _: int) -> int:
        self._require_values(self.target.position, "kernel")
        return 0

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
        if not isinstance(state, dict | Record) or "position" not in state:
            found = f"one with {list(state)}" if isinstance(state, dict | Record) else type(state).__name__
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
        # Discrete values are checked after `step` only: `init` rarely changes them, and a large field takes long.
        if np.count_nonzero(np.isfinite(position)) < position.size or (method == "step" and self._discrete):
            self._require_values(position, method)
        current[...] = position
        return state

    def _step(self, *_: int) -> int:
        target, declared = self.target, self._own_stats
        if target.changed:
            self.state["position"] = target.position.copy()
        result = self.sampler.step(target, self.state, self.rng, target.tune)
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
                self.cells[name][()] = value if kind is not float else float(value)
            except (TypeError, ValueError, OverflowError):
                raise BrokenSampler(
                    f"{self.name}.step reported {name}={value!r}, but declares one {kind.__name__}."
                ) from None
        return OK
