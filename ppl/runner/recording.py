"""What is stored of each draw, and the arrays that it goes into."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions import movement, ops, sums
from ppl.expressions.node import Node, placeholder
from ppl.modeling.joint import Model
from ppl.native.memory import Array, address_of
from ppl.plugin.assignment import Assigned
from ppl.plugin.density import Density
from ppl.plugin.sites.tallies import tallied
from ppl.runner.chain import Chain
from ppl.runner.driver import ADD, COPY, COUNT, FAILURES, GATHER, RUN

LP = "/lp"  # The log-density on the user's scale. No variable can have this name.
_CACHED = placeholder("/cached log-density")


@dataclass(frozen=True)
class Selection:
    """Each stored name with its further thinning, and the names stored as running means."""

    keep: Mapping[str, int]
    average: tuple[str, ...] = ()

    @property
    def base(self) -> int:
        """The least thinning: that of the posterior group and of the statistics."""
        return min(self.keep.values(), default=1)


def select(model: Model, keep: Any, average: Any) -> Selection:
    """Check the user's `keep` and `average`."""
    recorded = {name: 1 for name, v in model.variables.items() if v.latent or v.kind in ("energy", "derived")}
    averaged = tuple(model.lookup(name, recorded, "average").name for name in dict.fromkeys(_names(average)))
    if keep is None:
        return Selection({name: 1 for name in recorded if name not in averaged}, averaged)
    wanted = dict(keep) if isinstance(keep, Mapping) else dict.fromkeys(_names(keep), 1)
    for name, every in wanted.items():
        model.lookup(name, recorded, "keep")
        if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
            raise ValueError(f"keep thins {name!r} by {every!r}, but takes a whole number of at least 1.")
    return Selection({name: int(wanted[name]) for name in recorded if name in wanted}, averaged)


def _names(names: Any) -> Iterable[str]:
    return () if names is None else [names] if isinstance(names, str) else names


def per_block(assigned: Sequence[Assigned], keys: Sequence[Iterable[str]]) -> list[dict[str, str]]:
    """A unique name for each block's keys: prefixed by its first variable where two blocks share one."""
    times = Counter([*(key for own in keys for key in own), "lp"])
    return [
        {key: f"{names[0]}_{key}" if times[key] > 1 else key for key in own}
        for (names, _), own in zip(assigned, keys)
    ]


def require_memory(model: Model, selection: Selection, chains: int, draws: int, stats: int) -> None:
    """Refuse draws that will not fit in memory."""
    sizes = {"the statistics": chains * (draws // selection.base) * 8 * (stats + 1)}
    for name, every in selection.keep.items():
        variable = model.variables[name]
        width = variable.dtype.itemsize
        held = 1 if variable.kind == "field" else 8  # As the driver writes it, before it gets its type.
        in_place = width == held
        sizes[repr(name)] = (
            chains * (draws // every) * variable.node.size * (held if in_place else held + width)
        )
    if (needed := sum(sizes.values())) > (
        available := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ) * 0.8:
        raise MemoryError(
            f"The draws would take {needed / 1e9:,.1f} GB, mostly for {max(sizes, key=sizes.__getitem__)}, and this "
            f"machine has {available / 1e9:,.1f} GB. Take fewer draws with a larger thin=, store less with "
            "keep=[names] or keep={name: every}, or store means with average=."
        )


class Recording:
    """Room for `draws` draws of each chain, `thin` iterations apart. Each chain's `plans` entry fills it."""

    def __init__(
        self,
        chains: Sequence[Chain],
        assigned: Sequence[Assigned],
        selection: Selection,
        draws: int,
        thin: int,
    ) -> None:
        self.chains, self.selection, self.draws, self.thin = chains, selection, draws, thin
        self.density = chains[0].replica.density
        self.model = self.density.space.model
        self._rows: list[list[tuple[int, ...]]] = [[] for _ in chains]
        self._owners: list[Any] = []
        self._values: dict[str, Array] = {}
        self._sums: dict[str, Array] = {}
        groups: dict[int, list[str]] = {selection.base: []}
        for name, every in selection.keep.items():
            if self.model.variables[name].kind == "field":
                size = self.model.variables[name].node.size
                sources = [address_of(chain.replica[name]) for chain in chains]
                self._values[name] = self._add(COPY, every, sources, size, np.uint8)
            else:
                groups.setdefault(every, []).append(name)
        if not any(group.latents for group in self.model.normalisers):
            groups[selection.base].append(LP)
        for every, names in groups.items():
            self._add_values(names, every)
        for name in selection.average:
            self._add_average(name)
        self._add_stats(assigned)
        self.plans = [np.array(rows, np.int64).reshape(-1, 6) for rows in self._rows]

    def _add(
        self, action: int, every: int, sources: Sequence[int], size: int, dtype: Any, room: int = 0
    ) -> Array:
        shape = (room,) if action in (ADD, COUNT) else (self.draws // every, size)
        store = np.zeros((len(self.chains), *shape), dtype)
        for k, (rows, source) in enumerate(zip(self._rows, sources)):
            rows.append(
                (
                    action,
                    every * self.thin,
                    source,
                    size,
                    address_of(store) + k * store.strides[0],
                    every * self.thin,
                )
            )
        return store

    def _contexts(self, names: Sequence[str]) -> list[int]:
        blocks = [chain.sweep.blocks for chain in self.chains]
        only = blocks[0][0]
        cached = len(blocks[0]) == 1 and only.compiled and isinstance(only.state.get("log_density"), float)
        key = ("recording", tuple(names), cached)
        program = self.density.cached(key, lambda: _program(self.density, names, cached))
        extras = [{_CACHED: own[0].state.cell("log_density")} if cached else None for own in blocks]
        contexts = [chain.replica.bind(program, extra) for chain, extra in zip(self.chains, extras)]
        self._owners += contexts
        return [context.address for context in contexts]

    def _add_values(self, names: Sequence[str], every: int) -> None:
        sizes = [1 if name == LP else self.model.variables[name].node.size for name in names]
        store = self._add(RUN, every, self._contexts(names), sum(sizes), float) if names else np.zeros(0)
        start = 0
        for name, size in zip(names, sizes):
            self._values[name] = store[..., start : start + size]
            start += size

    def _add_average(self, name: str) -> None:
        variable = self.model.variables[name]
        size = variable.node.size
        if variable.kind == "field":
            sources = [address_of(chain.replica[name]) for chain in self.chains]
            self._sums[name] = self._add(COUNT, 1, sources, size, float, size * len(variable.values))
        else:
            self._sums[name] = self._add(ADD, 1, self._contexts([name]), size, float, 2 * size)[:, :size]

    def _add_stats(self, assigned: Sequence[Assigned]) -> None:
        names = per_block(assigned, [sampler.stats for _, sampler in assigned])
        self._stat_types = {
            own[key]: kind for own, (_, s) in zip(names, assigned) for key, kind in s.stats.items()
        }
        cells = [
            [address_of(block.stats.cell(key)) for block in chain.sweep.blocks for key in block.sampler.stats]
            for chain in self.chains
        ]
        if self.density.fallible:
            self._stat_types["failed_solves"] = int
            cells = [
                [*own, address_of(chain.control) + 8 * FAILURES] for own, chain in zip(cells, self.chains)
            ]
        tables = [np.array(own, np.int64) for own in cells]
        self._owners += tables
        self._stats = self._add(
            GATHER, self.selection.base, [*map(address_of, tables)], len(cells[0]), np.int64
        )

    def values(self, draws: int) -> dict[str, Array]:
        """The kept variables over the first `draws` draws, each as (chain, draw, ...). Call it once."""
        results = {}
        for name, every in self.selection.keep.items():
            variable, stored = self.model.variables[name], self._values[name][:, : draws // every]
            if variable.kind == "field":
                levels = np.array(variable.values, variable.dtype)
                typed = (
                    stored.view(variable.dtype)
                    if levels.itemsize == 1
                    else np.empty(stored.shape, levels.dtype)
                )
                step = max(1, 2**20 // variable.node.size)
                for chain, start in np.ndindex(len(stored), math.ceil(stored.shape[1] / step)):
                    part = (chain, slice(start * step, (start + 1) * step))
                    typed[part] = levels[stored[part]]
            else:
                typed = stored.astype(variable.dtype, copy=False)
            results[name] = typed.reshape(*stored.shape[:2], *variable.shape)
        return results

    def stats(self, draws: int) -> dict[str, Array]:
        words = self._stats[:, : draws // self.selection.base]
        results = {"lp": self._values[LP][:, : words.shape[1], 0]} if LP in self._values else {}
        for k, (name, kind) in enumerate(self._stat_types.items()):
            results[name] = (
                words[..., k].view(float) if kind is float else words[..., k].astype(kind, copy=False)
            )
        return results

    def means(self, draws: Sequence[int]) -> dict[str, Array]:
        """Each chain's averages over its own number of draws. A field's have a last axis over its values."""
        results = {}
        for name, total in self._sums.items():
            variable, mean = self.model.variables[name], total / np.reshape(draws, (-1, 1))
            if variable.kind == "field":
                results[name] = np.moveaxis(mean.reshape(len(mean), -1, *variable.shape), 1, -1)
            else:
                results[name] = mean.reshape(len(mean), *variable.shape)
        return results


def _program(density: Density, names: Sequence[str], cached: bool) -> Program:
    """Writes the named values one after another."""
    space = density.space

    def node(name: str) -> Node:
        if name != LP:
            return space.recorded(name)
        if cached:
            return ops.add(_CACHED, sums.total(sums.pieces(space.corrections())))
        return sums.total(sums.pieces(space.user_terms.values()))

    nodes = tallied(space, [node(name) for name in names])
    return Program(vector=movement.concatenate([movement.reshape(n, (n.size,)) for n in nodes]))
