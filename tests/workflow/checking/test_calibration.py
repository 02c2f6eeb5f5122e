"""`calibrate` passes right models and samplers, and fails wrong ones."""

import multiprocessing
import os
import signal
from concurrent import futures

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.compiler.machine import machine_code

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
QUICK = {"draws": 100, "chains": 1, "warmup": 100, "cores": 1, "seed": 1}


@ppl.model
def location(y=None, noise=ppl.Normal):
    ppl.likelihood("y", noise(ppl.prior("mu", ppl.Normal(0, 1)), 1), y, shape=5, missing="omit")


class Exact(ppl.Sampler):
    """Independent draws of a Gaussian target, with this bias and this factor on the spread."""

    def __init__(self, bias=0.0, spread=1.0):
        self.bias, self.spread = bias, spread

    def init(self, target, position, rng):
        low, middle, high = (target.log_density(np.array([x])) for x in (-1.0, 0.0, 1.0))
        variance = 1 / (2 * middle - low - high)
        return {"position": position, "mean": variance * (high - low) / 2, "sd": variance**0.5}

    def step(self, target, state, rng, tune):
        position = state["mean"] + state["sd"] * rng.normal(self.bias, self.spread, 1)
        return state | {"position": position}, {}


class IgnoresData(ppl.Sampler):
    def step(self, target, state, rng, tune):
        return {"position": rng.normal(size=1)}, {}


class DrawsTooWide(ppl.Normal):
    def draw(self, rng, shape):
        return self.mu + 2 * (super().draw(rng, shape) - self.mu)


def with_sampler(sampler, runs=100, **options):
    return ppl.calibrate(location(), runs=runs, sampler=sampler, **QUICK | {"warmup": 0} | options)


def test_a_right_sampler_passes_and_a_biased_one_fails():
    right, biased = with_sampler(Exact()), with_sampler(Exact(bias=1.0))
    assert right.passed and "passed in 100 runs" in str(right)
    assert "mu" in biased.failed and "FAILED" in str(biased)
    # The rank is that of a standard normal value among draws whose mean is 1.
    assert abs(biased.ranks["mu"].mean() - stats.norm.cdf(-(0.5**0.5))) < 4 * 0.3 / 10
    for result in (right, biased):
        red = [ax.lines[0].get_color() == "C3" for ax in ppl.plots.calibration(result)]
        assert red == [name in result.failed for name in result.p_values]


def test_only_the_log_likelihood_shows_a_sampler_that_ignores_the_data():
    assert with_sampler(IgnoresData(), 40).failed == ["log_likelihood"]


def test_draws_that_disagree_with_the_density_fail():
    assert not ppl.calibrate(location(noise=DrawsTooWide), runs=80, **QUICK).passed


def test_ties_gaps_and_labels_pass_and_the_code_is_shared():
    @ppl.model
    def switches(y):
        on = ppl.prior("on", ppl.Bernoulli(0.1), dims={"site": ["p", "q", "r"]})
        ppl.likelihood("y", ppl.Poisson(1 + 3 * on), y, missing="omit")

    before = machine_code.cache_info().misses
    result = ppl.calibrate(switches([1, np.nan, 2]), runs=60, **QUICK)
    assert result.passed and list(result.ranks["on"]["site"]) == ["p", "q", "r"]
    assert machine_code.cache_info().misses - before < 30


def test_unhealthy_fits_are_reported_once():
    with pytest.warns(ppl.SamplingWarning, match="3 of 3 fits were unhealthy") as heard:
        result = ppl.calibrate(location(), runs=3, **QUICK | {"draws": 40})
    assert len(heard) == 1 and "ESS" in result.unhealthy[2][-1]


def test_cores_and_executors_change_nothing():
    alone = ppl.calibrate(location(), runs=5, **QUICK).ranks
    assert alone.equals(ppl.calibrate(location(), runs=5, **QUICK | {"cores": 3}).ranks)
    with futures.ThreadPoolExecutor(2) as pool:
        assert alone.equals(ppl.calibrate(location(), runs=5, executor=pool, **QUICK).ranks)


def test_ctrl_c_returns_the_runs_so_far():
    starts = []

    class Interrupts(Exact):
        def init(self, target, position, rng):
            starts.append(position)
            if len(starts) == 4:
                signal.raise_signal(signal.SIGINT) if os.name == "nt" else os.kill(os.getpid(), signal.SIGINT)
            return super().init(target, position, rng)

    with pytest.warns(ppl.SamplingWarning, match="interrupted"):
        part = with_sampler(Interrupts(), 1000)
    assert 3 <= part.ranks.sizes["run"] <= len(starts) < 100


def test_what_cannot_be_calibrated_is_refused():
    with pytest.raises(ValueError, match=r"calibrate cannot draw 'x'\. Flat is improper"):
        ppl.calibrate(ppl.model(lambda: ppl.prior("x", ppl.Flat()))())
    with pytest.raises(ValueError, match="alpha must be"):
        ppl.calibrate(location(), alpha=5)
    with pytest.raises(ValueError, match="runs must be at least 1"):
        ppl.calibrate(location(), runs=0)


@pytest.mark.slow
def test_a_process_pool_changes_nothing():
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = ppl.calibrate(location(), runs=4, executor=pool, **QUICK)
    assert remote.ranks.equals(ppl.calibrate(location(), runs=4, **QUICK).ranks)


@pytest.mark.slow
def test_a_sampler_that_is_too_narrow_fails():
    assert "mu" in with_sampler(Exact(spread=0.5), 200).failed


@pytest.mark.slow
def test_thinning_passes_a_right_sampler_that_mixes_slowly():
    @ppl.model
    def many():
        ppl.likelihood("y", ppl.Normal(ppl.prior("x", ppl.Normal(), shape=20), 1), None)

    result = ppl.calibrate(many(), sampler="random-walk", seed=1, cores=1)
    ends = (abs(result.ranks["x"].values - 0.5) > 0.48).mean()
    assert result.passed and abs(ends - 0.04) < 4 * np.sqrt(0.04 / 4000)


@pytest.mark.slow
def test_a_multilevel_model_and_a_field_pass():
    @ppl.model
    def multilevel():
        effect = ppl.prior(
            "effect",
            ppl.Normal(ppl.prior("mu", ppl.Normal()), ppl.prior("tau", ppl.LogNormal(0, 0.3))),
            shape=30,
        )
        ppl.likelihood("y", ppl.Poisson(np.exp(effect.repeat(4))), None)

    @ppl.model
    def image():
        u, v = (x := ppl.field("x", ppl.Lattice((4, 4), periodic=True))).pairs()
        ppl.energy("E", -(u * v).sum(), beta=0.3)
        ppl.likelihood("y", ppl.Normal(x, 1), None)

    for model in (multilevel(), image()):
        assert ppl.calibrate(model, runs=100, seed=1, cores=1).passed
