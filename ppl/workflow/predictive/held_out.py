"""Scoring rows that a fit has not seen, with the effects that only they use integrated out.

A unit is a row, or a group of rows that is scored jointly. Its own effects are the events of priors that it depends
on and that nothing fitted does. Given the other variables, they still have their prior. So at each posterior draw we
integrate the unit's likelihood over that prior, in place of using one draw from it, which would rarely suit the data.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl.distributions.mixture import Mixture, ZeroInflated
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, inputs_of, is_number, placeholder, substitute
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.selection import selected
from ppl.modeling.joint import Model
from ppl.modeling.variables import Prior
from ppl.native.memory import Array
from ppl.workflow.predictive.batches import Batched
from ppl.workflow.predictive.dependence import Uses, classes, incidence, only, trace_uses
from ppl.workflow.predictive.integration import log_integrals, numbers_held
from ppl.workflow.predictive.rows import or_impossible

MOST_EFFECTS, SPARE_EFFECTS = 64, 10
"""A unit's effects are integrated if there are at most MOST_EFFECTS, and at most 2 * rows + SPARE_EFFECTS. Beyond
that, integration costs much, and so few rows say little of so many effects."""
CHUNK_NUMBERS = 2**21
FITTED, AS_DRAWN, UNITS = 0, 1, 2
"""Columns of `Uses`: by the fitted data, by new effects that cannot be integrated, and then by each unit."""


class Rows(NamedTuple):
    """Some flat `positions` of an array of log-densities, and the unit to which each is added."""

    term: Node
    positions: Array
    units: Array


class _Effects(NamedTuple):
    """Events of a prior, the unit of each, and where its coordinates start among that unit's."""

    prior: Prior
    events: Array
    units: Array
    starts: Array


def scorers(
    model: Model, scored: Sequence[Rows], fitted: Iterable[tuple[Node, Array]], cores: int | None = None
) -> list["Scorer"]:
    """Scorers that cover all units. `fitted` marks elements of expressions: what those depend on is not integrated."""
    count = 1 + max(int(rows.units.max(initial=-1)) for rows in scored)
    own, as_drawn = _own_effects(model, scored, fitted, count)
    dimensions = sum((uses.sum(0) * _width(prior) for prior, uses in own.items()), np.zeros(count, int))
    sizes = sum(np.bincount(rows.units, minlength=count) for rows in scored)
    too_many = dimensions > np.minimum(MOST_EFFECTS, SPARE_EFFECTS + 2 * sizes)
    dimensions[too_many], as_drawn[too_many] = 0, True
    kinds = np.stack([_colours(own, np.flatnonzero(dimensions), count), dimensions, as_drawn])
    order = np.lexsort(kinds)
    found = []
    for units in np.split(order, 1 + np.flatnonzero(np.diff(kinds[:, order]).any(0))):
        effects, used = [], np.zeros(len(units), int)
        if dimensions[units[0]]:
            for prior, uses in own.items():
                places, events = uses[:, units].T.tocsr().nonzero()
                within = np.arange(len(places)) - np.searchsorted(places, places)
                if len(events):
                    effects.append(_Effects(prior, events, places, used[places] + within * _width(prior)))
                used += np.bincount(places, minlength=len(units)) * _width(prior)
        found.append(Scorer(model, scored, units, effects, int(used[0]), bool(as_drawn[units[0]]), cores))
    return found


def _own_effects(
    model: Model, scored: Sequence[Rows], fitted: Iterable[tuple[Node, Array]], count: int
) -> tuple[dict[Prior, Uses], Array]:
    """For each prior, the units (columns) that integrate over each event (rows); and the units that have others."""
    width = UNITS + count
    marked = list(fitted)
    scalars = _fitted_scalars(model, [node for node, _ in marked])
    whole = [model.terms[name] for name in (*scalars, *model.factors, *model.energies)]
    wanted = {prior.node for name, prior in model.priors.items() if name not in scalars}
    marked += [(term, np.ones(term.size)) for term in whole if not wanted.isdisjoint(inputs_of([term]))]
    seeds = [(node, incidence(np.flatnonzero(mask), FITTED, (node.size, width))) for node, mask in marked]
    seeds += [(r.term, incidence(r.positions, UNITS + r.units, (r.term.size, width))) for r in scored]
    found, own, as_drawn = dict[Node, Uses](), {}, np.zeros(count, bool)
    trace_uses(seeds, wanted, found)
    for name, prior in reversed(model.priors.items()):
        wanted.discard(prior.node)
        if (elements := found.get(prior.node)) is None:
            continue
        in_event = classes(prior.shape, range(-prior.dist.event_ndim, 0))
        events = (in_event.T @ elements).tocsr()
        is_fitted, is_drawn = events[:, :UNITS].toarray().T
        new = ~is_fitted & (events.sum(1) > 0)
        if new.any() and not prior.dist.proper:
            raise ValueError(
                f"Only rows that are left out depend on an element of {name!r}, and its prior is improper, so "
                "nothing predicts them. Give it a proper prior."
            )
        free = new & ~is_drawn & (new.any() and _is_integrable(prior))
        unfitted = ~elements[:, :UNITS].toarray()[:, FITTED] & ~(in_event @ free)
        as_drawn |= only(elements, unfitted).sum(0)[UNITS:] > 0
        passed = only(events, free)
        if free.any():
            own[prior] = passed[:, UNITS:].tocsc()
        held = np.flatnonzero(is_fitted | (new & ~free))
        passed = passed + incidence(held, np.where(is_fitted[held], FITTED, AS_DRAWN), passed.shape)
        trace_uses([(model.terms[name], passed)], wanted, found)
    return dict(reversed(own.items())), as_drawn


def _fitted_scalars(model: Model, fitted: Iterable[Node]) -> list[str]:
    """The scalar priors among the ancestors of what was fitted. Taking them as fitted spares tracing their uses."""
    ancestors = set(model.depends_on(fitted))
    for name in reversed(model.priors):
        if name in ancestors:
            ancestors.update(model.depends_on([model.terms[name]]))
    return [name for name, prior in model.priors.items() if name in ancestors and not prior.shape]


def _width(prior: Prior) -> int:
    """The number of unconstrained coordinates of one event."""
    return math.prod(prior.dist.support.free_shape(prior.shape)) // prior.term.size


def _is_integrable(prior: Prior) -> bool:
    """Whether each event has coordinates of its own, in which one mode can be expected."""
    support, batch = prior.dist.support, prior.term.shape
    if support.discrete or any(isinstance(member, Mixture | ZeroInflated) for member in prior.dist.family()):
        return False
    free = placeholder("/free", support.free_shape(prior.shape))
    jacobian = support.constrain(Tensor(free))[1].node
    return free.size <= prior.node.size and (jacobian.shape[: len(batch)] == batch or is_number(jacobian, 0))


def _colours(own: Mapping[Prior, Uses], units: Array, count: int) -> Array:
    """A number for each unit, such that those with the same one share no effect and can be integrated at once."""
    from scipy import sparse

    colours = np.zeros(count, int)
    if own and (uses := sparse.vstack(list(own.values()), "csc")).sum(1).max() > 1:
        free = np.zeros(uses.shape[0], int)
        for unit in units:
            events = uses.indices[uses.indptr[unit] : uses.indptr[unit + 1]]
            colours[unit] = free[events].max()
            free[events] = colours[unit] + 1
    return colours


class Scorer:
    """The log-likelihood of some `units`, each integrated over `dimension` coordinates.

    If `as_drawn`, they also use new effects that are not integrated, and whose values are among the draws.
    """

    def __init__(
        self,
        model: Model,
        scored: Sequence[Rows],
        units: Array,
        effects: Sequence[_Effects],
        dimension: int,
        as_drawn: bool,
        cores: int | None,
    ) -> None:
        self.units, self.dimension, self.as_drawn = units, dimension, as_drawn
        self._model, self._cores, parts = model, cores, []
        for term, positions, owners in scored:
            if (mine := np.isin(owners, units)).any():
                parts.append(self._by_unit(term, positions[mine], np.searchsorted(units, owners[mine])))
        self._likelihood = add_all(parts)
        self._plain: Batched | None = None
        if dimension:
            shape = (len(units), dimension)
            self._centre = placeholder("/centre", shape)
            self._scale = placeholder("/scale", (*shape, dimension))
            self._point = placeholder("/point", (dimension,))
            self._integrand = Batched([self._joint(effects)], cores)

    def _by_unit(self, term: Node, positions: Array, places: Array) -> Node:
        values = selected(term, positions)
        one_each = np.array_equal(places, np.arange(len(self.units)))
        return values if one_each else movement.add_at(values, const(places), self.units.shape)

    def _joint(self, effects: Sequence[_Effects]) -> Node:
        """Each unit's log-likelihood and its effects' log-prior, at centre + scale @ point."""
        coordinates = Tensor(self._centre) + (Tensor(self._scale) * Tensor(self._point)).sum(-1)
        parts, moved = [self._likelihood], dict[Node, Node]()
        for prior, events, places, starts in effects:
            support, width = prior.dist.support, _width(prior)
            index, own = np.zeros((prior.term.size, width), int), np.zeros(prior.term.size, bool)
            index[events], own[events] = (places * self.dimension + starts)[:, None] + np.arange(width), True
            free = movement.take(coordinates.node, const(index.reshape(support.free_shape(prior.shape))))
            value, jacobian = self._model.bind([x.node for x in support.constrain(Tensor(free))])
            mask = const(own.repeat(prior.node.size // len(own)).reshape(prior.shape))
            moved[prior.node] = ops.where(mask, substitute([value], moved)[0], prior.node)
            parts.append(self._by_unit(self._model.terms[prior.name], events, places))
            if not is_number(jacobian, 0):
                each = jacobian.size // len(own)
                positions = (events[:, None] * each + np.arange(each)).ravel()
                parts.append(self._by_unit(jacobian, positions, places.repeat(each)))
        return sums.defined(substitute([add_all(parts)], moved)[0])

    @property
    def chunk(self) -> int:
        """How many draws to score at a time."""
        each = numbers_held(self.dimension) if self.dimension else 1
        return max(1, CHUNK_NUMBERS // (len(self.units) * each))

    def __call__(
        self, values: Mapping[str, Array], draws: Array, tolerance: float, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """The scores (draw, unit) at some draws of the latent variables, and their errors of integration.

        An error is infinite if the score used an effect as it was drawn. Such a score is right only on average.
        """
        inputs = {self._model.variables[n].node: x if len(x) == 1 else x[draws] for n, x in values.items()}
        if not self.dimension:
            logs = self._as_drawn(inputs, len(draws))
            return logs, np.broadcast_to(np.inf if self.as_drawn else 0.0, logs.shape)

        def function(active: Array, centre: Array, scale: Array, points: Array) -> Array:
            own = {node: x if len(x) in (1, len(active)) else x[active] for node, x in inputs.items()}
            own |= {self._centre: centre, self._scale: scale}
            found = self._integrand(own, len(active), points={self._point: points})[0]
            # NumPy is slow along a short last axis, so in memory the points come first.
            return np.moveaxis(np.ascontiguousarray(found.swapaxes(0, 1)), 0, -1)

        logs, errors = log_integrals(function, (len(draws), len(self.units), self.dimension), tolerance, rng)
        if (failed := np.isinf(errors)).any():
            logs = np.where(failed, self._as_drawn(inputs, len(draws)), logs)
        return logs, np.full(logs.shape, np.inf) if self.as_drawn else errors

    def _as_drawn(self, inputs: Mapping[Node, Array], count: int) -> Array:
        self._plain = self._plain or Batched([or_impossible(self._likelihood)], self._cores)
        return self._plain(inputs, count)[0]
