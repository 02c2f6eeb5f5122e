"""A run that cannot fit is refused early, and one that has ended leaves nothing behind."""

import gc
import threading
import tracemalloc
import weakref
from concurrent import futures
from types import SimpleNamespace

import numpy as np
import pytest
from run_models import Walk, gamma, ising, line

import ppl
from ppl.engine.assignment import assign
from ppl.runner import resources


def test_chains_that_cannot_fit_are_refused_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 32e9)
    tracemalloc.start()
    with pytest.raises(MemoryError, match=r"mostly for the chains themselves.*fewer chains"):
        ppl.sample(ising(n=40_000), keep=["H"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8


@pytest.mark.parametrize("sampler", ["smc", ppl.samplers.Tempering(rungs=100)])
def test_particles_and_rungs_are_counted(sampler, monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 2e8)
    with pytest.raises(MemoryError, match="the chains themselves"):
        ppl.sample(ising(n=256), sampler, keep=["H"])


@pytest.mark.parametrize("model", [lambda: ising(n=512), lambda: gamma(30_000)])
def test_the_estimate_of_a_chain_is_within_a_factor_of_two(model):
    model, peaks = model(), []
    for chains in (1, 1, 3):
        tracemalloc.start()
        ppl.sample(model, draws=1, warmup=30, chains=chains, keep=[], cores=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    job = SimpleNamespace(model=model, assigned=assign(model, None))
    assert 0.5 < resources.chain_bytes(job, False) / ((peaks[2] - peaks[1]) / 2) < 2


@pytest.mark.parametrize("sampler", [None, "slice", "tempering", ppl.samplers.SMC(particles=50), Walk()])
def test_data_are_freed_with_the_model_without_the_collector(sampler, tmp_path):
    gc.disable()
    try:
        model = line(*np.random.default_rng().normal(size=(2, 50)))
        data = weakref.ref(model.observed["y"])
        ppl.sample(model, sampler, draws=10, warmup=30, chains=2, checkpoint=tmp_path)
        del model
        assert data() is None
    finally:
        gc.enable()


def test_an_executor_that_is_shut_down_gives_an_error():
    release = threading.Event()
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait, 60)
        submit, tasks = pool.submit, []

        def submit_and_shut_down(*args):
            tasks.append(submit(*args))
            if len(tasks) == 2:
                pool.shutdown(wait=False, cancel_futures=True)
                release.set()
            return tasks[-1]

        pool.submit = submit_and_shut_down
        with pytest.raises(RuntimeError, match="cancelled a task"):
            ppl.sample(gamma(), chains=2, executor=pool)
