"""One copy of a model's values."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.expressions.graph.node import Node, evaluate, is_coded
from ppl.lowering.density import Density
from ppl.lowering.discrete.stencil.shared_sums import HELPERS, Helpers
from ppl.lowering.space import Sites
from ppl.native.failure import Control
from ppl.native.memory import CACHE_LINE, Array, aligned, aligned_copy


class Replica:
    """The current raw value of every latent variable, and the density's parameters, for one chain at one temperature.

    All variables lie in one `buffer` of bytes, so that a single copy saves or restores them. `reals` and `codes`
    are its float64 and uint8 parts. Within each, variables lie in the given order, so that a block is one slice.
    """

    def __init__(self, density: Density, order: Iterable[str] = (), control: Control | None = None) -> None:
        self.density, self.space = density, density.space
        self.control = Control() if control is None else control
        self.threads = 1
        """How many cores a sum over a large field may use."""
        self.takes_swaps = False
        self.given: frozenset[str] = frozenset()
        """The variables that started at the user's `init`."""
        self.arrays = {node: aligned_copy(np.asarray(x, float)) for node, x in density.parameters.items()}
        raws = {name: self.space.raw[name] for name in (*order, *self.space.raw)}
        self.order = list(raws)
        reals, codes = (sum(r.size for r in raws.values() if is_coded(r) == coded) for coded in (False, True))
        boundary = 8 * reals + (-8 * reals % CACHE_LINE if codes else 0)
        # Vector code reads and rewrites up to a cache line beyond either end of a field.
        self.buffer = aligned(boundary + codes + -codes % 8 + 2 * CACHE_LINE, np.uint8)[
            CACHE_LINE:-CACHE_LINE
        ]
        self.reals, self.codes = self.buffer[: 8 * reals].view(float), self.buffer[boundary:][:codes]
        self.slices: dict[str, slice] = {}
        """Where each variable lies, in `reals` or in `codes`."""
        for store, coded in ((self.reals, False), (self.codes, True)):
            end = 0
            for name, raw in ((name, raw) for name, raw in raws.items() if is_coded(raw) == coded):
                self.slices[name] = slice(end, end := end + raw.size)
                self.arrays[raw] = store[self.slices[name]].reshape(raw.shape)

    def __getitem__(self, name: str) -> Array:
        """A variable's raw value, to read or to write into."""
        return self.arrays[self.space.raw[name]]

    def position(self, names: Sequence[str]) -> Array:
        """The slice that holds a block: its reals if it has any, else its codes."""
        real = [name for name in names if self[name].dtype == float]
        members, store = (real, self.reals) if real else (names, self.codes)
        return store[self.slices[members[0]].start : self.slices[members[-1]].stop]

    @functools.cached_property
    def _helpers(self) -> Helpers:
        return Helpers(self.threads)

    def bind(self, program: Program, extra: Mapping[Node, Array] | None = None) -> Context:
        if HELPERS in program.inputs:
            extra = {**(extra or {}), HELPERS: self._helpers.words}
        return program.bind({**self.arrays, **extra} if extra else self.arrays, self.control)

    def evaluate(self, nodes: Sequence[Node]) -> list[Array]:
        """Expressions at the current values, by NumPy."""
        return evaluate(nodes, self.arrays)

    def user_values(self) -> dict[str, Array]:
        """A copy of each latent variable on the user's scale."""
        levels = self.space.levels
        reals = {name: node for name, node in self.space.values.items() if name not in levels}
        values = dict(zip(reals, self.evaluate(list(reals.values()))))
        return {n: levels[n][self[n]] if n in levels else values[n].copy() for n in self.space.raw}

    def sites(self) -> Sites:
        """The memory of the sites that give learnt coordinates their meaning."""
        return {
            name: tuple(self.arrays[node] for node in own) for name, own in self.space.site_inputs.items()
        }

    def set_sites(self, sites: Sites) -> None:
        """The raw values stay, and so those on the user's scale change."""
        for name, arrays in self.sites().items():
            for array, value in zip(arrays, sites[name], strict=True):
                array[...] = value

    def copy_from(self, other: "Replica") -> None:
        self.given = other.given
        self.set_sites(other.sites())
        for name in self.space.raw:
            self[name][...] = other[name]
