"""`sample`: from a model to InferenceData."""

import contextlib
import dataclasses
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, Never

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.distributions.supports import Circle
from ppl.engine.sampler import SamplerSpec
from ppl.engine.sweep import reports
from ppl.expressions.graph.node import value_of
from ppl.lowering.copies import independent_dims
from ppl.modeling.joint import Model
from ppl.native.blas import one_blas_thread
from ppl.runner import job as arguments
from ppl.runner import results, review
from ppl.runner.inputs import input_groups
from ppl.runner.job import Job, checked_count, checked_flag
from ppl.runner.keywords import refuse_keywords
from ppl.runner.layout import Layout, per_block
from ppl.runner.precision import Precision, check_precision
from ppl.runner.run import REWARMED, Position, Run
from ppl.runner.storage import resuming
from ppl.runner.storage.checkpoint import STATE, Checkpoint, checked_folder, open_for_writing


def sample(
    model: Model,
    sampler: SamplerSpec = None,
    *,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    seed: int | np.random.Generator | np.random.SeedSequence | None = None,
    init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    thin: int = 1,
    keep: Iterable[str] | Mapping[str, int] | None = None,
    average: Iterable[str] | None = None,
    save_warmup: bool = False,
    progress: bool = True,
    until: Precision | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: futures.Executor | None = None,
    **unknown: Never,
) -> Any:
    """Draw from a model's posterior, and return ArviZ InferenceData. Ctrl-C returns the draws so far.

    Args:
        model: What a `@ppl.model` function returns when it is called with its data.
        sampler: A name, a sampler, or a dict from variables to either. The rest get their defaults.
        draws: How many to keep of each chain. With `until`, the least number.
        warmup: Iterations to tune in and discard. None goes on until the chains agree, within a cap.
        chains: How many chains, each from its own start.
        cores: How many threads; by default, one for each core. It never changes the draws.
        seed: Decides the draws. With None a fresh one is taken, and recorded in the result.
        init: Starting values by name, or a list of such dicts, one for each chain.
        thin: Iterations from one draw to the next.
        keep: The names to store, or a dict from names to a further thinning. By default, all.
        average: Names to store as a running mean; for a field, as each site's probabilities.
        save_warmup: Whether to store the warm-up's draws too.
        progress: Whether to show the progress of a long run.
        until: A `Precision` to go on to.
        checkpoint: A folder to stream the run to. The same call again goes on where it stopped.
        executor: Runs the chains elsewhere: a process pool, a Dask cluster, MPI.
        unknown: Any other keyword is an error, which gives our spelling of PyMC's and Stan's.
    """
    refuse_keywords(unknown, sample.__kwdefaults__ or ())
    started = time.perf_counter()
    model = arguments.checked_model(model)
    draws = checked_count(draws, "draws")
    cores = None if cores is None else checked_count(cores, "cores")
    progress = checked_flag(progress, "progress")
    arguments.check_executor(executor)
    job = arguments.checked_job(model, sampler, chains, seed, warmup, keep, init, thin, average, save_warmup)
    checked_count(draws * job.thin, "draws * thin")
    if until is not None:
        if job.approximate:
            raise ValueError(
                "until= needs an exact sampler: more draws do not make an approximate fit more precise."
            )
        check_precision(until, job)
        draws = min(draws, until.max_draws)
    results.load_container()

    with contextlib.ExitStack() as stack:
        stored = None if checkpoint is None else stack.enter_context(open_for_writing(checkpoint))
        if stored and stored.about and seed is None:
            job = dataclasses.replace(job, seed=stored.about["seed"])
        layout = Layout(job)
        if stored:
            resuming.claim(stored, layout, sampler, _settings(layout))
        stack.enter_context(one_blas_thread())
        run = stack.enter_context(contextlib.closing(Run(layout, draws, cores, executor, stored, progress)))
        outcome = _complete(run, draws, until)
    outcome.attrs["sampling_time"] = time.perf_counter() - started
    result = _result(run, outcome)
    for message in outcome.warnings:
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return result


def run_job(
    job: Job, draws: int, cores: int, on_progress: Callable[[], None]
) -> tuple[results.Groups, list[str]]:
    """What `sample` would draw and warn of, as plain arrays and messages, for a verb that fits many times."""
    layout = Layout(job)
    with one_blas_thread(), contextlib.closing(Run(layout, draws, cores, None, None, False)) as run:
        run.on_progress = on_progress
        outcome = _complete(run, draws, None)
    if outcome.attrs["interrupted"]:
        raise KeyboardInterrupt
    return outcome.groups, outcome.warnings


def read_checkpoint(path: str | os.PathLike[str]) -> Any:
    """The draws and averages in the checkpoint folder `path`. It needs no model, and the run may still be going."""
    import xarray

    stored = Checkpoint(checked_folder(path))
    if not stored.about:
        raise FileNotFoundError(f"There is no checkpoint at {stored.folder}: it has no {STATE}.")
    about, at = stored.about, Position.of(stored)
    draws, labels = at.drawn // about["thin"], dict(about["labels"])
    attrs = about["attrs"] | {"draws": draws, "warmup": at.warmed} | stored.state.get("reported", {})
    groups = {name: xarray.Dataset.from_dict(own) for name, own in stored.state.get("tables", {}).items()}
    for prefix in ("", "warmup_") if about["save_warmup"] else ("",):
        arrays = results.read_groups(stored, about["chains"], prefix=prefix)
        groups |= results.draw_datasets(stored, arrays, labels, attrs, prefix)
    if averages := resuming.stored_averages(stored):
        means = results.means(averages, resuming.stored_sums(stored), [draws] * about["chains"])
        groups["posterior_mean"] = results.mean_dataset(averages, means, labels)
    return results.inference_data(groups, attrs)


@dataclasses.dataclass
class _Outcome:
    groups: results.Groups
    attrs: dict[str, Any]
    warnings: list[str]
    tables: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The Datasets in the samplers' reports, which become groups."""


def _complete(run: Run, draws: int, until: Precision | None) -> _Outcome:
    """Run to the end, or to Ctrl-C."""
    job, settings, short = run.job, _settings(run.layout), ""
    try:
        run.warm_up()
        if until is None:
            run.draw(draws)
        else:
            draws, short = review.draw_until(run, draws, until)
        run.save()
        if job.average and run.averaged[0] > draws:
            raise ValueError(
                f"The checkpoint's averages are over {run.averaged[0]} draws, and cannot be taken back to "
                f"{draws}. Ask for at least as many as it has."
            )
        groups = review.groups_of(run, draws)
        outcome = _Outcome(groups, settings, [short] * bool(short) + review.warnings_of(run, groups))
        interrupted = False
    except KeyboardInterrupt:
        draws, interrupted = run.at.drawn // job.thin, True
        when = (
            f"after {draws:,} draws a chain" if run.at.warm or draws else "in warm-up, before the first draw"
        )
        advice = " The same call goes on from the checkpoint." * bool(run.checkpoint)
        message = f"Sampling was interrupted {when}. The result holds the draws so far, unchecked.{advice}"
        outcome = _Outcome(review.groups_of(run, draws), settings, [message])
    attrs, outcome.warnings = outcome.attrs, run.notes + outcome.warnings
    if run.checkpoint and REWARMED in run.checkpoint.about["attrs"]:
        attrs[REWARMED] = run.checkpoint.about["attrs"][REWARMED]
    attrs.update(draws=draws, warmup=run.at.warmed, interrupted=int(interrupted), sampling_time=0.0)
    if job.warmup is None and not job.approximate:
        attrs["warmup_agreed"] = int(run.at.agreed)
    if until is not None:
        attrs.update(until=repr(until), precision_reached=int(not short and not interrupted))
    # A step that was stopped leaves its state half made.
    found = reports(run.sweeps) if run.restored and not interrupted else []
    reported = {}
    for names, report in zip(per_block(job.assigned, found, attrs), found):
        for key, value in report.items():
            if hasattr(value, "data_vars"):
                outcome.tables[names[key]] = value
            else:
                reported[names[key]] = results.attribute(value)
    attrs.update(reported)
    if run.checkpoint and found and (outcome.tables or run.layout.companions):  # For `read_checkpoint`.
        run.save(reported=reported, tables={name: own.to_dict() for name, own in outcome.tables.items()})
    return outcome


def _settings(layout: Layout) -> dict[str, Any]:
    job = layout.job
    # Reweighting needs each energy's beta, and which energy the sampler varied.
    betas = {name: float(value_of(e.beta)) for name, e in job.model.energies.items() if e.beta.constant}
    varied = [declared.energy for _, declared in layout.companions.values()]
    # It also needs to know which elements belong to independent copies of a field.
    has_copies = any(own.copies for own in job.model.fields.values())
    apart = independent_dims(layout.density, dict.fromkeys([*job.keep, *varied])) if has_copies else {}
    priors = job.model.priors.items()
    angles = [name for name, prior in priors if isinstance(prior.dist.support, Circle) and name in job.keep]
    blocks = [{"variables": names, "sampler": _named(sampler)} for names, sampler in job.assigned]
    if summed := list(job.marginal.draws):
        blocks.append({"variables": summed, "sampler": "summed out"})
    return {
        **({"energy_betas": json.dumps(betas)} if betas else {}),
        **({"varied_energy": varied[0]} if varied else {}),
        **({"independent_dims": json.dumps(apart)} if apart else {}),
        **({"angles": json.dumps(angles)} if angles else {}),
        **({"approximate": 1} if job.approximate else {}),
        "inference_library": "ppl",
        "inference_library_version": results.version("ppl-mcmc"),
        "model": job.model.name,
        "samplers": json.dumps(blocks),
        **results.label_attributes(job.model),
        "seed": job.seed if job.seed < 2**63 else str(job.seed),
        "chains": job.chains,
        "thin": job.thin,
    }


def _named(sampler: Any) -> str:
    """With its settings, but never with an address."""
    return type(sampler).__name__ if repr(sampler) == object.__repr__(sampler) else repr(sampler)


def _result(run: Run, outcome: _Outcome) -> Any:
    job, labels = run.job, run.layout.labels
    groups = results.draw_datasets(run.store, outcome.groups, labels, outcome.attrs)
    if job.save_warmup:
        early = results.read_groups(run.store, job.chains, prefix="warmup_")
        groups |= results.draw_datasets(run.store, early, labels, outcome.attrs, "warmup_")
    if job.average:
        groups["posterior_mean"] = results.mean_dataset(run.layout.averages, review.means_of(run), labels)
    groups |= outcome.tables | input_groups(job.model, review.stored_draws(outcome.groups))
    return results.inference_data(groups, outcome.attrs)
