"""For samplers that move a whole model along a path of densities, from a reference to the posterior."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.engine import plan
from ppl.engine.assignment import assign
from ppl.engine.chain import Chain
from ppl.engine.kernel import OK
from ppl.engine.plan import Plan
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import KINDS, Assigned, Companions, Kernel, Sampler, SamplerSpec
from ppl.engine.snapshot import restore, snapshot
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.lowering.copies import stretches
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.tempered import BETA, GRID, LINES, SEGMENTS, Path, energy_path_of, path_of, varied_energy
from ppl.modeling.joint import Model
from ppl.native.failure import Control
from ppl.native.jit import inline
from ppl.native.memory import Array, address, pointer
from ppl.native.random import Stream, below, new_stream
from ppl.native.record import Handle, Record

__all__ = [
    "SEGMENTS",
    "Companions",
    "Model",
    "Path",
    "PathSampler",
    "Replica",
    "Rung",
    "copy_log_ratios",
    "next_step",
    "swap_copy",
    "swap_points",
    "varied_energy",
]


class PathSampler(Sampler):
    """The base of a sampler that moves each density of a path by way of the `sampler` that it wraps."""

    handles = KINDS
    needs = frozenset[str]()
    provides = frozenset({"valid_position"})
    tempers = True
    sampler: SamplerSpec

    def untransformed(self, names: Sequence[str]) -> Iterable[str]:
        spec = self.sampler
        blocks: Any = {tuple(names): spec} if isinstance(spec, str | Sampler) else spec or {}
        for key, choice in blocks.items():
            block = [name for name in (key if isinstance(key, tuple) else (key,)) if name in names]
            yield from find_sampler(choice).untransformed(block)

    def rung(self, target: Target, fit_all: bool = False) -> "Rung":
        """A first rung, at the model's own density. With `fit_all`, every continuous variable gets a fitted reference.

        If the sampler has `companions`, the path varies their energy alone.
        """
        space, own = target.replica.space, type(self).__name__
        if not target.is_whole:
            raise ValueError(
                f"{own} must move all the variables: its hotter copies would not follow the others. "
                f"Give it the whole model, and put the blocks inside: {own}(sampler={{...}})."
            )
        varied = self.companions(space.model)
        path = energy_path_of(space, varied.energy) if varied else path_of(space, fit_all)
        rung = Rung(path, assign(space.model, self.sampler), target.control)
        rung.replica.set_sites(target.replica.sites())
        return rung


class Rung(Record):
    """A replica at one inverse temperature `beta` of a path, with samplers on its blocks."""

    sweep: Sweep
    point: Array
    """All of its values, as bytes. Rungs with the same blocks lay them out alike."""
    reals: Array
    """The values of its priors: the start of the point."""
    log_ratio: Handle
    """`invoke` gives the log-likelihood ratio of the model to the reference at the point. It is never NaN."""
    by_copy: Handle | None
    """Writes that for each of the path's independent `copies`, if there are several."""
    stretches: Array
    """Rows (first byte, bytes in a copy): where the copies of each variable lie in the point."""

    def __init__(
        self,
        path: Path,
        assigned: Sequence[Assigned],
        control: Control | None = None,
        density: Density | None = None,
    ) -> None:
        self.path, self.assigned = path, assigned
        sweep = Sweep(density or path.tempered, assigned, control)
        replica = self.replica = sweep.replica
        self.beta = replica.arrays[BETA]
        super().__init__(
            sweep=sweep,
            point=replica.buffer,
            reals=replica.reals,
            log_ratio=replica.bind(path.log_ratio_program()),
            by_copy=replica.bind(path.copy_log_ratios_program()) if path.copies > 1 else None,
            stretches=stretches(replica, path.copies),
        )

    def another(self, beta: float) -> "Rung":
        """A rung with the same blocks and reference, not yet started. At beta = 0 it draws from the reference."""
        draws = beta == 0 and self.path.log_z_at_zero is not None
        rung = Rung(self.path, self._reference_block() if draws else self.assigned, self.replica.control)
        rung.replica.takes_swaps = self.replica.takes_swaps
        for node in self.replica.density.parameters:
            rung.replica.arrays[node][...] = beta if node is BETA else self.replica.arrays[node]
        return rung

    def piecewise(self) -> tuple["Rung", Array, Array]:
        """A rung with the same blocks under `Path.piecewise`, not yet started, and its grid and lines to write into."""
        rung = Rung(self.path, self.assigned, self.replica.control, self.path.piecewise)
        return rung, rung.replica.arrays[GRID], rung.replica.arrays[LINES]

    def start(self, source: Replica, rng: np.random.Generator) -> None:
        """Take another replica's values, and make the samplers' first states."""
        self.replica.copy_from(source)
        self.sweep.start(rng)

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

    def _reference_block(self) -> list[Assigned]:
        return [Assigned(tuple(self.replica.order), _Reference(self.path))]

    @functools.cached_property
    def _redrawing(self) -> Sweep:
        return Sweep(self.replica, self._reference_block()).start(np.random.default_rng(0))

    def draw(self, stream: Array, count: int, points: Array | None = None) -> Array:
        """The log-ratios of independent draws from the reference. The last stays here, and all go to `points`."""
        log_ratios = np.full(count, -np.inf)
        saving = [] if points is None else [plan.copy(self.point).along(points)]
        actions = [plan.value(self.log_ratio).along(log_ratios), *saving]
        Chain(self._redrawing, stream).run(count, Plan(after=actions))
        return log_ratios

    def first_step(self) -> float:
        """A beta, at most 1, whose density still overlaps the reference well. It depends on the model alone."""

        def measure() -> float:
            stream = new_stream(np.random.SeedSequence(0))
            return next_step(Rung(self.path, self.assigned).draw(stream, 200), 0.5, 1.0)

        return self.path.tempered.cached("first step", measure)


@inline
def swap_points(one: Rung, other: Rung) -> None:
    """In a kernel, exchange the values of two rungs. A point is a whole number of words."""
    first, second = pointer(address(one.point), np.int64), pointer(address(other.point), np.int64)
    for k in range(one.point.size // 8):
        first[k], second[k] = second[k], first[k]


@inline
def swap_copy(one: Rung, other: Rung, copy: int) -> None:
    """In a kernel, exchange the values of one of the path's independent `copies` between two rungs."""
    for row in range(len(one.stretches)):
        length = one.stretches[row, 1]
        start = one.stretches[row, 0] + copy * length
        first, second = (
            pointer(address(one.point) + start, np.uint8),
            pointer(address(other.point) + start, np.uint8),
        )
        for k in range(length):
            first[k], second[k] = second[k], first[k]


@inline
def copy_log_ratios(rung: Rung, out: Array) -> None:
    """In a kernel, write the log-ratio of each of the path's independent `copies`."""
    if address(rung.by_copy):
        invoke(rung.by_copy, 0, out)
    else:
        out[0] = invoke(rung.log_ratio, 0, 0)


def next_step(log_ratios: Array, share: float, most: float) -> float:
    """The step in beta, up to `most`, whose importance weights leave this share of the effective sample size."""
    shifted = log_ratios[np.isfinite(log_ratios)] - log_ratios.max()

    def enough(step: float) -> bool:
        weights = np.exp(step * shifted)
        return bool(weights.sum() ** 2 >= share * len(weights) * (weights @ weights))

    if enough(most):
        return most
    low, high = -700.0, math.log(most)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if enough(math.exp(middle)) else (low, middle)
    return math.exp(low)


class _ReferenceState(Record):
    position: Array
    codes: Array
    fields: Array
    """For each field: its first code, the end of its codes, and its number of values."""
    draw: Handle | None


@dataclass(frozen=True)
class _Reference(Sampler):
    """Independent draws from a path's reference."""

    path: Path
    needs = frozenset[str]()
    provides = frozenset({"valid_position"})

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> _ReferenceState:
        priors = tuple(part.name for part in target.parts if part.kind != "field")
        fields = [(p.slice.start, p.slice.stop, p.bounds[1] + 1) for p in target.parts if p.kind == "field"]
        return _ReferenceState(
            position=position,
            codes=target.replica.codes,
            fields=np.array(fields, np.int64).reshape(-1, 3),
            draw=target.replica.bind(self.path.draw_program(priors)) if priors else None,
        )

    def kernel(self, target: Target, state: _ReferenceState) -> Kernel:
        return _redraw


def _redraw(state: _ReferenceState, target: Target, rng: Stream) -> int:
    codes, fields = state.codes, state.fields
    for field in range(len(fields)):
        for site in range(fields[field, 0], fields[field, 1]):
            codes[site] = below(rng, fields[field, 2])
    if state.draw:
        invoke(state.draw, rng, state.position)
    return OK
