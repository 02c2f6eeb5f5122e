"""The arguments of `sample` and its result."""

import gc
import io
import json
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from run_models import Tripwire, Walk, X, Y, assert_same, gamma, groups, ising, line, two_modes

import ppl
from ppl.compiler.machine import machine_code
from ppl.runner import progress, resources
from ppl.runner.executors import threads


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"draws": 0}, ValueError, "draws must be at least 1"),
        ({"draws": 1e4}, TypeError, "Write 10_000"),
        ({"draws": 2**40, "thin": 2**40}, ValueError, "draws . thin"),
        ({"chains": True}, TypeError, "chains must be a whole number"),
        ({"cores": 0}, ValueError, "cores must be at least 1"),
        ({"warmup": -1}, ValueError, "warmup must be at least 0"),
        ({"thin": 0}, ValueError, "thin"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": [1, 2, 3, 4]}, TypeError, "all the chains"),
        ({"init": [{}, {}]}, ValueError, "2 entries for 4 chains"),
        ({"init": "map"}, TypeError, "init must be a dict"),
        ({"init": [{}, {}, {"sgima": 1}, {}]}, ValueError, r"init\[2\].*Did you mean 'sigma'"),
        ({"init": {"sigma": -5}}, ValueError, "'sigma' the value -5"),
        ({"keep": ["y"]}, ValueError, "keep names 'y', which is a likelihood"),
        ({"keep": {"a": 0}}, ValueError, r"keep\['a'\]"),
        ({"keep": 3}, TypeError, "names of variables"),
        ({"average": {"a": 2}}, TypeError, "list of names"),
        ({"save_warmup": "yes"}, TypeError, "True or False"),
        ({"until": 400}, TypeError, "ppl.Precision"),
        ({"until": ppl.Precision(mcse={"b": 0.1}), "keep": ["a"]}, ValueError, "not kept"),
        ({"executor": 4}, TypeError, "Executor"),
        ({"checkpoint": True}, TypeError, "path of a folder"),
        ({"draws": 10**13}, MemoryError, "thin=.*keep="),
        ({"warmup": 10**13, "save_warmup": True}, MemoryError, "save_warmup"),
        ({"chains": 10**10, "draws": 1}, MemoryError, "chains"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        ppl.sample(line(), **options)


def test_what_is_not_a_model_to_sample():
    @ppl.model
    def fixed():
        ppl.likelihood("y", ppl.Normal(0, 1), 0.5)

    @ppl.model
    def impossible():
        a = ppl.prior("a", ppl.Normal(0, 1))
        ppl.likelihood("y", ppl.Uniform(a, a + 1), [0.0, 3.0])

    with pytest.raises(TypeError, match=r"ppl.sample\(line\(...\)\)"):
        ppl.sample(line)
    with pytest.raises(ValueError, match="no latent variable"):
        ppl.sample(fixed())
    with pytest.raises(ValueError, match=r"likelihood 'y' is -inf at row .*depends on 'a'"):
        ppl.sample(impossible(), Walk())


def test_averages_count_against_memory(monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 1e6)
    with pytest.raises(MemoryError, match="the average of 'x'"):
        ppl.sample(ising(n=128), average="x", draws=1)


@pytest.mark.parametrize(("model", "sampler"), [(line, "nuts"), (gamma, Walk()), (ising, None)])
def test_draws_depend_on_the_seed_alone(model, sampler, monkeypatch):
    first = ppl.sample(model(), sampler, seed=11, chains=3, cores=1, draws=60)
    monkeypatch.setattr(threads, "TICK", 1e-4)  # So that chains are paused, and change threads.
    assert_same(first, ppl.sample(model(), sampler, seed=11, chains=3, cores=2, draws=60))
    longer = ppl.sample(model(), sampler, seed=11, chains=3, draws=90, keep=[])
    assert np.array_equal(longer.sample_stats.lp[:, :60], first.sample_stats.lp)
    other = ppl.sample(model(), sampler, seed=12, chains=3, draws=60)
    assert len(np.unique(np.vstack([first.sample_stats.lp, other.sample_stats.lp]), axis=0)) == 6


def test_a_fresh_seed_is_recorded():
    first = ppl.sample(line(), draws=20)
    assert_same(first, ppl.sample(line(), draws=20, seed=first.attrs["seed"]))
    assert first.attrs["seed"] != ppl.sample(line(), draws=20).attrs["seed"]


@pytest.mark.parametrize("values", [(-1, 1), (0, 1), (3, -2, 1), (0, 20, 300), (0.5, 1.5)])
def test_thinning_and_averages_are_those_of_the_full_run(values):
    model, options = ising(1e-5, values=values), dict(seed=1, warmup=20, chains=2)
    full = ppl.sample(model, "gibbs", draws=120, **options).posterior
    assert set(np.unique(full.x)) == set(values)
    assert np.allclose(full.m, full.x.mean(["x_dim_0", "x_dim_1"]))
    keep = {"H": 2, "x": 5}
    part = ppl.sample(model, "gibbs", draws=40, thin=3, keep=keep, average=["x", "m"], **options)
    assert np.array_equal(part.posterior.H, full.H[:, 5::6])
    assert np.array_equal(part.posterior_every_5.x, full.x[:, 14::15])
    assert part.posterior_every_5.draw.values.tolist() == list(range(4, 40, 5))
    assert np.allclose(part.posterior_mean.m, full.m[:, 2::3].mean("draw"))
    shares = (full.x[:, 2::3] == values[1]).mean("draw")
    assert np.allclose(part.posterior_mean.x.sel(x_value=values[1]), shares)


def test_warm_up_is_kept_apart_and_tuning_ends_with_it():
    idata = ppl.sample(gamma(), Walk(), warmup=30, draws=70, seed=1, save_warmup=True)
    assert idata.posterior.x.shape == (4, 70) and idata.warmup_posterior.x.shape == (4, 30)
    assert len(np.unique(idata.sample_stats.step)) == 1 < len(np.unique(idata.warmup_sample_stats.step))


@pytest.mark.parametrize("sampler", ["nuts", {"a": Walk(), "sigma": Walk()}])
def test_values_and_log_density_are_those_of_each_draw(sampler):
    model = line()
    idata = ppl.sample(model, sampler, draws=5, warmup=20, seed=2)
    posterior = idata.posterior
    assert posterior.steep.dtype == int and np.array_equal(posterior.steep, posterior.a > 1.5)
    assert np.allclose(posterior.ends.sel(end="right"), posterior.b + 2 * posterior.a)
    for at in np.ndindex(4, 5):
        values = {name: posterior[name].values[at] for name in model.latents}
        assert idata.sample_stats.lp.values[at] == pytest.approx(model.log_density(values), rel=1e-10)


def test_arviz_summarises_plots_and_stores_the_result(tmp_path):
    import arviz as az
    import matplotlib.pyplot as plt

    class Talkative(Walk):
        def report(self, targets, states):
            odd = {"flag": True, "none": None, "table": {"k": np.ones(2)}, "huge": 2**80, "words": ["a", "b"]}
            return odd | {"seed": 0.5, "flags": np.array([True, False]), "matrix": np.eye(2)}

    idata = ppl.sample(line(), {"b": Talkative()}, draws=50, warmup=50, seed=2**100, average="a", keep=None)
    assert idata.attrs["seed"] == str(2**100) and idata.attrs["b_seed"] == 0.5
    assert [block["variables"] for block in json.loads(idata.attrs["samplers"])] == [["b"], ["a", "sigma"]]
    assert "ends[left]" in az.summary(idata, var_names=["b", "ends"]).index
    az.plot_trace(idata, var_names=["b"])
    plt.close("all")
    idata.to_netcdf(str(tmp_path / "run.nc"))
    loaded = az.from_netcdf(str(tmp_path / "run.nc"))
    assert_same(idata, loaded)
    assert loaded.posterior.attrs["warmup"] == 50 and loaded.sample_stats.diverging.dtype == bool
    assert np.array_equal(loaded.observed_data.y, Y)


@pytest.mark.parametrize("keep", [None, [], {"x": 7}])
def test_poor_mixing_is_reported_whatever_is_kept(keep):
    with pytest.warns(ppl.SamplingWarning, match="R-hat is high for x"):
        ppl.sample(two_modes(), "random-walk", init=[{"x": -30}, {"x": 30}] * 2, warmup=0, keep=keep, seed=1)


def test_a_field_alone_is_judged_by_its_summaries():
    init = [{"x": -1}, {"x": 1}] * 2
    with pytest.warns(ppl.SamplingWarning, match=r"R-hat is high for .*\bm \("):
        ppl.sample(ising(0.7), "gibbs", init=init, warmup=10, draws=200, keep=["x"], seed=1)


def test_healthy_runs_are_silent(capfd):
    ppl.sample(line(), draws=10), ppl.sample(ising(), draws=10)  # Compiling is announced.
    capfd.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model, keep in ((line(), None), (line(), ["b"]), (ising(), ["x"]), (ising(), [])):
            ppl.sample(model, keep=keep, seed=1, progress=False)
    assert capfd.readouterr() == ("", "")


def test_an_error_in_a_step_is_raised():
    Tripwire.countdown, Tripwire.action = 150, lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ppl.sample(gamma(), Tripwire(), cores=2)


def test_python_steps_get_one_thread_and_blas_one_too():
    seen = set()

    class Spy(Walk):
        def step(self, target, state, rng, tune):
            seen.add((threading.get_ident(), *{library.num_threads for library in blas.lib_controllers}))
            return super().step(target, state, rng, tune)

    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        before = blas.info()
        ppl.sample(gamma(), Spy(), warmup=0, draws=200)
        assert len(seen) == 1 and seen.pop()[1:] == (1,)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda draws: ppl.sample(gamma(), Spy(), warmup=0, draws=draws), [20, 200, 60]))
        assert {entry[1:] for entry in seen} == {(1,)} and blas.info() == before


def test_threads_may_sample_one_model_at_once():
    model = line(X, Y + 0.123)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: ppl.sample(model, seed=seed, draws=200), range(8)))
    for seed, idata in enumerate(together):
        assert_same(idata, ppl.sample(model, seed=seed, draws=200))


@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_data_sets_neither_recompile_nor_grow(count):
    rng = np.random.default_rng(1)

    def fit(times):
        for _ in range(times):
            x = rng.normal(size=rng.integers(40, 60))
            ppl.sample(line(x, x + rng.normal(size=len(x))), draws=20, warmup=20, chains=1)
        gc.collect()
        return machine_code.cache_info().misses, threading.active_count(), tracemalloc.get_traced_memory()[0]

    fit(5)
    tracemalloc.start()
    try:
        before, middle, after = fit(5), fit(count // 2), fit(count // 2)
    finally:
        tracemalloc.stop()
    # A leak would show in both halves. A table that older objects fill may be resized in one.
    assert after[:2] == before[:2] and min(middle[2] - before[2], after[2] - middle[2]) < 150_000


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("name", "kind"), [("stderr", Terminal), ("stdout", Cell), ("stderr", io.StringIO)])
def test_progress_suits_its_stream(name, kind, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(sys, name, stream := kind())
    ppl.sample(gamma(), Walk(0.001), warmup=20, draws=20, progress=False)
    assert stream.getvalue() == ""
    ppl.sample(gamma(), Walk(0.001), warmup=20, draws=20)
    text = stream.getvalue()
    assert "Sampling: 100%" in text and "160/160" in text and text.endswith("\n")
    assert ("\r" not in text and text.count("\n") < 12) if kind is io.StringIO else text.count("\n") == 1


def test_nothing_kept_leaves_the_statistics():
    assert set(groups(ppl.sample(gamma(), keep=[], draws=10))) == {"sample_stats"}


def test_failed_solves_are_counted_for_each_draw():
    @ppl.model
    def explosive():
        rate = ppl.prior("rate", ppl.Normal(0, 1))
        y = ppl.odeint(lambda t, y: rate * y**2, 1.0, [0.0, 1.0], max_steps=200)  # Infinite at t = 1 / rate.
        ppl.likelihood("y", ppl.Normal(y[1], 50), 2.0)

    idata = ppl.sample(explosive(), ppl.samplers.RandomWalk(scale=2.0), warmup=100, draws=200, seed=1)
    failed, accepted = idata.sample_stats.failed_solves.values, idata.sample_stats.accepted.values
    assert set(np.unique(failed)) == {0, 1} and not (failed & accepted).any()


def test_a_model_that_calls_python_gets_one_thread():
    seen = set()
    spy = ppl.external(lambda x: seen.add(threading.get_ident()) or -x * x)
    ppl.sample(ppl.model(lambda: ppl.factor("f", spy(ppl.prior("x", ppl.Flat()))))(), draws=300, warmup=0)
    assert len(seen - {threading.get_ident()}) == 1
