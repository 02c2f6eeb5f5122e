"""`log_likelihood`: each row's score at each draw, with the effects of groups that were not fitted integrated out."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, const
from ppl.expressions.graph.rowwise import weighted
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array
from ppl.native.random import child
from ppl.runner.inputs import parents
from ppl.runner.job import require_model
from ppl.workflow.predictive.batches import Batched, require_room
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.forward import Forward
from ppl.workflow.predictive.groups import (
    as_group,
    draw_count,
    extended_result,
)
from ppl.workflow.predictive.held_out import Rows, Scorer, scorers
from ppl.workflow.predictive.reuse import (
    matched,
    named_in,
    require_reusable,
    require_unchanged,
)
from ppl.workflow.predictive.rows import or_impossible, present_rows, row_terms, row_weights

TOLERANCE, LARGE_ERROR = 0.02, 0.25
"""The error of one score, in nats, that is aimed for, and that is warned of."""
PRIOR_DRAWS = 128
"""For each posterior draw, of new effects that cannot be integrated."""


def log_likelihood(model: Model, idata: Any, *, reuse: Iterable[str] = ()) -> Any:
    """The groups of `idata`, with `log_likelihood` and `log_prior`: each event's log-density at each draw.

    `model` has the data to score, which may be the fitted or held-out ones.

    A row of a group that was not fitted is scored by itself, with the new effects integrated out. The attribute
    `integration_error` of the scores is then the typical error of one, in the worst row.

    Missing observations are left out. So is an observed field, whose density has an unknown constant. `idata` and
    `reuse` are as for `predict`.
    """
    require_model(model, "log_likelihood").require_data("log_likelihood")
    if not model.likelihoods:
        raise ValueError(
            "log_likelihood needs a ppl.likelihood. A factor has no observations, and an observed field's "
            "density has a constant Z that is not known."
        )
    fit, (reuse,) = Fit(model, idata, "log_likelihood"), named_in(model, reuse=reuse)
    require_reusable(fit, reuse)
    fit.unmatched.update(name for name in fit.stale if name not in reuse)
    scores = {name: _pointwise(model, variable) for name, variable in model.likelihoods.items()}
    new = _NewGroups(fit, model.depends_on(score.node for score in scores.values()))
    whole = [name for name in fit.fitted if fit.is_whole(name)]
    require_unchanged(fit, [name for name in (*whole, *new.extended) if name not in reuse])
    if model.factors:
        warnings.warn(
            f"Factors are in neither log_likelihood nor log_prior: {', '.join(map(repr, model.factors))}. Rows whose "
            "likelihood is written as a factor are not scored, so az.loo and az.compare would leave them out. "
            "Declare such rows with ppl.likelihood; ppl.Censored takes censored ones.",
            stacklevel=2,
        )
    # The prior of only some fitted elements is not the fit's, and those that were thinned further lack some draws.
    at_hand = [name for name in whole if name in new.needed or name in fit.posterior]
    drawn = {name for name in at_hand if fit.lists_all(name)}
    priors = {
        name: _Score(model.terms[name], None, prior.dims[: len(prior.term.shape)], {})
        for name, prior in model.priors.items()
        if name not in model.fields and drawn.issuperset([name, *model.depends_on([model.terms[name]])])
    }
    nodes = {name: score.node for name, score in (scores | priors).items()}
    used = model.depends_on(nodes[name] for name in priors)
    leading, values = fit.values(dict.fromkeys([*used, *new.needed]))
    arrays, errors = {}, {}
    for name in scores:
        if set(new.new) & set(model.depends_on([nodes[name]])):
            shape, (term, rows, *_) = nodes.pop(name).shape, scores[name]
            logs, errors[name] = new.score(name, term, rows, values, draw_count(leading))
            arrays[name] = logs.reshape(-1, *shape)
    inputs = {model.variables[name].node: value for name, value in values.items()}
    arrays |= zip(nodes, Batched([*nodes.values()])(inputs, draw_count(leading), np.random.SeedSequence(0)))
    groups = {}
    for group, own in (("log_likelihood", scores), ("log_prior", priors)):
        found = as_group(model, {n: arrays[n] for n in own}, leading, {}, {n: own[n].dims for n in own})
        groups[group] = found.assign_coords({k: v for score in own.values() for k, v in score.coords.items()})
    for name, error in errors.items():
        groups["log_likelihood"][name].attrs["integration_error"] = error
    return extended_result(idata, fit.groups, model, groups)


class _Score(NamedTuple):
    """Log-densities, the flat positions that count if not all do, their dimensions, and the labels of a new one."""

    term: Node
    rows: Array | None
    dims: tuple[str, ...]
    coords: dict[str, Array]

    @property
    def node(self) -> Node:
        return or_impossible(self.term if self.rows is None else movement.take(self.term, const(self.rows)))


def _pointwise(model: Model, variable: Likelihood) -> _Score:
    """The log-density of each observation that is present."""
    term = row_terms(model, variable)
    if variable.weights is not None and not variable.repeats:
        warnings.warn(
            f"The weights of {variable.name!r} are not whole numbers, so each row is scored as one observation, with "
            "its log-density times its weight. az.loo then leaves out whole rows.",
            stacklevel=3,
        )
        term = weighted(term, row_weights(variable))
    if variable.missing is None and not variable.repeats:
        return _Score(term, None, variable.dims[: len(term.shape)], {})
    rows, coords = present_rows(model, variable)
    return _Score(term, rows, tuple(coords), coords)


class _NewGroups:
    """What some variables are or depend on. `needed` are read from the fit, and `new` have elements that it lacks.

    Those are the variables with new labels, and the gaps in data that had none in the fit.
    """

    def __init__(self, fit: Fit, needed: Iterable[str]) -> None:
        self._fit, self.extended, self.new = fit, {}, list[str]()
        self.needed, pending = dict[str, None](), list(needed)
        while pending:
            if (name := pending.pop()) in self.needed or name in self.new or name in fit.model.observed:
                continue
            if name not in fit.fitted and any(own.imputed == name for own in fit.model.likelihoods.values()):
                self.new.append(name)
                pending += parents(fit.model, name)
                continue
            if name not in fit.fitted:
                raise ValueError(
                    f"log_likelihood needs {name!r}, which is new, so the fit has no draws of it. "
                    "Fit a model that includes it, or leave out the observations that use it."
                )
            self.needed[name] = None
            if extension := fit.alignment(name).extension:
                self.extended[name] = extension
                self.new.append(name)
                pending += parents(fit.model, name)

    def score(
        self, name: str, term: Node, wanted: Array | None, values: Mapping[str, Array], count: int
    ) -> tuple[Array, float]:
        """Scores (draw, row) at some flat positions of a `term`, or at all; and the worst row's typical error."""
        fit, model, seed = self._fit, self._fit.model, np.random.SeedSequence(0)
        rows, copies = np.unique(np.arange(term.size) if wanted is None else wanted, return_inverse=True)
        require_room(count, 8 * (len(rows) + len(copies)))
        known = self.needed.keys() - self.extended.keys()
        forward = Forward(model, fit.verb, self.new, known, self.extended, model.observed)
        values, rng = {own: values[own] for own in self.needed}, np.random.default_rng(seed)

        def with_prior_draws(repeat: int) -> dict[str, Array]:
            return {**values, **forward.run(values, count, child(seed, repeat))}

        def scored(scorer: Scorer, values: Mapping[str, Array]) -> list[Array]:
            chunks = np.split(np.arange(count), range(scorer.chunk, count, scorer.chunk))
            return [
                np.concatenate(x) for x in zip(*(scorer(values, draws, TOLERANCE, rng) for draws in chunks))
            ]

        fitted = [(model.variables[own].node, matched(fit.alignment(own).positions)) for own in self.needed]
        first = with_prior_draws(0)
        logs, errors = np.empty((count, len(rows))), np.zeros(len(rows))
        averaged: dict[Scorer, Array] = {}
        for scorer in scorers(model, [Rows(term, rows, np.arange(len(rows)))], fitted):
            logs[:, scorer.units], own = scored(scorer, first)
            errors[scorer.units] = np.sqrt(np.square(own).mean(0))
            if np.isinf(own).any():
                averaged[scorer] = np.full((2, *own.shape), -np.inf)
        if averaged:
            for repeat in range(PRIOR_DRAWS):
                drawn = with_prior_draws(repeat)
                # The logs of the sums of the likelihoods and of their squares.
                for scorer, sums in averaged.items():
                    np.logaddexp(sums, np.multiply.outer([1, 2], scored(scorer, drawn)[0]), out=sums)
        for scorer, (total, squares) in averaged.items():
            logs[:, scorer.units] = total - np.log(PRIOR_DRAWS)
            with np.errstate(invalid="ignore"):
                variances = np.nan_to_num(np.exp(squares - 2 * total), nan=1) - 1 / PRIOR_DRAWS
            errors[scorer.units] = np.sqrt(variances.clip(0).mean(0))
        if (worst := float(errors.max())) > LARGE_ERROR:
            warnings.warn(
                f"The new elements of {', '.join(map(repr, self.new))} could be integrated out only roughly. "
                f"The scores of {np.sum(errors > LARGE_ERROR):,} rows of {name!r} have errors of up to {worst:.2g} "
                "at each draw, and tend to be too low. The mean of the likelihood over the draws is more accurate.",
                stacklevel=3,
            )
        return logs[:, copies], worst
