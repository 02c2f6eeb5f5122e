"""Cross-validation by refitting, scored by the expected log predictive density (ELPD).

The definitions are those of Vehtari, Gelman and Gabry (2017), arXiv:1507.04544. For groups, see Merkle, Furr and
Rabe-Hesketh (2019), arXiv:1802.04452, and for series Bürkner, Gabry and Vehtari (2020), arXiv:1902.06281.
"""

import functools
import importlib
import warnings
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.engine.sampler import SamplerSpec
from ppl.modeling.joint import Model
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.job import checked_model
from ppl.workflow.checking.folds import Folds, copies
from ppl.workflow.checking.refits import Fitter, Refits, warn_of_unhealthy
from ppl.workflow.predictive.batches import require_room
from ppl.workflow.predictive.held_out import Scorer, scorers
from ppl.workflow.predictive.integration import log_mean_exp

BATCHES = 20
"""The draws are cut into this many stretches, whose means give the Monte Carlo error."""
FIRST_DRAWS, SMALL_ERROR = 200, 0.05
"""Integration is costly, so it uses this many draws, and four times more until each score's error is this small."""
IN_SAMPLE_DRAWS = 400
"""For scores of fitted rows, which vary little and serve only the effective number of parameters."""
TOLERANCE = 0.2
"""The error that is aimed for in the integral at one draw. It averages out over the draws."""
LARGE_ERROR = 0.15
"""Above this Monte Carlo error a score rests on under 50 draws. It may be far too low, and its error understated."""


class _Scores(NamedTuple):
    """What one fit makes of its points."""

    points: Array
    batches: Array
    """The log of the mean likelihood in each batch of draws: (batch, point)."""
    faults: list[str]


def cross_validate(
    model: Model,
    *,
    folds: Any = None,
    groups: Any = None,
    time: Any = None,
    var_names: str | Iterable[str] | None = None,
    sampler: SamplerSpec = None,
    seed: int | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 2,
    cores: int | None = None,
    progress: bool = True,
    executor: futures.Executor | None = None,
) -> Any:
    """Refit without each fold and score it. Returns ArviZ's ELPDData, for `az.compare`.

    Effects that only the left-out rows use are integrated out. Beside ArviZ's entries, the result has `mcse` and
    `mcse_i`, the Monte Carlo errors of `elpd` and `elpd_i`, and `unhealthy`, the warnings of each fit that had any.

    Args:
        model: A model with its data.
        folds: How many, or a label for each row. By default 10, or one for each of the `groups`. Rows are dealt in a
            fixed order, so that models of the same data have the same folds.
        groups: A label for each row. Whole groups are then left out, and each is scored jointly.
        time: A time for each row. Each fold is then a stretch of time, and is predicted from the earlier ones. This
            is the default if a likelihood is a series or depends on a latent one; False leaves out rows at random
            from the latter. Like `folds` and `groups`, it may also be the name of a dimension of the rows, or a
            dict from likelihoods to their labels.
        var_names: The likelihoods to leave out and score. By default all. The others are always fitted.
        sampler: As for `sample`, and so are `draws`, `warmup` and `chains`.
        seed: Decides the draws, whatever the `cores` or the `executor`. It does not change the folds.
        cores: How many threads; by default, one for each core. With an executor, how many for each fit.
        progress: Whether to show how many fits are done.
        executor: Runs the fits elsewhere: a process pool, a Dask cluster, MPI.
    """
    model = checked_model(model, "cross_validate")
    plan = Folds(model, _likelihoods(model, var_names), folds, groups, time)
    refits = Refits(model, sampler, draws, warmup, chains, cores, seed, progress, executor)
    chosen: dict[str, int | None] = {
        f"fold {label}": fold for fold, label in enumerate(plan.labels) if plan.weights(fold).any()
    }
    chosen["the fit to all rows"] = None  # For the effective number of parameters.
    results.load_container()
    finished: dict[int, _Scores] = {}
    tasks = {f"{label} of cross_validate": fold for label, fold in chosen.items()}
    refits.run("Cross-validating", _refit, plan, tasks, finished)
    scores = [finished[index] for index in range(len(tasks))]
    unhealthy = {label: own.faults for label, own in zip(chosen, scores) if own.faults}
    warn_of_unhealthy(unhealthy, len(tasks))
    entries = _estimates(plan, dict(zip(chosen.values(), scores)))
    if rough := int((entries["mcse_i"] > LARGE_ERROR).sum()):
        warnings.warn(
            f"{rough:,} of the {entries['n_data_points']:,} scores rest on a few draws, so elpd may be far too low. "
            "Their Monte Carlo errors are in the result's `mcse_i`. Take more draws, or leave out less at a time.",
            SamplingWarning,
            stacklevel=2,
        )
    entries |= {"n_samples": chains * draws, "n_folds": len(tasks) - 1, "warning": bool(rough or unhealthy)}
    return _elpd_data(entries | {"unhealthy": unhealthy, "seed": refits.seed})


def _likelihoods(model: Model, names: str | Iterable[str] | None) -> list[str]:
    listed = model.likelihoods if names is None else [names] if isinstance(names, str) else names
    named = {model.lookup(name, model.likelihoods, "var_names").name for name in listed}
    if not named:
        raise ValueError("cross_validate needs a ppl.likelihood, whose rows it can leave out.")
    if model.factors and names is None:
        warnings.warn(
            f"Factors are in every fit, and are not scored: {', '.join(map(repr, model.factors))}. If one holds "
            "observations, declare those with ppl.likelihood. Passing var_names= silences this.",
            stacklevel=3,
        )
    return [name for name in model.likelihoods if name in named]


def _refit(fitter: Fitter, plan: Folds, fold: int | None) -> _Scores:
    """Fit without a fold, and score it. For None, fit and score all the rows."""
    training, (points, scored) = plan.training(fold), plan.scored(fold)
    fitted = [(training.terms[name], np.ones(training.terms[name].size)) for name in training.likelihoods]
    own_scorers = scorers(plan.model, scored, fitted, fitter.cores)
    posterior, faults = fitter.fit(training)
    values = {name: x.reshape(-1, *x.shape[2:]) for name, x in posterior.items()}
    total, rng, batches = fitter.chains * fitter.draws, fitter.generator(), np.empty((BATCHES, len(points)))
    for scorer in own_scorers:
        count = min(total, IN_SAMPLE_DRAWS if fold is None else FIRST_DRAWS if scorer.dimension else total)
        found = _batches(fitter, scorer, values, count, rng)
        while count < total and fold is not None and _errors(_deviations(found)).max() > SMALL_ERROR:
            found = _batches(fitter, scorer, values, count := min(total, 4 * count), rng)
        batches[:, scorer.units] = found
    return _Scores(points, batches, faults)


def _batches(
    fitter: Fitter, scorer: Scorer, values: Mapping[str, Array], count: int, rng: np.random.Generator
) -> Array:
    """The log of each unit's mean likelihood in each batch of about `count` evenly spaced draws."""
    length = count // BATCHES
    draws = np.arange(BATCHES * length) * (fitter.chains * fitter.draws) // (BATCHES * length)
    sums = np.full((BATCHES, len(scorer.units)), -np.inf)
    for start in range(0, len(draws), scorer.chunk):
        fitter.stop_if_asked()
        logs = scorer(values, draws[start : start + scorer.chunk], TOLERANCE, rng)[0]
        for batch in range(start // length, 1 + (start + len(logs) - 1) // length):
            part = logs[max(0, batch * length - start) : (batch + 1) * length - start]
            sums[batch] = np.logaddexp(sums[batch], log_mean_exp(part, 0) + np.log(len(part) / length))
    return sums


def _deviations(batches: Array) -> Array:
    """How far each batch's mean likelihood is from that of all, relative to the latter."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.expm1(batches - log_mean_exp(batches, 0)), nan=BATCHES)


def _errors(deviations: Array) -> Array:
    return np.asarray(np.sqrt(np.square(deviations).sum(0) / (BATCHES * (BATCHES - 1))))


def _estimates(plan: Folds, scores: Mapping[int | None, _Scores]) -> dict[str, Any]:
    elpd, variances, variance = np.zeros(plan.points), np.zeros(plan.points), 0.0
    for fold, (points, batches, _) in scores.items():
        if fold is not None:
            weights, deviations = plan.weights(fold)[points], _deviations(batches)
            elpd[points] += weights * log_mean_exp(batches, 0)
            variances[points] += np.square(weights * _errors(deviations))
            variance += _errors(deviations @ weights) ** 2  # The scores of a fold share their draws.
    points, in_sample, _ = scores[None]
    weights = plan.weights(None)[points]
    each, errors = elpd[points] / weights, np.sqrt(variances[points]) / weights
    with np.errstate(invalid="ignore"):
        se = np.sqrt(weights @ np.square(each - elpd.sum() / weights.sum()))
    # A row whose weight is a count stands for that many scores, as in `log_likelihood`.
    counts = copies(weights)
    require_room(1, 32 * int(counts.sum()))
    shares, labels = (weights / counts).repeat(counts), points.repeat(counts)
    return {
        "elpd": float(elpd.sum()),
        "se": float(se),
        "p": float(weights @ log_mean_exp(in_sample, 0) - elpd.sum()),
        "n_data_points": len(labels),
        "elpd_i": plan.labelled(shares * each.repeat(counts), labels),
        "mcse": float(np.sqrt(variance)),
        "mcse_i": plan.labelled(shares * errors.repeat(counts), labels),
    }


def _elpd_data(entries: dict[str, Any]) -> Any:
    """The ELPDData of the installed ArviZ. Its `compare` in 0.x takes only the kinds "loo" and "waic"."""
    entries = entries | {"scale": "log"}
    if results.version("arviz").startswith("0."):
        from arviz import ELPDData

        own = {"elpd_loo": "elpd", "se": "se", "p_loo": "p", "loo_i": "elpd_i"}
        entries = {name: entries[ours] for name, ours in own.items()} | entries
        return ELPDData(list(entries.values()), list(entries))
    utils = importlib.import_module("arviz_stats.utils")
    # Early releases of 1.x have one class for all kinds.
    make = getattr(utils, "ELPDDataLOOKFold", functools.partial(utils.ELPDData, kind="loo_kfold"))
    extra = {name: entries.pop(name) for name in ("mcse", "mcse_i", "unhealthy", "seed")}
    result = make(**entries, good_k=None)
    vars(result).update(extra)
    return result
