"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018, arXiv:1804.06788).

Values drawn from the prior are a draw from the posterior of the data that they generate. So if the sampler and the
model are right, their ranks among the posterior draws are uniform. The log-likelihood is ranked too, as Modrák et
al. advise (arXiv:2211.02383): a sampler that ignored the data would pass on the variables alone.
"""

import warnings
from collections.abc import Mapping
from concurrent import futures
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.diagnostics import SamplingWarning, uniformity
from ppl.diagnostics.health import indexed
from ppl.diagnostics.mixing import screen, spaced
from ppl.engine.sampler import SamplerSpec
from ppl.expressions.graph import movement
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const
from ppl.modeling.joint import Model
from ppl.modeling.likelihoods import observing
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.job import checked_count, require_model
from ppl.workflow.checking.refits import Fitter, Refits, warn_of_unhealthy
from ppl.workflow.predictive.batches import Batched
from ppl.workflow.predictive.forward import Forward

if TYPE_CHECKING:
    import xarray

MOST_RANKED = 256
"""The most draws that a true value is ranked among. More would add little power."""
TIE = 1e-12
"""Values this close, relative to their size, are tied: they may be one number that was rounded in two ways."""


@dataclass(frozen=True, repr=False)
class Calibration:
    """What `calibrate` found. Printing it gives the verdict, and `ppl.plots.calibration` draws it."""

    ranks: "xarray.Dataset"
    """For each `run` and element, the share of the thinned draws that lie below the true value."""
    p_values: dict[str, float]
    """For each variable, that of its worst element, adjusted for the numbers of elements and of variables."""
    worst: dict[str, str]
    """That element of each variable."""
    unhealthy: dict[int, list[str]]
    """The runs of which `sample` would have warned, with its messages. Their ranks count like any others."""
    alpha: float
    """The level of the test."""
    seed: int
    """Pass it back to repeat the runs."""

    @property
    def failed(self) -> list[str]:
        """The variables whose p-value is below `alpha`, the worst first."""
        return sorted((n for n, p in self.p_values.items() if p < self.alpha), key=self.p_values.__getitem__)

    @property
    def passed(self) -> bool:
        """Whether no variable failed."""
        return not self.failed

    def __repr__(self) -> str:
        runs = len(next(iter(self.ranks.values())))
        shown = sorted(self.p_values, key=self.p_values.__getitem__)[:12]
        width = max(len(self.worst[name]) for name in shown)
        lines = [
            f"Calibration {'passed' if self.passed else 'FAILED'} in {runs} runs, at the level {self.alpha:g}."
        ]
        lines += [f"  {self.worst[name]:<{width}}  p = {self.p_values[name]:.2g}" for name in shown]
        if self.unhealthy:
            lines.append(f"{len(self.unhealthy)} of the fits were unhealthy.")
        return "\n".join(lines)


def calibrate(
    model: Model,
    *,
    runs: int = 200,
    sampler: SamplerSpec = None,
    seed: int | None = None,
    alpha: float = 0.01,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 2,
    cores: int | None = None,
    progress: bool = True,
    executor: futures.Executor | None = None,
) -> Calibration:
    """Test a model and a sampler: simulate data from the prior, fit them, and rank the true values among the draws.

    Ctrl-C returns the runs so far.

    Args:
        model: Its priors must be proper. Its data may be None; of any that it has, only the gaps are kept.
        runs: How many data sets to simulate and fit.
        sampler: As for `sample`, and so are `draws`, `warmup` and `chains`.
        seed: Decides the result, whatever the `cores` or the `executor`.
        alpha: A right model and sampler fail with at most this probability, however many elements there are.
        cores: How many threads; by default, one for each core. With an executor, how many for each fit.
        progress: Whether to show how many fits are done.
        executor: Runs the fits elsewhere: a process pool, a Dask cluster, MPI.
    """
    if not require_model(model, "calibrate").latents:
        raise ValueError(f"The model {model.name} has no latent variable to calibrate. Declare a ppl.prior.")
    runs = checked_count(runs, "runs")
    if not isinstance(alpha, float) or not 0 < alpha < 1:
        raise ValueError(f"alpha must be a probability between 0 and 1, not {alpha!r}.")
    refits = Refits(model, sampler, draws, warmup, chains, cores, seed, progress, executor)
    random = [*model.priors, *model.fields, *model.likelihoods]
    simulated = Forward(model, "calibrate", random, ()).run({}, runs, np.random.SeedSequence(refits.seed))
    tasks = {
        f"run {run} of calibrate": {name: x[run] for name, x in simulated.items()} for run in range(runs)
    }
    finished: dict[int, tuple[dict[str, Array], list[str]]] = {}
    try:
        refits.run("Calibrating", _run, model, tasks, finished)
    except KeyboardInterrupt:
        # Only those before the first unfinished one, so that quick fits are not favoured.
        if not (runs := next((run for run in range(runs) if run not in finished), runs)):
            raise
        message = f"calibrate was interrupted. The result holds the first {runs} runs."
        warnings.warn(message, SamplingWarning, stacklevel=2)
    ranks = {name: np.stack([finished[run][0][name] for run in range(runs)]) for name in finished[0][0]}
    unhealthy = {run: finished[run][1] for run in range(runs) if finished[run][1]}
    warn_of_unhealthy({f"run {run}": faults for run, faults in unhealthy.items()}, runs)
    return _judged(model, ranks, unhealthy, alpha, refits.seed)


def _run(fitter: Fitter, model: Model, truth: Mapping[str, Array]) -> tuple[dict[str, Array], list[str]]:
    """The ranks of one simulated data set, and the faults of its fit."""
    model = _with_data(model, truth)
    posterior, faults = fitter.fit(model)
    chosen = _thinned(posterior, fitter)
    values = {name: np.concatenate([truth[name][None], x[chosen]]) for name, x in posterior.items()}
    if totals := _totals(model):
        inputs = {model.variables[name].node: x for name, x in values.items()}
        values |= zip(totals, Batched([*totals.values()], fitter.cores)(inputs, 1 + len(chosen[0])))
    rng = fitter.generator()
    return {name: _rank(x[0], x[1:], rng) for name, x in values.items()}, faults


def _with_data(model: Model, simulated: Mapping[str, Array]) -> Model:
    variables = dict(model.variables)
    for name in model.fields.keys() & model.observed.keys():
        variables[name] = replace(model.fields[name], data=const(simulated[name], variables[name].node.dtype))
    for name in model.likelihoods:
        variables |= observing(variables, name, simulated[name])
    return Model(model.name, variables, model.dimensions)


def _totals(model: Model) -> dict[str, Node]:
    """Quantities of many elements at once. They show faults that are too slight to show in any one element."""
    totals = dict(zip(model.energies, model.bind([energy.node for energy in model.energies.values()])))
    for label, names in (("log_prior", model.priors), ("log_likelihood", model.likelihoods)):
        if names:
            own = label + "_" * (label in model.variables)
            totals[own] = add_all([movement.sum_over(model.terms[name]) for name in names])
    return totals


def _thinned(posterior: Mapping[str, Array], fitter: Fitter) -> tuple[Array, Array]:
    """The chains and positions of draws that are nearly independent: at most half the least ESS of them."""
    total = fitter.chains * fitter.draws
    least = min(np.fmin.reduce(screen(spaced(x)).ess, None, initial=total) for x in posterior.values())
    count = int(np.clip(least / 2, max(fitter.chains, 8), MOST_RANKED))
    return np.divmod((2 * np.arange(count) + 1) * total // (2 * count), fitter.draws)


def _rank(truth: Array, draws: Array, rng: np.random.Generator) -> Array:
    """The rank with ties broken at random, and spread over its cell of (0, 1): uniform for any number of draws."""
    tied = np.isclose(draws, truth, TIE, 0, equal_nan=True)
    below = ((draws < truth) & ~tied).sum(0)
    return np.asarray((below + rng.random(np.shape(truth)) * (1 + tied.sum(0))) / (1 + len(draws)))


def _judged(
    model: Model, ranks: Mapping[str, Array], unhealthy: dict[int, list[str]], alpha: float, seed: int
) -> Calibration:
    """Bonferroni's rule: the variables share `alpha` equally, so that a large one does not hide a scalar."""
    dims = {name: model.variables[name].dims if name in model.variables else () for name in ranks}
    p_values, worst, runs = {}, {}, len(next(iter(ranks.values())))
    for name, own in ranks.items():
        element, p_value = uniformity.worst_element(own)
        p_values[name] = min(1.0, p_value * len(ranks))
        labels: list[Any] = [model.dimensions.labels.get(dim) for dim in dims[name]]
        worst[name] = indexed(name, own.shape[1:], element, labels)
    axis = "run" + "_" * ("run" in model.variables or "run" in model.dimensions.sizes)
    dataset = results.dataset(model, ranks, {axis: np.arange(runs)}, dims=dims)
    return Calibration(dataset, p_values, worst, unhealthy, alpha, seed)
