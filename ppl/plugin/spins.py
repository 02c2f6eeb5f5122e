"""A continuous field's density, site by site: a quadratic form in its spins, and a remainder."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ppl.engine.target import Target
from ppl.expressions.graph import sums
from ppl.expressions.graph.node import evaluate
from ppl.lowering.copies import count_copies
from ppl.lowering.spins.form import SpinForm, spin_form
from ppl.lowering.spins.remainder import DIRECT, MOST_TOTALS
from ppl.native.memory import Array, aligned
from ppl.native.record import Handle, Workspace

__all__ = ["DIRECT", "MOST_TOTALS", "SPARE", "SpinDensity", "SpinForm"]

T = TypeVar("T")
SPARE = 3
"""How many numbers past the end of the spins a vector load may read."""


class SpinDensity(Workspace):
    """One chain's `form`, with the arrays that its programs read. A kernel fills `spins` from the position."""

    spins: Array
    radii: Array
    """The length of each site's raw value, where the spins are directions."""
    copy_size: int
    """The sites in each independent copy of the field. That is all of them, if it has no such copies."""
    write_scales: Handle
    """`invoke(write_scales, 0, scales)` gives the factor of each of the form's layers."""
    write_elements: Handle | None
    """`invoke(write_elements, 0, elements)` gives the remainder at `spins`."""
    outer: Handle | None
    """`invoke(outer, totals, 0)` is the sum of the terms in the remainder's totals."""

    def __init__(self, target: Target) -> None:
        replica, (name,) = target.replica, target.names
        self.form = form = spin_form(replica.density, name)
        self._replica, spins, radii = replica, aligned(form.spins.size + SPARE)[:-SPARE], np.ones(form.count)
        own = {form.spins: spins, form.radii: radii}
        scales, elements, outer = (program and replica.bind(program, own) for program in form.programs)
        size = form.count // count_copies(replica.density, target.names)
        super().__init__(
            spins=spins,
            radii=radii,
            copy_size=size,
            write_scales=scales,
            write_elements=elements,
            outer=outer,
        )

    def shared(self, build: Callable[[SpinForm], T]) -> T:
        """`build(form)`, once for all chains."""
        return self._replica.density.cached((self.form, build), lambda: build(self.form))

    def log_densities(self, spins: Array) -> Array:
        """By NumPy, and up to a constant, for a stack of spins (stack, site, component)."""
        form, given = self.form, {node: array[None] for node, array in self._replica.arrays.items()}
        given |= {form.spins: spins, form.radii: np.ones((1, form.count, 1))}
        return np.broadcast_to(evaluate([sums.total(form.terms)], given, batched=True)[0], len(spins))
