"""Runs that choose their own length: `warmup=None` and `until`."""

import numpy as np
import pytest
from run_models import Walk, assert_same, gamma, ising, line, two_modes

import ppl
from ppl.runner import resources, run

APART = [{"x": -30}, {"x": 30}] * 2


def test_warm_up_ends_after_one_stage_if_the_chains_agree():
    idata = ppl.sample(ising(), "gibbs", seed=1, draws=5, save_warmup=True)
    assert idata.attrs["warmup_agreed"] == 1
    assert idata.attrs["warmup"] == idata.warmup_posterior.sizes["draw"] == 200


def test_warm_up_outlasts_a_slow_approach():
    @ppl.model
    def normal():
        ppl.prior("x", ppl.Normal(0, 2))

    # At about 0.4 an iteration, the farthest chain needs some 3,700 to arrive.
    init = [{"x": x} for x in (-1500, -700, 700, 1500)]
    idata = ppl.sample(normal(), ppl.samplers.RandomWalk(scale=1.0), init=init, seed=1)
    assert idata.attrs["warmup"] > 3700 and idata.attrs["warmup_agreed"] == 1
    assert abs(idata.posterior.x).max() < 12


@pytest.mark.parametrize(
    ("model", "sampler", "init", "cap"),
    [(two_modes(), Walk(), APART, 3 * 100), (ising(0.9), "gibbs", [{"x": -1}, {"x": 1}] * 2, 31 * 200)],
)
def test_chains_that_never_agree_reach_the_cap_and_warn(model, sampler, init, cap):
    """Continuous chains that have settled apart get two stages, and fields all five."""
    with pytest.warns(ppl.SamplingWarning, match=f"did not agree after {cap:,} iterations"):
        idata = ppl.sample(model, sampler, init=init, seed=1, draws=5, keep=[])
    assert (idata.attrs["warmup"], idata.attrs["warmup_agreed"]) == (cap, 0)


def test_what_is_watched_is_bounded_and_independent_of_rounds(monkeypatch, tmp_path, request):
    watched, complaints = [], ppl.runner.review.warnings_of
    monkeypatch.setattr(run, "WATCHED_DRAWS", 16)
    monkeypatch.setattr(
        ppl.runner.review,
        "warnings_of",
        lambda own, groups: watched.append(own.watch) or complaints(own, groups),
    )
    options = dict(sampler="random-walk", warmup=0, draws=200, seed=1, chains=2)
    full = ppl.sample(gamma(2048), **options).posterior.x.values
    ppl.sample(gamma(2048), keep=[], **options)
    request.getfixturevalue("short_rounds")
    ppl.sample(gamma(2048), keep=[], checkpoint=tmp_path, **options)
    for watch in watched[1:]:
        assert np.array_equal(watch[..., :-1], full[:, 15::16, ::3])


def test_until_reaches_its_ess_with_the_draws_of_a_plain_run():
    idata = ppl.sample(line(), "random-walk", seed=3, draws=100, until=ppl.Precision(ess=1500))
    draws = idata.attrs["draws"]
    for name in ("a", "b", "sigma"):
        assert min(ppl.diagnostics.ess(idata.posterior[name], method) for method in ("bulk", "tail")) >= 1500
    assert idata.attrs["precision_reached"] == 1 and ppl.diagnostics.ess(idata.posterior.sigma) < 6000
    assert_same(idata, ppl.sample(line(), "random-walk", seed=3, draws=draws))


def test_until_reaches_its_mcse():
    idata = ppl.sample(gamma(), seed=1, until=ppl.Precision(mcse={"x": 0.005}))
    estimate = ppl.expectation(idata, "x")
    assert 0.002 < ppl.diagnostics.mcse(idata.posterior.x) <= 0.005
    assert abs(estimate.mean - 1.5) < 4 * estimate.mcse


def test_a_loose_mcse_still_waits_for_the_ess_floor():
    idata = ppl.sample(gamma(), "random-walk", seed=1, draws=20, until=ppl.Precision(mcse={"x": 100.0}))
    assert ppl.diagnostics.ess(idata.posterior.x) >= 1000


@ppl.model
def rare():
    x = ppl.prior("x", ppl.Normal(0, 1))
    ppl.derived("far", x > 9)
    ppl.derived("size", abs(x))


def test_a_zero_mcse_never_stops_a_run():
    with pytest.warns(ppl.SamplingWarning, match="max_draws=5000.*far .*constant"):
        idata = ppl.sample(rare(), seed=1, until=ppl.Precision(mcse={"far": 0.1}, max_draws=5000))
    assert idata.posterior.sizes["draw"] == 5000 and idata.attrs["precision_reached"] == 0


def test_latents_must_mix_even_if_they_are_not_kept():
    @ppl.model
    def folded():
        x = ppl.prior("x", ppl.Flat())
        ppl.factor("wells", -((abs(x) - 30) ** 2))
        ppl.derived("size", abs(x))

    until = ppl.Precision(mcse={"size": 0.1}, max_draws=4000)
    with pytest.warns(ppl.SamplingWarning, match="short of its precision: the ESS of x"):
        ppl.sample(
            folded(),
            ppl.samplers.Metropolis(ppl.Normal(0, 1)),
            init=APART,
            warmup=200,
            keep=["size"],
            until=until,
            seed=1,
        )


def test_a_run_that_would_outgrow_memory_returns_what_it_has(monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 4e6)
    with pytest.warns(ppl.SamplingWarning, match="short of its precision.*GB"):
        idata = ppl.sample(gamma(), "random-walk", seed=1, until=ppl.Precision(ess=1e7))
    assert 1000 < idata.posterior.sizes["draw"] < 30_000


@pytest.mark.parametrize(
    "options",
    [{}, {"ess": 0}, {"ess": "400"}, {"mcse": 0.1}, {"mcse": {"a": np.nan}}, {"ess": 9, "max_draws": 0}],
)
def test_bad_precisions(options):
    with pytest.raises((TypeError, ValueError), match=r"ess|mcse|max_draws"):
        ppl.Precision(**options)


@pytest.mark.parametrize(("cheap", "iterations"), [(0, 7 * 200), (1e99, 31 * 200)])
def test_nuts_extends_a_long_warm_up_only_where_that_is_cheap(monkeypatch, cheap, iterations):
    monkeypatch.setattr(run, "agree", lambda draws: False)
    monkeypatch.setattr("ppl.samplers.nuts.sampler.CHEAP_STAGE", cheap)
    with pytest.warns(ppl.SamplingWarning, match="did not agree"):
        assert ppl.sample(gamma(), seed=1, draws=5).attrs["warmup"] == iterations


def test_a_resumed_run_does_not_disperse_its_starts_again(monkeypatch, tmp_path):
    options = dict(seed=1, warmup=10, chains=2, keep=["x"])
    whole = ppl.sample(ising(0.2), "gibbs", draws=10, **options)
    ppl.sample(ising(0.2), "gibbs", draws=5, checkpoint=tmp_path, **options)
    monkeypatch.delattr("ppl.engine.initialize.disperse")
    resumed = ppl.sample(ising(0.2), "gibbs", draws=10, checkpoint=tmp_path, **options)
    assert resumed["posterior"]["x"].equals(whole["posterior"]["x"])
