"""Pathfinder, as an approximate fit and as the start of NUTS."""

import warnings

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import SamplingWarning, mcse
from ppl.samplers import Pathfinder, Tempering
from ppl.samplers.importance import pareto_smoothed
from ppl.samplers.nuts import start

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 25)) @ RNG.normal(size=(25, 25)) * np.geomspace(0.01, 100, 25)
Y = X[:, 0] + RNG.normal(size=200)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(25))
MEAN = COVARIANCE @ X.T @ Y


@ppl.model
def regression(x, y=None):
    ppl.likelihood("y", ppl.Normal(x @ ppl.prior("beta", ppl.Normal(0, 1), shape=25), 1), y)


@ppl.model
def constrained():
    ppl.likelihood("counts", ppl.Poisson(ppl.prior("rate", ppl.Gamma(2, 1))), [3, 5, 4, 6, 2])
    ppl.likelihood("votes", ppl.Multinomial(60, ppl.prior("p", ppl.Dirichlet([1, 1, 1]))), [30, 20, 10])


@ppl.model
def wells():
    x = ppl.prior("x", ppl.Flat())
    ppl.factor("wells", np.logaddexp(-50 * (x - 1) ** 2, -50 * (x + 1) ** 2))


@pytest.fixture
def always_start(monkeypatch):
    monkeypatch.setattr(start, "LEAST_COST", 0)
    monkeypatch.setattr(start, "LEAST_COST_AN_ELEMENT", 0)


def fit(model, sampler="pathfinder", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", SamplingWarning)
        return ppl.sample(model, sampler, seed=1, **options)


def error_of_a_mean(idata):
    """In standard deviations. Resampling adds to the error of the proposals."""
    return np.sqrt(1 / idata.attrs["effective_proposals"] + 1 / 4000)


def test_it_is_exact_for_an_ill_conditioned_gaussian():
    idata = fit(regression(X, Y))
    assert idata.attrs["approximate"] == idata["posterior"].attrs["approximate"] == 1
    assert idata.attrs["effective_proposals"] > 0.9 * idata.attrs["proposals"]
    white = (idata["posterior"]["beta"].values - MEAN) @ np.linalg.cholesky(np.linalg.inv(COVARIANCE))
    assert np.abs(white.mean((0, 1))).max() < 4.5 * error_of_a_mean(idata)
    assert np.abs(white.var((0, 1)) - 1).max() < 4.5 * 2**0.5 * error_of_a_mean(idata)


def test_constrained_variables_and_the_other_verbs():
    model = constrained()
    idata = fit(model)
    for draws, truth in (
        (idata["posterior"]["rate"], stats.gamma(22, scale=1 / 6)),
        (idata["posterior"]["p"][..., 2], stats.beta(11, 52)),
    ):
        assert abs(draws.mean() - truth.mean()) < 4 * truth.std() * error_of_a_mean(idata)
    assert ppl.predict(model, idata, seed=1)["posterior_predictive"]["counts"].shape == (4, 1000, 5)
    logs = ppl.log_likelihood(model, idata)["log_likelihood"]["counts"].values
    np.testing.assert_allclose(logs[..., 0], stats.poisson.logpmf(3, idata["posterior"]["rate"]))


def test_a_poor_fit_warns():
    @ppl.model
    def heavy():
        ppl.prior("x", ppl.Cauchy(0, 1), shape=30)

    with pytest.warns(SamplingWarning, match="approximation is poor"):
        assert ppl.sample(heavy(), "pathfinder", seed=1).attrs["pareto_k"] > 0.7


def test_paths_that_end_apart_warn():
    with pytest.warns(SamplingWarning, match="different places"):
        x = ppl.sample(wells(), "pathfinder", init=[{"x": -1.2}, {"x": 1.2}], chains=2, seed=1)["posterior"][
            "x"
        ]
    assert abs((x > 0).mean() - 0.5) < 4 * 0.5 / np.sqrt(1000)


def test_the_draws_depend_on_the_seed_alone(tmp_path):
    model, sampler = constrained(), Pathfinder(proposals=200)
    fit(model, sampler, draws=10, checkpoint=tmp_path)
    one, two = (
        fit(model, sampler, draws=30, **options) for options in ({"cores": 1}, {"checkpoint": tmp_path})
    )
    np.testing.assert_array_equal(one["posterior"]["p"], two["posterior"]["p"])
    assert np.isin(fit(model, sampler, warmup=0)["posterior"]["rate"], one["posterior"]["rate"]).any()


def test_what_it_cannot_do():
    @ppl.model
    def count():
        ppl.likelihood(
            "y", ppl.Binomial(ppl.prior("n", ppl.Poisson(500)), ppl.prior("p", ppl.Beta(2, 2))), 250
        )

    for model, sampler in (
        (count(), "pathfinder"),
        (constrained(), {"p": "pathfinder"}),
        (constrained(), Tempering("pathfinder")),
    ):
        with pytest.raises(ValueError, match="Pathfinder fits the whole of one posterior"):
            fit(model, sampler)
    with pytest.raises(ValueError, match="until= needs an exact sampler"):
        fit(constrained(), until=ppl.Precision(ess=100))


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k(k):
    ratios = stats.genpareto(k).rvs(100_000, random_state=1)
    assert abs(pareto_smoothed(np.log(ratios))[1] - k) < 4 * (1 + k) / np.sqrt(3 * np.sqrt(ratios.size))


def test_nuts_starts_in_the_posterior_with_its_metric(always_start):
    idata = fit(regression(X, Y), None, save_warmup=True)
    root = np.linalg.cholesky(np.linalg.inv(COVARIANCE))
    early, kept = (
        (((idata[group]["beta"].values - MEAN) @ root) ** 2).sum(-1)
        for group in ("warmup_posterior", "posterior")
    )
    assert early.max() < stats.chi2(25).isf(1e-7) and idata["warmup_sample_stats"]["n_steps"].mean() < 4
    assert abs(kept.mean() - 25) < 4 * mcse(kept)


def test_each_chain_has_a_path_of_its_own(always_start):
    with pytest.warns(SamplingWarning, match="2 separate modes"):
        idata = ppl.sample(wells(), chains=16, draws=200, seed=1, save_warmup=True)
    assert 0 < (idata["warmup_posterior"]["x"][:, 0] > 0).sum() < 16
