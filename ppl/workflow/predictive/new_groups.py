"""`log_likelihood` of rows whose groups were not fitted: each row with the new effects integrated out."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from ppl.expressions.graph.node import Node
from ppl.native.memory import Array
from ppl.native.random import child
from ppl.runner.inputs import parents
from ppl.workflow.predictive.batches import require_room
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.forward import Forward
from ppl.workflow.predictive.held_out import Rows, Scorer, scorers
from ppl.workflow.predictive.reuse import matched

TOLERANCE, LARGE_ERROR = 0.02, 0.25
"""The error of one score, in nats, that is aimed for, and that is warned of."""
PRIOR_DRAWS = 128
"""For each posterior draw, of new effects that cannot be integrated."""


class NewGroups:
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
        for repeat in range(PRIOR_DRAWS) if averaged else ():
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
