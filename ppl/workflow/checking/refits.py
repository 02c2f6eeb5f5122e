"""Fitting many models of one form, on threads or on an executor's workers.

Each fit is a `Job`, as in `sample`. Machine code holds no data, so the fits share it.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.engine.sampler import SamplerSpec
from ppl.expressions.graph.node import calls_python
from ppl.modeling.joint import Model
from ppl.native.blas import one_blas_thread
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import Pool, available_cores
from ppl.runner.executors.workers import Workers
from ppl.runner.job import check_executor, checked_count, checked_flag, checked_job, checked_seed
from ppl.runner.progress import Progress
from ppl.runner.sampling import run_job

T = TypeVar("T")


@dataclass(frozen=True)
class Fitter:
    """The settings of `sample` for one fit. `control`, if there is one, can stop it from another thread."""

    sampler: SamplerSpec
    draws: int
    warmup: int | None
    chains: int
    seed: int
    cores: int = 1
    control: Control | None = None

    def fit(self, model: Model) -> tuple[dict[str, Array], list[str]]:
        """The draws (chain, draw, ...) of the latent variables, and what `sample` would warn of."""
        job = checked_job(model, self.sampler, self.chains, self.seed, self.warmup, model.latents)
        groups, faults = run_job(job, self.draws, self.cores, self.stop_if_asked)
        return groups["posterior"], faults

    def stop_if_asked(self) -> None:
        if self.control is not None and self.control.stop:
            raise futures.CancelledError

    def generator(self) -> np.random.Generator:
        """Random numbers for the work after the fit, independent of its chains'."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.chains,)))


def _perform(work: Callable[..., T], label: str, argument: Any, fitter: Fitter, shared: Any) -> T:
    fitter.stop_if_asked()
    try:
        with one_blas_thread():
            return work(fitter, shared, argument)
    except Exception as error:
        error.add_note(f"This happened in {label}.")
        raise


class Refits:
    """The arguments that `calibrate` and `cross_validate` share, checked. `sample` documents them."""

    def __init__(
        self,
        model: Model,
        sampler: SamplerSpec,
        draws: int,
        warmup: int | None,
        chains: int,
        cores: int | None,
        seed: Any,
        progress: bool,
        executor: futures.Executor | None,
    ) -> None:
        check_executor(executor)
        self.seed, self._executor = checked_seed(seed), executor
        self._progress = checked_flag(progress, "progress")
        warmup = None if warmup is None else checked_count(warmup, "warmup", 0)
        self.fitter = Fitter(
            sampler, checked_count(draws, "draws", 40), warmup, checked_count(chains, "chains"), 0
        )
        # Threads that call Python only slow each other down.
        alone = executor is not None or calls_python(model.terms.values())
        self._cores = (
            checked_count(cores, "cores") if cores is not None else 1 if alone else available_cores()
        )

    def run(
        self,
        title: str,
        work: Callable[..., T],
        shared: Any,
        tasks: Mapping[str, Any],
        finished: dict[int, T],
    ) -> None:
        """Call `work(fitter, shared, argument)` for each task's label and argument. `shared` goes to a worker once.

        Each result is put in `finished`, under its task's index. After Ctrl-C, that holds those that were done.
        """
        seeds = np.random.default_rng(self.seed).integers(2**63, size=len(tasks)).tolist()
        labels, control = list(tasks), Control()
        if self._executor is None:
            fitter = replace(self.fitter, cores=max(1, self._cores // len(tasks)), control=control)
        else:
            fitter = replace(self.fitter, cores=self._cores)
        calls = {
            label: functools.partial(_perform, work, label, tasks[label], replace(fitter, seed=seed))
            for label, seed in zip(labels, seeds)
        }

        def perform(index: int) -> None:
            finished[index] = calls[labels[index]](shared)

        def show() -> None:
            progress.show(title, len(finished), len(tasks))

        with closing(Progress(self._progress, 0, "fits")) as progress:
            if self._executor is None:
                with closing(Pool(self._cores)) as pool:
                    pool.map(perform, len(tasks), [control], show)
            else:
                with closing(Workers(self._executor, shared).run(calls, show)) as results:
                    for label, result in results:
                        finished[labels.index(label)] = result
            show()


def warn_of_unhealthy(faults: Mapping[str, list[str]], fits: int) -> None:
    """One warning for all the fits that had any, which are given by their labels."""
    if faults:
        label, messages = next(iter(faults.items()))
        warnings.warn(
            f"{len(faults)} of {fits} fits were unhealthy, and the result's `unhealthy` lists their warnings. "
            f"In {label}: {messages[0]}",
            SamplingWarning,
            stacklevel=3,
        )
