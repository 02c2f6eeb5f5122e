"""Summing one variable out of the terms that read it, whatever else they read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl.distributions.categorical import choose, pick
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Input, Node
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import Random
from ppl.expressions.selection import selected
from ppl.modeling.rewrites.summing.chains import summed_chain
from ppl.modeling.rewrites.summing.choices import Choice, defined, summed_choice
from ppl.modeling.rewrites.summing.scopes import scopes
from ppl.modeling.rewrites.summing.steps import stepped_totals
from ppl.modeling.rewrites.summing.tables import (
    LARGEST_TABLE,
    NotSummable,
    Rows,
    given,
    stacked_totals,
    totals,
    with_values,
)
from ppl.native.memory import Array

MOST_UNROLLED = 12
"""Up to this many values are written out one by one, and then share one loop over the elements."""


class Elimination(NamedTuple):
    """The `terms` that replace those of a variable, and a `draw` of it from its conditional given what they read."""

    variable: Node
    terms: list[Node]
    draw: Node
    log_probability: Node
    """Of that draw."""


def eliminate(variable: Node, terms: Sequence[Node], probe: Mapping[Node, Array]) -> Elimination:
    """Raises NotSummable unless the elements are independent or form chains. `probe` has a value for each Input."""
    assert isinstance(variable.op, Input)
    low, high = variable.op.bounds
    if (high - low + 1) * variable.size > LARGEST_TABLE * (
        MOST_UNROLLED if high - low < MOST_UNROLLED else 1
    ):
        raise NotSummable
    values, rng = np.arange(int(low), int(high) + 1), Random(f"summed {variable.op.name}")
    found = scopes(terms, variable)
    if any(scope.many.any() for scope in found):
        raise NotSummable
    apart = [(term, np.flatnonzero(scope.last < 0)) for term, scope in zip(terms, found)]
    rest = given([selected(term, rows) for term, rows in apart if rows.size], variable, int(low))
    singles = [Rows(term, np.where(s.first == s.last, s.last, -1)) for term, s in zip(terms, found)]
    singles = [rows for rows in singles if (rows.entries >= 0).any()]
    pairs = [(term, scope) for term, scope in zip(terms, found) if (scope.first < scope.last).any()]
    if len(values) > MOST_UNROLLED:
        if pairs:
            raise NotSummable
        choice = _among_many(variable, singles, values, rng)
    else:
        logs = []
        for value in values:
            known = given([rows.values for rows in singles], variable, int(value))
            logs.append(Tensor(totals(with_values(singles, known), variable.size)))
        if pairs:
            choice = summed_chain(variable, values, logs, pairs, probe, rng)
        else:
            choice = summed_choice(logs, rng.uniform((variable.size,)))
    draw = movement.reshape((choice.state + int(low)).node, variable.shape)
    return Elimination(variable, [choice.log_total.node, *rest], draw, choice.log_probability.sum().node)


def _among_many(variable: Node, terms: list[Rows], values: Array, rng: Random) -> Choice:
    steps = None
    if not variable.shape:
        steps, others = stepped_totals(
            [rows.values for rows in terms if rows.entries.min() == 0], variable, values
        )
        terms = [rows for rows in terms if rows.values in others or rows.entries.min() < 0]
    table = Tensor(stacked_totals(terms, variable, values))
    logs = defined(table if steps is None else table + Tensor(steps)).T
    total = reductions.logsumexp(logs, -1)
    index = choose(reductions.softmax(logs), rng.uniform((variable.size,)))
    return Choice(total, index, pick(logs, index) - total)
