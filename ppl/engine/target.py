"""What a sampler sees: the density of its own block of variables, given the others."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.compiler.rows.shards import ShardedContext
from ppl.engine.sampler import Sampler
from ppl.expressions.graph.node import Input, Shape, const, evaluate
from ppl.lowering.density import Replica
from ppl.lowering.space import kind_of
from ppl.native.memory import Array, address_of, aligned
from ppl.native.record import Record


class Part(NamedTuple):
    """One variable of a block."""

    name: str
    kind: str
    slice: slice  # Of the position.
    shape: Shape  # As held there, which for a simplex is not its own.
    bounds: tuple[float, float]  # Of what is held there: infinite if transformed, 0 to q - 1 for a field.


class Pointer(NamedTuple):
    """`int64 function(uint64 dim, double *x, double *gradient, double *logp, void *context)`.

    It returns 0, 1 for a point to reject, or a negative number after a fatal error. The addresses are
    valid while this tuple lives, for one thread at a time.
    """

    function: int
    context: int
    owner: Any


class Target:
    """One chain's view of one block. A position is a flat array: unconstrained float64, or a field's codes.

    The log-density includes every Jacobian that depends on the block, may leave out terms that do
    not, and is never NaN: -inf is a point to reject. Results are new arrays, which the caller owns.
    """

    def __init__(self, replica: Replica, names: tuple[str, ...], sampler: Sampler) -> None:
        self.replica, self.names, self.sampler = replica, names, sampler
        self.position = replica.position(names)
        """The block's current value. It is the model's own memory."""
        self.dim = self.position.size
        self.threads = 1
        """How many cores one step may use. The draws must not depend on it."""
        self._functions: dict[bool, Context | ShardedContext] = {}
        control = address_of(replica.control)
        self.record = Record(
            dict(tune=True, changed=True, dim=self.dim, control=control, density=0, gradient=0)
        )

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        space, parts = self.replica.space, []
        ends = {True: 0, False: 0}
        for name in self.names:
            raw, kind = space.raw[name], kind_of(space.model.variables[name])
            assert isinstance(raw.op, Input)
            start = ends[raw.op.codes]
            ends[raw.op.codes] += raw.size
            parts.append(Part(name, kind, slice(start, start + raw.size), raw.shape, raw.op.bounds))
        return tuple(parts)

    @property
    def changed(self) -> bool:
        """Whether the density or the position may have been changed, by others, since the last step."""
        return bool(self.record["changed"])

    @property
    def stopped(self) -> bool:
        """Whether to return at once: the run was interrupted or has failed."""
        return bool(self.replica.control[0])

    def function(self, gradient: bool = False) -> Context | ShardedContext:
        """The compiled log-density, as a handle for a kernel's `evaluate`. `.program.cost` counts its operations."""
        if gradient not in self._functions:
            if gradient:
                self._require_continuous()
            program, bind = self.replica.density.sharded(self.names, gradient), self.replica.bind
            self._functions[gradient] = (
                bind(program)
                if isinstance(program, Program)
                else ShardedContext(program, bind, lambda: self.threads)
            )
        return self._functions[gradient]

    def _require_continuous(self) -> None:
        for part in self.parts:
            if part.kind != "continuous":
                raise ValueError(
                    f"{type(self.sampler).__name__} needs a gradient, but {part.name!r} is discrete."
                )

    def pointer(self) -> Pointer:
        """The log-density and its gradient as a C function, with a context of its own."""
        self._require_continuous()
        context = self.replica.bind(self.replica.density.program(self.names, True))
        return Pointer(context.program.code.address, context.address, context)

    @functools.cached_property
    def _load(self) -> Callable[[Any], tuple[int, int, Array]]:
        argument, slope = aligned(self.dim, self.position.dtype), aligned(self.dim)
        result, shape = (address_of(argument), address_of(slope), slope), argument.shape

        def load(position: Any) -> tuple[int, int, Array]:
            if (position.shape if type(position) is np.ndarray else np.shape(position)) != shape:
                raise ValueError(f"A position of {self.names} has shape {shape}, not {np.shape(position)}.")
            argument[:] = position
            return result

        return load

    def log_density(self, position: Array) -> float:
        return self.function()(self._load(position)[0])

    def log_density_and_gradient(self, position: Array) -> tuple[float, Array]:
        """The gradient means nothing where the log-density is -inf."""
        argument, out, slope = self._load(position)
        return self.function(True)(argument, out), slope.copy()

    def constrain(self, position: Array) -> dict[str, Array]:
        """The block's variables on the user's scale."""
        space = self.replica.space
        own = {space.raw[part.name]: position[part.slice].reshape(part.shape) for part in self.parts}
        values = evaluate([space.values[name] for name in self.names], {**self.replica.arrays, **own})
        return dict(zip(self.names, values))

    def unconstrain(self, values: Mapping[str, Any]) -> Array:
        """The position of a block of priors, from their values on the user's scale."""
        space = self.replica.space
        known, checked = dict(self.replica.arrays), space.model.given(values, "unconstrain", self.names)
        for name in (name for name in space.raw if name in self.names):
            known[space.raw[name]] = evaluate([space.unconstrain(name, const(checked[name]))], known)[0]
        return np.concatenate([known[space.raw[name]].ravel() for name in self.names])
