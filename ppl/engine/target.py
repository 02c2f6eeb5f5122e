"""What a sampler sees: the density of its own block of variables, given the others."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.compiler.rows.shards import ShardedContext
from ppl.distributions import MvNormal, Normal
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Assigned, Sampler
from ppl.expressions.graph.node import Input, Shape, const, evaluate
from ppl.expressions.numpy_api.tensor import as_tensor
from ppl.lowering.density import Density, draw_program
from ppl.lowering.replica import Replica
from ppl.lowering.space import kind_of
from ppl.native.failure import Control
from ppl.native.memory import Array, address_of, aligned
from ppl.native.record import Handle, Record

if TYPE_CHECKING:
    from ppl.engine.sweep import Sweep


class Part(NamedTuple):
    """One variable of a block."""

    name: str
    kind: str
    slice: slice  # Of the position.
    shape: Shape  # As held there, which for a simplex is not its own.
    bounds: tuple[float, float]  # Of what is held there: infinite if transformed, 0 to q - 1 for a field.
    on_surface: bool  # Whether equations tie the numbers held there, as for an untransformed simplex.
    events: int  # How many equal pieces of the slice its prior makes independent. 1 for a field.


class Pointer(NamedTuple):
    """`int64 function(uint64 dim, double *x, double *gradient, double *logp, void *context)`.

    It returns 0, 1 for a point to reject, or a negative number after a fatal error. The addresses are
    valid while this tuple lives, for one thread at a time.
    """

    function: int
    context: int
    owner: Any


class Target(Record):
    """One chain's view of one block. A position is a flat array: unconstrained float64, or a field's codes.

    The log-density includes every Jacobian that depends on the block, may leave out terms that do
    not, and is never NaN: -inf is a point to reject. Results are new arrays, which the caller owns.
    A kernel sees the fields below, and calls the functions of `ppl.plugin` in place of the methods.
    """

    dim: int
    tune: bool = True
    changed: bool = True
    """Whether others may have altered the density or the position since the last step."""
    threads: int
    """How many cores one step may use. The draws must not depend on it."""
    control: Control
    density: Handle | None = None
    gradient: Handle | None = None
    likelihood: Handle | None = None

    def __init__(self, replica: Replica, names: tuple[str, ...], sampler: Sampler, threads: int = 1) -> None:
        self.replica, self.names, self.sampler = replica, names, sampler
        self.position = replica.position(names)
        """The block's current value. It is the model's own memory."""
        self.is_whole = len(names) == len(replica.space.raw)
        """Whether the block holds every latent variable."""
        super().__init__(dim=self.position.size, threads=threads, control=replica.control)
        self._functions: dict[tuple[Density, bool], Context | ShardedContext] = {}
        self.windows: dict[int, set[int]] = {}
        """For each length of warm-up that has been asked for, the iterations at which its sampler adapts."""
        self._forks: dict[tuple[int, ...], tuple[Any, Sweep]] = {}

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        return self.replica.density.cached(("parts", self.names), self._parts)

    def _parts(self) -> tuple[Part, ...]:
        space, parts = self.replica.space, []
        ends = {True: 0, False: 0}
        for name in self.names:
            raw, kind = space.raw[name], kind_of(space.model.variables[name])
            assert isinstance(raw.op, Input)
            span = slice(ends[raw.op.codes], ends[raw.op.codes] + raw.size)
            ends[raw.op.codes] = span.stop
            tied = name in space.untransformed and space.model.priors[name].dist.support.is_surface(raw.shape)
            prior = space.working.priors.get(name)
            events = math.prod(prior.shape[: len(prior.shape) - prior.dist.event_ndim]) if prior else 1
            parts.append(Part(name, kind, span, raw.shape, raw.op.bounds, tied, events))
        return tuple(parts)

    @property
    def has_init(self) -> bool:
        """Whether the user chose where all of the block starts."""
        return self.replica.given.issuperset(self.names)

    @property
    def takes_swaps(self) -> bool:
        """Whether the block may be handed points from modes that its warm-up never saw, as a rung of a ladder is."""
        return self.replica.takes_swaps

    @property
    def stopped(self) -> bool:
        """Whether to return at once: the run was interrupted or has failed."""
        return self.control.stop

    def fork(self, *samplers: str | Sampler) -> "Sweep":
        """A sweep in which these samplers take turns to move this block. The same samplers give the same sweep."""
        from ppl.engine.sweep import Sweep  # A sweep is made of targets.

        if (key := tuple(map(id, samplers))) not in self._forks:
            assigned = [Assigned(self.names, find_sampler(sampler)) for sampler in samplers]
            self._forks[key] = samplers, Sweep(self.replica, assigned, threads=self.threads)
        return self._forks[key][1]

    def function(self, need: str = "log_density") -> Context | ShardedContext:
        """The compiled "log_density", "gradient", "log_likelihood" or "prior_draw", as a handle for `invoke`."""
        if need == "prior_draw":
            return self._prior_draw
        density = self.replica.density
        if need == "log_likelihood":
            _, density = density.split(self.names)
        return self._function(density, need == "gradient")

    def _function(self, density: Density, gradient: bool) -> Context | ShardedContext:
        if (density, gradient) not in self._functions:
            if gradient:
                self._require_continuous()
            program, bind = density.sharded(self.names, gradient), self.replica.bind
            self._functions[density, gradient] = (
                bind(program) if isinstance(program, Program) else ShardedContext(program, bind, self.threads)
            )
        return self._functions[density, gradient]

    @property
    def gradient_cost(self) -> float:
        """About how many operations a gradient takes: a measure of time that is the same on every machine."""
        return self.function("gradient").program.cost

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
    def _buffers(self) -> tuple[Array, int, Array, int]:
        argument, gradient = aligned(self.dim, self.position.dtype), aligned(self.dim)
        return argument, address_of(argument), gradient, address_of(gradient)

    def _loaded(self, position: Any) -> int:
        """The address of a copy of the position."""
        argument, address, _, _ = self._buffers
        if (position.shape if type(position) is np.ndarray else np.shape(position)) != argument.shape:
            raise ValueError(
                f"A position of {self.names} has shape {argument.shape}, not {np.shape(position)}."
            )
        argument[:] = position
        return address

    def log_density(self, position: Array) -> float:
        """The block's log-density at a position, up to a constant."""
        return self._function(self.replica.density, False)(self._loaded(position))

    def log_density_and_gradient(self, position: Array) -> tuple[float, Array]:
        """Both, at a position. The gradient means nothing where the log-density is -inf."""
        _, _, gradient, out = self._buffers
        return self._function(self.replica.density, True)(self._loaded(position), out), gradient.copy()

    def log_prior(self, position: Array) -> float:
        """The part of `log_density` that is the priors of the block's own variables, with their Jacobians."""
        return self._function(self.replica.density.split(self.names)[0], False)(self._loaded(position))

    def log_likelihood(self, position: Array) -> float:
        """The rest of `log_density`: the data, and the priors of other blocks that depend on this one."""
        return self.function("log_likelihood")(self._loaded(position))

    @functools.cached_property
    def _prior_draw(self) -> Context:
        space = self.replica.space

        def build() -> Program:
            return draw_program(space, {name: space.prior_draw(name) for name in self.names}, self.names)

        return self.replica.bind(space.model.cached(("prior draw", space, self.names), build))

    def draw_prior(self, rng: np.random.Generator) -> Array:
        """A position drawn from `log_prior`, for a block of priors. ValueError if one has no draws."""
        stream, draw = rng.integers(2**64, size=4, dtype=np.uint64), np.empty(self.dim)
        self._prior_draw(address_of(stream), address_of(draw))
        return draw

    def gaussian_prior_mean(self) -> Array | None:
        """The mean of `log_prior` if that is Normal or MvNormal priors, none of which depends on another.

        A sampler that calls it should name "log_likelihood" in its `needs`, so that its priors keep their form.
        """
        space, means = self.replica.space, []
        for name in self.names:
            prior = space.working.priors.get(name)
            if prior is None or type(prior.dist) not in (Normal, MvNormal) or name in space.coordinates:
                return None
            moved = {*space.moved_by(self.names)} - {name}
            if not moved.isdisjoint(space.working.depends_on([space.working.terms[name]])):
                return None
            means.append(prior.dist.standardized().to_value(as_tensor(np.zeros(prior.shape))).node)
        return np.concatenate([mean.ravel() for mean in self.replica.evaluate(space.express(means))])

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
