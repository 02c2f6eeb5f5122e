"""Which fitted variables still mean the same in another model. Where that is unclear, the user must choose."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from ppl.expressions.graph.movement import Indexed, Matrix, Read, Strided
from ppl.expressions.graph.node import Const, Node, dependents, value_of, walk
from ppl.expressions.graph.ops import Elementwise
from ppl.expressions.graph.routines import CumulativeSum
from ppl.expressions.loops.recurrence import Scan
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood, Prior, RandomVariable, Variable
from ppl.native.memory import Array
from ppl.runner.inputs import DENSITIES, log_densities, parents, row_effects, row_shape
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.same_data import are_row_numbers, has_numbered_rows

RELATIVE, ABSOLUTE = 1e-6, 1e-4
"""How far a log-density may move by rounding, as when data pass through single precision."""


def named_in(model: Model, **arguments: Iterable[str]) -> list[list[str]]:
    """The random variables that each argument names. No two may name the same one."""
    random, taken = model.names_of(RandomVariable), dict[str, str]()
    for argument, names in arguments.items():
        if not isinstance(names, Iterable):
            raise TypeError(f"{argument} must be a list of names, not {names!r}.")
        for name in [names] if isinstance(names, str) else names:
            if taken.setdefault(model.lookup(name, random, argument).name, argument) != argument:
                raise ValueError(f"{name!r} is in both {taken[name]} and {argument}. Choose one.")
    return [[name for name in taken if taken[name] == argument] for argument in arguments]


def require_reusable(fit: Fit, reuse: Iterable[str]) -> None:
    for name in reuse:
        if name not in fit.fitted and name not in fit.model.observed:
            raise ValueError(f"reuse names {name!r}, which was not fitted and has no data.")


def downstream(model: Model, sources: Collection[str], reuse: Collection[str]) -> set[str]:
    """The sources, and the random variables that follow from them without passing through one in `reuse`."""
    rest = [n for n, v in model.variables.items() if isinstance(v, RandomVariable) and n not in reuse]
    edges = {name: parents(model, name) for name in rest} if sources else {}
    found = set(sources)
    while more := {name for name in edges.keys() - found if not found.isdisjoint(edges[name])}:
        found |= more
    return found


def require_not_renamed(fit: Fit, chosen: Collection[str]) -> None:
    """A latent variable that the fit never saw may be a fitted one under another name, if one has gone."""
    new = [name for name in fit.model.latents if name not in fit.fitted and name not in chosen]
    if new and (gone := [name for name in fit.moved if name not in fit.model.latents]):
        raise ValueError(
            f"{new[0]!r} was not in the fit, and the fitted {gone[0]!r} is not a latent variable of this model. "
            "If it was renamed, use the fitted name, or pass its draws with given=. "
            f"To draw from the prior, pass redraw={new}."
        )


def require_same_gaps(fit: Fit, chosen: Collection[str]) -> None:
    """Values that were imputed in some rows say nothing of the gaps in other data."""
    if stale := [name for name in fit.stale if name not in chosen]:
        raise ValueError(
            f"{stale[0]!r} was fitted to the gaps of other data, and the rows have no labels to match them by. "
            + _choice(fit, stale)
        )


def require_unchanged(fit: Fit, names: Collection[str], replaced: Collection[str] = ()) -> None:
    """Refuse to reuse these fitted variables if their inputs have changed, and warn if that cannot be told.

    `replaced` are the variables that are given or drawn again.
    """
    model, comparison = fit.model, _Comparison(fit)
    settled = {*fit.fitted, *model.observed, *replaced}
    for name in names:
        for parent in parents(model, name):
            if parent not in settled:
                what = "was not in the fit" if parent in model.latents else "has no data here"
                raise ValueError(
                    f"{parent!r} {what}, but the fitted {name!r} depends on it. Fit this model. {_choice(fit, [name])}"
                )
    kept = dict.fromkeys(filter(fit.kept, names))
    reasons = {name: reason for name in kept for reason in comparison.of_prior(model.variables[name])}
    for likelihood in model.likelihoods.values():
        if likelihood.imputed and likelihood.name not in fit.data and has_numbered_rows(model, likelihood):
            comparison.unchecked.add(likelihood.imputed)
        for name in row_effects(model, likelihood):
            if name in kept:
                for reason in comparison.of_rows(model.variables[name], likelihood):
                    reasons.setdefault(name, reason)
    reasons |= {name: reason for name in kept for reason in _out_of_order(fit, name)}
    if reasons:
        raise ValueError(f"{' '.join(reasons.values())} {_choice(fit, list(reasons))}")
    if unchecked := [name for name in names if name in comparison.unchecked]:
        warnings.warn(
            f"The result does not record the inputs that {', '.join(map(repr, unchecked))} had in the fit, so "
            f"{fit.verb} cannot check that the elements are the same ones. It matches them by label, or else by "
            f"position. {_choice(fit, unchecked)}",
            stacklevel=3,
        )


def _choice(fit: Fit, names: list[str]) -> str:
    other = (
        f"To draw new values from the prior, pass redraw={names}; to set them, given="
        if fit.verb == "predict"
        else "To have new values integrated out, give their elements labels that were not fitted"
    )
    return f"To hold the fitted values, pass reuse={names}. {other}."


class _Comparison:
    """The model's log-densities against those that the fit recorded. See `ppl.runner.inputs`."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.model = fit, fit.model
        self.record: Any = fit.groups.get(DENSITIES, {})
        self.unchecked: set[str] = set()
        self._found: dict[str, list[Array]] = {}

    def _recorded(self, name: str) -> Array:
        """A latent variable's (value or log-density, probe, ...), with its elements in this model's order."""
        stored = self.record.variables[name].transpose(..., *self.model.variables[name].dims).values
        return np.asarray(stored[(slice(None), slice(None), *np.ix_(*self._positions(name)))])

    def _positions(self, name: str) -> list[Array]:
        """The record has all the fitted elements, even if the user has since cut the posterior down."""
        if name not in self._found:
            self._found[name] = self.fit.positions(name, self.record[name])
        return self._found[name]

    def _inputs(self, names: Collection[str]) -> dict[Node, Array]:
        """Values at the probes. A new element takes another probe's value, so it differs from any fitted one."""
        inputs = {}
        for name in names:
            if name in self.model.observed:
                value = value_of(self.model.observed[name])[None]
            else:
                value, old = self._recorded(name)[0], matched(self._positions(name))
                value = np.where(old, value, np.roll(value, 1, 0))
            inputs[self.model.variables[name].node] = value
        return inputs

    def _has(self, names: Collection[str]) -> bool:
        return all(name in self.record or name in self.model.observed for name in names)

    def _has_densities(self, name: str) -> bool:
        return name in self.record and not np.isnan(self.record.variables[name].values[1]).all()

    def of_prior(self, prior: Variable) -> Iterator[str]:
        """A reason, if the prior of an element that was fitted is not what it was. A field is one event."""
        name, used = prior.name, [prior.name, *parents(self.model, prior.name)]
        dist = prior.dist if isinstance(prior, Prior) else None
        event_ndim = len(prior.shape) if dist is None else dist.event_ndim
        if not self._has(used) or not self._has_densities(name):
            if isinstance(prior, Prior) and _has_row_data(prior) and (len(used) > 1 or not event_ndim):
                self.unchecked.add(name)
            return
        positions, fitted = self._positions(name), self.record.sizes
        for axis in range(-event_ndim, 0):
            found = positions[axis][positions[axis] >= 0]
            prefix = dist is not None and dist.is_series and _in_order(found)
            if len(found) < fitted[prior.dims[axis]] and not prefix:
                return  # A part of an event, chosen by label, has no density to compare.
        old = matched(positions)
        (now,) = log_densities(self.model, [name], self._inputs(used), None if old.all() else old)
        if (changed := _differs(self._recorded(name)[1], now) & old).any():
            where = f" for {changed.sum():,} of its {changed.size:,} elements" * (
                len(prior.shape) > event_ndim
            )
            yield f"The prior of {name!r} has other inputs than in the fit{where}, so its draws may not apply."

    def of_rows(self, effect: Variable, likelihood: Likelihood) -> Iterator[str]:
        """A reason, if an effect for each row of a likelihood would go to other rows than it was fitted to."""
        fit, dim, rank = self.fit, effect.dims[0], len(row_shape(likelihood))
        positions, extension = fit.alignment(effect.name)
        stored, labels = fit.stored(effect.name), self.model.dimensions.labels.get(dim)
        numbered = labels is None or are_row_numbers(labels)
        moved = not _in_order(positions[0]) and _mixes(effect, likelihood)
        if (extension and extension.steps) or not (numbered or moved or are_row_numbers(stored[dim].values)):
            return
        data = fit.data.get(likelihood.name)
        if data is not None and data.shape[:rank] != tuple(stored.sizes[d] for d in effect.dims[:rank]):
            return  # In the fit it was an effect of groups.
        if likelihood.name not in self.record and any(name in self.record for name in self.model.likelihoods):
            return  # A further likelihood, beside the one that tells whether the rows are the same.
        if not self._has_densities(likelihood.name):
            self.unchecked.add(effect.name)
            return
        # Fewer rows may be the first ones or a test set. Only their data or their predictors can tell.
        blind = likelihood.data is None and not _has_row_data(likelihood)
        fewer = numbered and effect.shape[0] < stored.sizes[dim]
        if (blind and fewer) or self._rows_differ(likelihood, positions[:rank]):
            why = "their order matters" if moved else f"{dim!r} only numbers them"
            yield (
                f"{effect.name!r} has an element for each row of {likelihood.name!r}, but the rows are not those of "
                f"the fit, and {why}."
            )

    def _rows_differ(self, likelihood: Likelihood, positions: list[Array]) -> bool:
        values, then = self.record[likelihood.name].values[(slice(None), slice(None), *np.ix_(*positions))]
        if values.shape[1:] != likelihood.shape or not self._has(
            used := parents(self.model, likelihood.name)
        ):
            return True
        try:
            inputs = self._inputs(used)
        except ValueError:  # A variable that is drawn again, and no longer has the fitted shape.
            return True
        (now,) = log_densities(self.model, [likelihood.name], inputs | {likelihood.node: values})
        changed = _differs(then, now)
        if likelihood.data is not None:
            data = value_of(likelihood.data)
            changed = changed | (_differs(values, data[None]) & ~np.isnan(data))
        return bool(changed[matched(positions)].any())


def _differs(then: Array, now: Array) -> Array:
    """For each element, whether it has changed at any probe at which it was finite."""
    return np.asarray((np.isfinite(then) & ~np.isclose(now, then, RELATIVE, ABSOLUTE)).any(0))


def matched(positions: list[Array]) -> Array:
    """Which elements were fitted, given the fitted positions along each axis."""
    old = np.ones([len(found) for found in positions], bool)
    for found in np.ix_(*positions):
        old &= found >= 0
    return old


def _in_order(found: Array) -> bool:
    """Whether each label that was fitted is in the position that it had."""
    return bool(((found < 0) | (found == np.arange(len(found)))).all())


def _has_row_data(variable: Prior | Likelihood) -> bool:
    """Whether its parameters use data with as many rows as it has."""
    rows = variable.shape[:1]
    return bool(rows) and any(
        isinstance(n.op, Const) and n.shape[:1] == rows for n in walk(variable.dist.parameter_nodes())
    )


def _mixes(effect: Variable, likelihood: Likelihood) -> bool:
    """Whether a row may depend on the elements of other rows. Rows with no labels of their own may pick any one."""
    reached = dependents(walk(likelihood.dist.parameter_nodes()), [effect.node]) - {effect.node}
    ops = [node.op for node in reached if not isinstance(node.op, Elementwise)]
    if effect.dims[0] == likelihood.dims[0]:
        return bool(ops)
    return len(ops) > 1 or any(not isinstance(op, Read) or isinstance(op.placement, Matrix) for op in ops)


def _out_of_order(fit: Fit, name: str) -> Iterator[str]:
    """A reason, if labels have moved along an axis whose order the model uses, as a cumulative sum does."""
    variable = fit.model.variables[name]
    for dim, found in zip(variable.dims, fit.alignment(name).positions):
        if _in_order(found):
            continue
        roots = [node for v in fit.model.distributed.values() for node in v.dist.parameter_nodes()]
        nodes = walk([*roots, *(v.node for v in fit.model.variables.values())])
        # After `.sel`, the order is that of the labels that were asked for.
        nodes = [n for n in nodes if not (isinstance(n.op, Read) and isinstance(n.op.placement, Indexed))]
        reached = dependents(nodes, [variable.node])
        # A series often has one step more or fewer than its increments.
        runs = any(abs(steps - len(found)) <= 1 for node in reached for steps in _steps(node, reached))
        if runs or _is_lagged(reached, len(found)):
            yield (
                f"The labels of {dim!r} have another order than in the fit, and the model uses {name!r} in order, so "
                "its draws would mean something else. List the fitted labels as they were, and then any new ones."
            )
            return


def _steps(node: Node, reached: set[Node]) -> Iterator[int]:
    """The length of the sequence that a node runs along, if that is one of the `reached`."""
    if isinstance(op := node.op, CumulativeSum):
        yield node.shape[op.axis]
    elif isinstance(op, Scan) and not reached.isdisjoint(node.args[op.carries : op.carries + op.sequences]):
        yield op.length
    for weights in (arg.op.value for arg in node.args if isinstance(arg.op, Const) and len(arg.shape) == 2):
        if weights.shape[0] == weights.shape[1]:  # A triangular matrix writes a cumulative sum as a product.
            lower = np.tri(len(weights), dtype=bool)
            if any(np.array_equal(weights != 0, pattern) for pattern in (lower, lower.T)):
                yield len(weights)


def _is_lagged(nodes: set[Node], length: int) -> bool:
    """Whether they include both x[1:] and x[:-1] of a vector of this length, as `np.diff` does."""
    reads = [node for node in nodes if isinstance(node.op, Read) and node.shape == (length - 1,)]
    return {Read(Strided(0, (1,))), Read(Strided(1, (1,)))} <= {node.op for node in reads}
