"""A path of densities from a reference, normalised and easy to draw from, to the model's own.

At coldness c the log-density is `reference + c * gap`, where the gap is the model's less the reference's.
With the prior as the reference, the gap is the likelihood, with any energies and factors.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.compiler.program import Program
from ppl.distributions import StudentT
from ppl.engine.assignment import Assigned, assign
from ppl.engine.kernel import advance
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import KINDS, Sampler, SamplerSpec
from ppl.engine.snapshot import restore, snapshot
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import Node, const, placeholder, substitute
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import STREAM, Random
from ppl.lowering.density import Density, Replica
from ppl.lowering.space import Space, kind_of
from ppl.native.failure import raise_failure
from ppl.native.jit import entry, inline, jit
from ppl.native.memory import Array, address, address_of, call, copy_bytes, pointer, poll
from ppl.native.random import Stream, below, new_stream

__all__ = [
    "Path",
    "PathSampler",
    "Rung",
    "advance_rung",
    "diverged",
    "gap_at",
    "load_point",
    "next_step",
    "path_of",
    "redraw",
    "require_completed",
    "save_point",
]

COLDNESS = placeholder("/coldness")
WIDE, WIDE_IN_LOGS = 30.0, 3.0
"""A fitted reference starts this wide, so that it reaches distant modes: as a number, or on a log scale."""


def path_of(space: Space, fit_all: bool = False, annealed: bool = False) -> "Path":
    return space.model.cached(("path", space, fit_all, annealed), lambda: Path(space, fit_all, annealed))


class Path:
    """The reference is uniform on each field, and is each other variable's prior where that has draws.

    The rest, or with `fit_all` every continuous variable, are `fitted`: they get a Student t on the
    unconstrained scale, whose location and scale a sampler may set. An `annealed` path goes on past
    coldness 1, as that power of the density on the user's scale.
    """

    def __init__(self, space: Space, fit_all: bool, annealed: bool) -> None:
        self.space, variables = space, space.model.variables
        self.fitted: dict[str, tuple[Node, Node]] = {}
        self._draws: dict[Node, Node] = {}
        self._reference: list[Node] = []
        self._gap: list[Node] = []
        mixed = ops.minimum(COLDNESS, 1.0) if annealed else COLDNESS
        terms: list[Node] = []
        for name, variable in variables.items():
            own = space.terms.get(name, [])
            if variable.kind == "field" and variable.latent:
                self._gap.append(const(variable.node.size * math.log(len(variable.values))))
            elif variable.kind != "prior":
                self._gap += own
                terms += [ops.multiply(COLDNESS, term) for term in own]
            elif (stand_in := self._refer(name, fit_all)) is None:
                self._reference += own
                terms += own
            else:
                self._reference.append(stand_in)
                self._gap += [*own, ops.negative(stand_in)]
                terms += [ops.multiply(ops.subtract(1.0, mixed), stand_in)]
                terms += [ops.multiply(mixed, term) for term in own]
            if annealed and variable.kind == "prior":
                terms.append(
                    ops.multiply(ops.maximum(ops.subtract(COLDNESS, 1.0), 0.0), space.user_terms[name])
                )
        parameters: dict[Node, Any] = {COLDNESS: 1.0}
        for name, (location, scale) in self.fitted.items():
            width = (
                WIDE if space.values[name] is space.raw[name] or variables[name].noncentered else WIDE_IN_LOGS
            )
            parameters |= {location: np.zeros(location.shape), scale: np.full(scale.shape, width)}
        self.density = Density(space, terms, parameters)

    def _refer(self, name: str, fit: bool) -> Node | None:
        """Write a prior's draw from the reference. Returns the reference's term, unless that is the prior's."""
        space, variable, rng = self.space, self.space.model.variables[name], Random(name)
        raw, dist, continuous = space.raw[name], variable.dist, kind_of(variable) == "continuous"
        assert dist is not None
        if not (fit and continuous):
            transformed = continuous and name not in space.untransformed
            dist = dist.standardized().standard if variable.noncentered and transformed else dist
            try:
                value = dist.draw(rng, variable.shape)
            except ValueError as error:
                if not continuous:
                    raise ValueError(f"There is no reference to start {name!r} from. {error}") from None
            else:
                free = dist.support.unconstrain_draw(value, rng) if transformed else value
                self._draws[raw] = substitute(space.express([free.node]), self._draws)[0]
                return None
        self.fitted[name] = (
            placeholder(f"/{name}/location", raw.shape),
            placeholder(f"/{name}/scale", raw.shape),
        )
        stand_in = StudentT(nu=4, mu=Tensor(self.fitted[name][0]), sigma=Tensor(self.fitted[name][1]))
        self._draws[raw] = stand_in.draw(rng, raw.shape).node
        return stand_in.log_density(Tensor(raw)).node

    def gap_program(self) -> Program:
        def build() -> Program:
            reference, gap = (self.density.summed(sums.pieces(own)) for own in (self._reference, self._gap))
            # A draw with invalid parameters is outside the model, so it has no weight.
            return Program(
                value=ops.where(ops.less(ops.absolute(reference), np.inf), sums.defined(gap), -np.inf)
            )

        return self.density.cached("gap", build)

    def draw_program(self, order: tuple[str, ...]) -> Program:
        """Writes a draw of these priors from the reference, given the fields. Its argument is the stream."""

        def build() -> Program:
            draws = [self._draws[self.space.raw[name]] for name in order]
            flat = movement.concatenate([movement.reshape(draw, (draw.size,)) for draw in draws])
            return Program(argument=STREAM, vector=flat)

        return self.density.cached(("draw", order), build)

    def first_step(self, assigned: Sequence[Assigned]) -> float:
        """A coldness, at most 1, whose density still overlaps the reference well. It depends on the model alone."""

        def measure() -> float:
            gaps = Rung(self, assigned).draw(new_stream(np.random.SeedSequence(0)), 200)
            return next_step(gaps, 0.5, 1.0)

        return self.density.cached("first step", measure)

    def constants(self, log_z: float, error: float) -> dict[str, Any]:
        """The log of the density's integral, under the names that are true of it, for a sampler's report."""
        variables = self.space.model.variables.values()
        kinds = {variable.kind for variable in variables}
        vague = [
            v.name for v in variables if v.kind == "prior" and v.dist and not _normalised(v.dist, v.shape)
        ]
        if vague and "likelihood" in kinds:
            return {"no_evidence": f"The prior of {vague[0]!r} is improper or not normalised."}
        names = [
            "log_z",
            *["log_evidence"] * ("likelihood" in kinds and kinds.isdisjoint({"energy", "factor"})),
        ]
        return {name + suffix: value for name in names for suffix, value in (("", log_z), ("_error", error))}


def _normalised(dist: Any, shape: tuple[int, ...]) -> bool:
    """A built-in distribution lacks draws only if its constant is infinite or unknown. A user's may just lack them."""
    try:
        if type(dist).__module__.startswith("ppl."):
            dist.draw(Random(), shape)
    except ValueError:
        return False
    return bool(dist.proper)


def next_step(gaps: Array, share: float, most: float) -> float:
    """The step in coldness, up to `most`, whose weights leave this share of the finite gaps' effective number."""
    below_top = gaps[np.isfinite(gaps)] - gaps.max()

    def enough(step: float) -> bool:
        weights = np.exp(step * below_top)
        return bool(weights.sum() ** 2 >= share * len(weights) * (weights @ weights))

    if enough(most):
        return most
    low, high = -700.0, math.log(most)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if enough(math.exp(middle)) else (low, middle)
    return math.exp(low)


# A rung's table. FIELDS are rows of (address, sites, values), and FLAGS the addresses of "diverging" statistics.
SWEEP, GAP, DRAW, REALS, REAL_BYTES, CODES, CODE_BYTES, FIELDS, FIELD_COUNT, FLAGS, FLAG_COUNT = range(11)


class Rung:
    """A replica at one coldness, with samplers on its blocks. To the functions below it is a handle.

    A point is all of its values, as `point_size` bytes that begin with the float64 of its priors.
    """

    def __init__(self, path: Path, assigned: Sequence[Assigned], control: Array | None = None) -> None:
        self.path, self.sweep = path, Sweep(path.density, assigned, control)
        replica = self.replica = self.sweep.replica
        self.coldness = replica.arrays[COLDNESS]
        self.point_size = -(-(replica.reals.nbytes + replica.codes.nbytes) // 8) * 8
        variables = [path.space.model.variables[name] for names, _ in assigned for name in names]
        priors = tuple(variable.name for variable in variables if variable.kind == "prior")
        fields = [(address_of(replica[v.name]), v.node.size, len(v.values)) for v in variables if v.values]
        self._fields, self._flags = np.array(fields, np.int64), np.zeros(len(assigned), np.int64)
        self._gap = replica.bind(path.gap_program())
        self._draw = replica.bind(path.draw_program(priors)) if priors else None
        self._table = np.array(
            [
                *(self.sweep.address, self._gap.address, self._draw.address if self._draw else 0),
                *(
                    address_of(replica.reals),
                    replica.reals.nbytes,
                    address_of(replica.codes),
                    replica.codes.nbytes,
                ),
                *(address_of(self._fields), len(fields), address_of(self._flags), 0),
            ]
        )
        self.address = address_of(self._table)

    def start(self, source: Replica, rng: np.random.Generator) -> None:
        """Take another replica's values, and make the samplers' first states."""
        self.replica.copy_from(source)
        self.sweep.start(rng)
        flags = [b.stats.cell("diverging") for b in self.sweep.blocks if "diverging" in b.sampler.stats]
        self._flags[: len(flags)], self._table[FLAG_COUNT] = [*map(address_of, flags)], len(flags)

    def reference(self) -> dict[str, tuple[Array, Array]]:
        """The location and scale of each fitted variable, to read or to write into."""
        arrays = self.replica.arrays
        return {
            name: (arrays[location], arrays[scale]) for name, (location, scale) in self.path.fitted.items()
        }

    def snapshot(self) -> Any:
        return snapshot(self.sweep)

    def restore(self, data: Any) -> None:
        restore(self.sweep, data)

    def load(self, point: Array) -> None:
        reals, codes = self.replica.reals, self.replica.codes
        reals[:], codes[:] = point[: reals.nbytes].view(float), point[reals.nbytes :][: codes.size]

    def draw(self, stream: Array, count: int, points: Array | None = None) -> Array:
        """The gaps of independent draws from the reference. The last stays in the replica, and all go to `points`."""
        gaps = np.full(count, -np.inf)
        kept = np.zeros((0, 0), np.uint8) if points is None else points
        _draw_many(self.address, stream, address_of(self.replica.control), gaps, kept)
        raise_failure()
        return gaps


def require_completed(completed: bool) -> None:
    """After a compiled loop of `advance_rung`, raise whatever went wrong in it."""
    raise_failure()
    if not completed:
        raise RuntimeError("A compiled step raised the exception above, or did not return OK.")


@inline
def advance_rung(rung: int, rng: Stream, tune: bool, changed: bool) -> int:
    """As `advance`."""
    return advance(pointer(rung, np.int64)[SWEEP], rng, tune, changed)


@inline
def gap_at(rung: int) -> float:
    """The gap at the rung's values. Never NaN."""
    context = pointer(rung, np.int64)[GAP]
    call(pointer(context, np.int64)[0], (0, 0, 0, context + 8, context))
    return pointer(context, np.float64)[1]  # type: ignore[no-any-return]


@jit
def redraw(rung: int, rng: Stream) -> float:
    """Give the rung an independent draw from the reference, and return its gap."""
    table = pointer(rung, np.int64)
    fields, context = pointer(table[FIELDS], np.int64), table[DRAW]
    for k in range(table[FIELD_COUNT]):
        codes, values = pointer(fields[3 * k], np.uint8), fields[3 * k + 2]
        for site in range(fields[3 * k + 1]):
            codes[site] = below(rng, values)
    if context != 0:
        call(pointer(context, np.int64)[0], (4, address(rng), table[REALS], context + 8, context))
    return gap_at(rung)


@inline
def save_point(rung: int, point: int) -> None:
    table = pointer(rung, np.int64)
    copy_bytes(point, table[REALS], table[REAL_BYTES])
    copy_bytes(point + table[REAL_BYTES], table[CODES], table[CODE_BYTES])


@inline
def load_point(rung: int, point: int) -> None:
    table = pointer(rung, np.int64)
    copy_bytes(table[REALS], point, table[REAL_BYTES])
    copy_bytes(table[CODES], point + table[REAL_BYTES], table[CODE_BYTES])


@inline
def diverged(rung: int) -> bool:
    """Whether any of the rung's samplers reported that its last step diverged."""
    table, found = pointer(rung, np.int64), False
    for k in range(table[FLAG_COUNT]):
        found |= pointer(pointer(table[FLAGS], np.int64)[k], np.uint8)[0] != 0
    return found


@entry
def _draw_many(rung: int, rng: Array, control: int, gaps: Array, points: Array) -> None:
    for k in range(len(gaps)):
        if poll(control) != 0:
            return
        gaps[k] = redraw(rung, rng)
        if k < len(points):
            save_point(rung, address(points[k]))


class PathSampler(Sampler):
    """The base of a sampler that moves a whole model along a path, by way of the `sampler` that it wraps."""

    handles = KINDS
    needs = frozenset[str]()
    sampler: SamplerSpec

    def untransformed(self, names: Sequence[str]) -> list[str]:
        spec = self.sampler
        blocks: Any = (
            {} if spec is None else {tuple(names): spec} if isinstance(spec, str | Sampler) else spec
        )
        found = []
        for key, choice in blocks.items():
            block = [name for name in (key if isinstance(key, tuple) else (key,)) if name in names]
            found += [*find_sampler(choice).untransformed(block)]
        return found

    def inner(self, target: Target) -> list[Assigned]:
        """The blocks of the wrapped sampler."""
        model, own = target.replica.space.model, type(self).__name__
        if len(target.names) < len(model.latents):
            raise ValueError(
                f"{own} must move all the variables: its hotter copies would not follow the others. "
                f"Give it the whole model, and put the blocks inside: {own}(sampler={{...}})."
            )
        return assign(model, self.sampler)
