"""What is stored of a run: tracks of rows, one row a draw, whose columns are variables and statistics."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppl.engine.sampler import Assigned, Companions
from ppl.expressions.graph.node import Shape
from ppl.lowering.density import Density
from ppl.modeling.dimensions import check_name
from ppl.modeling.joint import Model
from ppl.modeling.variables import ContinuousField, DiscreteField, Variable
from ppl.native.memory import Array
from ppl.runner.job import Job

LP = "/lp"  # The log-density on the user's scale. No variable can have this name.
MARGINAL_LP = "/marginal lp"
"""The same without what is summed out, whose noise could hide that chains disagree."""
STATS = "sample_stats"
WATCHED_ELEMENTS = 1024


class Column(NamedTuple):
    group: str
    name: str
    dtype: str
    shape: Shape = ()
    dims: tuple[str, ...] = ()

    @property
    def stored(self) -> np.dtype[np.generic]:
        """A bool is stored in 8 bytes, like the other numbers of its row."""
        return np.dtype(np.int64 if self.dtype == "bool" else self.dtype)


class Track(NamedTuple):
    """A row for every `every`-th draw. Its columns' elements all have the same number of bytes."""

    every: int
    columns: tuple[Column, ...]

    @property
    def width(self) -> int:
        """The bytes of a row."""
        return sum(math.prod(column.shape) * column.stored.itemsize for column in self.columns)

    def split(self, rows: Array) -> Iterator[tuple[Column, Array]]:
        """Views (chain, draw, ...) of each column of some rows, which are bytes (chain, draw, width)."""
        start = 0
        for column in self.columns:
            stored = column.stored
            end = start + math.prod(column.shape) * stored.itemsize
            yield column, rows[..., start:end].view(stored).reshape(*rows.shape[:2], *column.shape)
            start = end

    def joined(self, other: "Track") -> "Track":
        """A track with the columns of both. One that they do not share is float64, and NaN where it is missing."""
        shared = set(self.columns) & set(other.columns)
        columns = [c if c in shared else c._replace(dtype="float64") for c in (*self.columns, *other.columns)]
        return Track(self.every, tuple({column[:2]: column for column in columns}.values()))

    def converted(self, rows: Array, source: "Track") -> Array:
        """Rows of another track, as rows of this one."""
        if source == self:
            return rows
        known = {column[:2]: values for column, values in source.split(rows)}
        result = np.empty((*rows.shape[:2], self.width), np.uint8)
        for column, values in self.split(result):
            values[...] = known.get(column[:2], np.nan)
        return result


class Average(NamedTuple):
    """A variable of which a running sum is kept: for a discrete field, a count of each of its `values` at each site."""

    name: str
    shape: Shape
    dims: tuple[str, ...]
    values: Array | None


def _average(variable: Variable) -> Average:
    """Angles are averaged as unit vectors, since the arithmetic mean of angles depends on the branch cut."""
    name, shape, dims = variable.name, variable.shape, variable.dims
    if isinstance(variable, ContinuousField) and variable.has_angles:
        return Average(name, (*shape, 2), (*dims, f"{name}_component"), None)
    return Average(name, shape, dims, variable.values if isinstance(variable, DiscreteField) else None)


class Layout:
    """The `tracks` of a job, by name, and where a chain finds each: in `programs`, `fields` or "stats".

    `judged` are the quantities by which chains are compared, whatever is kept, so that `keep` never changes
    the length of the warm-up. `watched` are evenly spaced elements of them, few enough to hold in memory.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        model, base = job.model, job.base
        lp = [] if any(group.latents for group in model.normalisers) else [LP]
        by_thinning: dict[int, list[str]] = {base: []}
        self.fields: dict[str, str] = {}
        for name, every in job.keep.items():
            if name in job.declared.space.levels:
                self.fields[f"field{len(self.fields)}"] = name
            else:
                by_thinning.setdefault(every, []).append(name)
        by_thinning[base] += lp
        self.programs = {f"values{every}": tuple(names) for every, names in by_thinning.items() if names}
        self.tracks = {
            key: Track(job.keep.get(names[0], base), tuple(map(self._column, names)))
            for key, names in (self.programs | {key: (name,) for key, name in self.fields.items()}).items()
        }
        if columns := self._stat_columns():
            self.tracks["stats"] = Track(base, columns)
        self.labels = dict(model.dimensions.labels)
        self.companions: dict[str, tuple[int, Companions]] = {}
        """For each track of a sampler's further replicas: the index of its block, and what it declared."""
        for block, (_, sampler) in enumerate(job.assigned):
            if declared := sampler.companions(model):
                self._add_companions(block, declared)

        self.averages = [_average(model.variables[name]) for name in job.average]
        self.judged = (*_judged(model, job.summed), *([MARGINAL_LP] if lp and job.summed else lp))
        kept = self.programs.get(f"values{base}", ())
        self.watch_program = kept if set(self.judged) <= set(kept) else self.judged
        self.watched = _spaced_elements(model, self.judged, self.watch_program)
        self.unkept = _unkept(job, self.judged, set(kept))

    def _column(self, name: str) -> Column:
        if name == LP:
            return Column(STATS, "lp", "float64")
        variable, every = self.job.model.variables[name], self.job.keep[name]
        group = "posterior" if every == self.job.base else f"posterior_every_{every}"
        return Column(group, name, _NAMES[variable.dtype], variable.shape, variable.dims)

    def _add_companions(self, block: int, declared: Companions) -> None:
        model, base = self.job.model, self.job.base
        kept = {name: k for name, k in self.job.keep.items() if name not in model.latents}
        kept[declared.energy] = base
        for dim in declared.axis:
            if dim in kept or dim in self.labels or any(dim in v.dims for v in model.variables.values()):
                raise ValueError(
                    f"The group {declared.group!r} has a dimension {dim!r}, and the model uses that name too. "
                    "Rename the model's."
                )
        self.labels |= declared.axis
        sizes = tuple(map(len, declared.axis.values()))
        for every in sorted({*kept.values()}):
            group = declared.group if every == base else f"{declared.group}_every_{every}"
            columns = [
                Column(group, v.name, _NAMES[v.dtype], (*sizes, *v.shape), (*declared.axis, *v.dims))
                for v in (model.variables[name] for name in kept if kept[name] == every)
            ]
            self.tracks[group], self.companions[group] = Track(every, tuple(columns)), (block, declared)

    @property
    def density(self) -> Density:
        return self.job.density

    def _stat_columns(self) -> tuple[Column, ...]:
        assigned = self.job.assigned
        names = per_block(assigned, [sampler.stats for _, sampler in assigned], ["lp", "failed_solves"])
        kinds = {own[key]: kind for own, (_, s) in zip(names, assigned) for key, kind in s.stats.items()}
        for name, kind in kinds.items():
            if kind not in (float, int, bool):
                raise TypeError(f"A sampler's statistic is a float, int or bool, but {name!r} is {kind!r}.")
            check_name(name, "sampler's statistic")
        if self.job.declared.fallible:
            kinds["failed_solves"] = int
        return tuple(Column(STATS, name, _NAMES[np.dtype(kind)]) for name, kind in kinds.items())

    def sizes(self, draws: int) -> dict[str, int]:
        """The bytes that this many draws of every chain take, by what they are of."""
        sizes: Counter[str] = Counter()
        for track in self.tracks.values():
            for column in track.columns:
                subject = "the statistics" if column.group == STATS else repr(column.name)
                row = math.prod(column.shape) * column.stored.itemsize
                sizes[subject] += self.job.chains * (draws // track.every) * row
        return sizes


# NumPy works a dtype's name out in Python each time, which a thousand variables make slow.
_NAMES = {np.dtype(name): name for name in ("bool", "int8", "int16", "int32", "int64", "float64")}


def per_block(
    assigned: Sequence[Assigned], keys: Sequence[Iterable[str]], taken: Iterable[str]
) -> list[dict[str, str]]:
    """A unique name for each block's keys: prefixed by its first variable if it is shared, or `taken`.

    A later block with the same first variable is numbered, as in `x_2_accepted`.
    """
    times, seen, found = Counter([*(key for own in keys for key in own), *taken]), Counter[str](), []
    for (names, _), own in zip(assigned, keys):
        seen[names[0]] += 1
        prefix = names[0] if seen[names[0]] == 1 else f"{names[0]}_{seen[names[0]]}"
        found.append({key: f"{prefix}_{key}" if times[key] > 1 else key for key in own})
    return found


def size_of(model: Model, name: str) -> int:
    return 1 if name in (LP, MARGINAL_LP) else model.variables[name].node.size


def coprime_step(size: int, most: int) -> int:
    """A step that picks at most this many elements. It shares no factor with the size, so it misses no column."""
    return next(
        k for k in itertools.count(max(1, math.ceil(size / most))) if not size or math.gcd(k, size) == 1
    )


def _judged(model: Model, summed: Collection[str]) -> list[str]:
    """The priors and, in a model with a field, the energies and derived quantities, which stand for the field.

    What is summed out is left out, since its law is the same wherever that of the rest is.
    """
    has_field = bool(model.latent_fields)
    names = [name for name in model.recordable if name not in model.fields] if has_field else [*model.priors]
    if summed:
        uses = {name: model.depends_on([model.variables[name].node]) for name in names}
        names = [name for name in names if not any(used in summed for used in uses[name])]
    return names[:: len(names) // WATCHED_ELEMENTS + 1]


def _spaced_elements(model: Model, judged: Sequence[str], program: Sequence[str]) -> dict[str, range]:
    """Which of the program's numbers to watch, for each judged name."""
    spans, start = {}, 0
    for name in program:
        spans[name] = range(start, start + size_of(model, name))
        start = spans[name].stop
    room = WATCHED_ELEMENTS
    for left, name in zip(range(len(judged), 0, -1), sorted(judged, key=lambda name: len(spans[name]))):
        share = max(1, room // left)  # The small come first, and leave what they do not use to the large.
        spans[name] = spans[name][:: coprime_step(len(spans[name]), share)]
        room -= len(spans[name])
    return {name: spans[name] for name in judged}


def _unkept(job: Job, judged: Sequence[str], kept: set[str]) -> list[str]:
    """What must be watched after the warm-up too, since its draws are not kept.

    One kept energy or derived quantity stands for a field, but each prior and each average needs its own check.
    """
    names = [name for name in judged if name not in (LP, MARGINAL_LP)]
    summarised = any(name in kept and name not in job.model.priors for name in names)
    needed = {*job.model.priors, *job.average} if summarised else set(names)
    return [name for name in names if name not in kept and name in needed]
