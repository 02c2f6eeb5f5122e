"""Weighted, censored, imputed and categorical data in every verb, against closed forms."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl

INF, NAN = np.inf, np.nan


def fit(model, sampler=None, **options):
    return ppl.sample(model, sampler, seed=0, cores=1, progress=False, **options)


def assert_mean(draws, exact):
    means = draws.reshape(40, -1).mean(1)  # Batches that are long enough to be independent.
    assert abs(means.mean() - exact) < 4 * stats.sem(means)


@ppl.model
def location(y, **options):
    ppl.likelihood("y", ppl.Normal(ppl.prior("mu", ppl.Normal(0, 1)), 1), y, **options)


def test_weights_give_the_groups_of_the_repeated_data():
    y, weights = np.array([-1.0, 0, 1, 7, NAN]), np.array([20, 50, 30, 0, 2])
    model, long = location(y, weights=weights, missing="omit"), np.repeat(y[:4], weights[:4])
    idata = fit(model)
    assert_mean(idata.posterior["mu"].values, long.sum() / 101)
    for first, second in ((ppl.predict, ppl.log_likelihood), (ppl.log_likelihood, ppl.predict)):
        result = second(model, first(model, idata))
        assert np.array_equal(result.observed_data["y"], long)
        assert result.predictions["y"].shape == (4, 1000, 5)
        # Copies of a row have replicates of their own.
        assert_mean(result.posterior_predictive["y"].values.var(-1, ddof=1), 1)
        plain = ppl.log_likelihood(location(long), idata)
        assert np.allclose(az.loo(result, pointwise=True).pareto_k, az.loo(plain, pointwise=True).pareto_k)
    before = ppl.simulate(model, draws=3, seed=0)
    assert before.prior_predictive["y"].shape == (1, 3, 100) and before.observed_data["y"].shape == (100,)


@pytest.mark.parametrize(
    "dist", [ppl.Poisson([1, 9]), ppl.Categorical([[0.5, 0.5], [0.1, 0.9]]), ppl.Dirichlet([[1, 1], [1, 9]])]
)
def test_each_copy_is_drawn_from_its_own_row(dist):
    data = dist.sample(0)
    model = ppl.model(lambda: ppl.likelihood("y", dist, data, weights=[2, 3]))()
    copies, rows = (
        ppl.simulate(model, draws=2000, seed=0).prior_predictive["y"].values[0],
        dist.sample(1, (2000, 2)),
    )
    assert np.all(stats.ttest_ind(copies, rows[:, [0, 0, 1, 1, 1]]).pvalue > 1e-4)


def test_fractional_weights_are_scored_by_row():
    model = location([0.0, 1], weights=[0.5, 2])
    mode = ppl.optimize(model)
    assert mode.values["mu"] == pytest.approx(2 / 3.5, abs=1e-5)
    with pytest.warns(UserWarning, match="not whole numbers"):
        scores = ppl.log_likelihood(model, mode).log_likelihood["y"].values
    assert np.allclose(scores, stats.norm(mode.values["mu"]).logpdf([0, 1]) * [0.5, 2])


def test_intervals_are_scored_and_completed():
    lower, upper = np.array([0.5, -INF, 1, 2]), np.array([0.5, 0, 2, INF])
    model = location(ppl.between(lower, upper))
    idata = fit(model)
    assert np.array_equal(idata.observed_data["y"], [0.5, NAN, NAN, NAN], equal_nan=True)
    result = ppl.log_likelihood(model, ppl.predict(model, idata))
    for own in (result, ppl.simulate(model, result, draws=5), ppl.simulate(model, draws=5)):
        assert own.observed_data["y"].equals(idata.observed_data["y"])
    assert "fit_observed_data" not in result
    completed, law = result.completed_data["y"].values, stats.norm(idata.posterior["mu"].values[..., None])
    assert (lower <= completed).all() and (completed <= upper).all()
    assert np.array_equal(result.constant_data["y_upper"], upper)
    assert result.posterior_predictive["y"].shape == (4, 1000, 4)
    assert np.allclose(result.log_likelihood["y"][..., 1:], np.log(law.cdf(upper[1:]) - law.cdf(lower[1:])))


@ppl.model
def mediated(x, y, **options):
    x = ppl.likelihood("x", ppl.Normal(ppl.prior("mu", ppl.Normal(0, 1)), 1), x, missing="impute", **options)
    ppl.likelihood("y", ppl.Normal(x, 1), y)


X, Y = np.array([0.5, NAN, 1.0]), np.array([0.0, 3, 1])


def test_a_missing_predictor():
    model = mediated(X, Y)
    idata = fit(model)
    gap = idata.posterior["x_missing"].sel(x_gap=1).values
    assert_mean(
        gap, (0.5 * 3 / 4 + 3) / (3 / 4 + 1)
    )  # Before y, it is Normal with mean 1/2 and variance 4/3.
    result = ppl.log_likelihood(model, ppl.predict(model, idata, seed=0))
    assert np.array_equal(result.predictions["x"][..., 1], gap)
    assert result.log_likelihood["x"].shape == (4, 1000, 2)
    assert np.allclose(result.log_likelihood["y"][..., 1], stats.norm(gap).logpdf(3))
    set_x = ppl.predict(model, idata, given={"x": 10.0}, seed=0)
    assert_mean(set_x.posterior_predictive["y"].values[..., 1], 10)

    held_out = ppl.log_likelihood(mediated([2.0, NAN], [0, 1.0]), idata).log_likelihood["y"][..., 1]
    assert np.allclose(held_out, stats.norm(idata.posterior["mu"], 2**0.5).logpdf(1), atol=1e-3)

    other = mediated([2.0, NAN], None)
    with pytest.raises(ValueError, match=r"gaps of other data.*redraw=\['x_missing'\]"):
        ppl.predict(other, idata)
    new = ppl.predict(other, idata, redraw=["x_missing"], seed=0).posterior_predictive
    assert_mean(new["y"].values[..., 1] - idata.posterior["mu"].values, 0)


def test_a_missing_class_and_a_censored_predictor():
    @ppl.model
    def classes():
        z = ppl.likelihood("z", ppl.Categorical([0.2, 0.8]), [0, NAN, NAN], missing="impute")
        x = ppl.likelihood("x", ppl.Normal(), ppl.between([1, 0], [1, INF]), missing="impute")
        ppl.likelihood("y", ppl.Normal(ppl.constant([0.0, 2])[z], 1), [0, 1, 0.0])
        ppl.derived("total", x.sum())

    posterior = fit(classes()).posterior
    assert_mean(posterior["z_missing"].values[..., 0], 0.8)
    assert_mean(posterior["z_missing"].values[..., 1], 1 / (1 + np.exp(2) / 4))
    assert_mean(posterior["total"].values, 1 + stats.halfnorm.mean())


def test_imputed_values_do_not_go_silently_to_other_numbered_rows():
    numbered = {"dims": {"row": [1, 2, 3]}}
    idata, other = fit(mediated(X, Y, **numbered)), mediated(X + 1, None, **numbered)
    with pytest.raises(ValueError, match="gaps of other data"):
        ppl.predict(other, idata)
    with pytest.warns(UserWarning, match="'x_missing'"):
        ppl.predict(other, idata.posterior)


def test_copies_of_weighted_rows_leave_no_unused_dimension():
    model = location(ppl.between([0, 1, 2], [0, 2, INF]), weights=[2, 0, 3])
    result = ppl.simulate(model, ppl.predict(model, fit(model)), draws=5)
    for group in ("observed_data", "completed_data", "posterior_predictive", "prior_predictive"):
        assert result[group].sizes.keys() - {"chain", "draw"} == {"y_observed"}


def test_held_out_gaps_are_integrated_out_if_the_fit_had_none():
    idata = fit(mediated([0.5, 0, 1], Y))
    scores, mu = ppl.log_likelihood(mediated(X, Y), idata).log_likelihood, idata.posterior["mu"].values
    assert np.allclose(scores["y"][..., 1], stats.norm(mu, 2**0.5).logpdf(Y[1]))
    assert np.allclose(scores["y"][..., 0], stats.norm.logpdf(X[0] - Y[0])) and scores["x"].shape[-1] == 2


STEPS = np.arange(6)
AR_COVARIANCE = 0.8 ** abs(STEPS - STEPS[:, None])


@pytest.mark.parametrize(
    "dist", [ppl.AR([0.8], 0.6, init_dist=ppl.Normal()), ppl.MvNormal(np.zeros(6), cov=AR_COVARIANCE)]
)
def test_imputation_inside_a_series_or_a_vector(dist):
    x = np.array([0.3, NAN, 1, NAN, -0.5, NAN])

    @ppl.model
    def summed():
        ppl.likelihood("total", ppl.Normal(ppl.likelihood("x", dist, x, missing="impute").sum(), 1), 4.0)

    seen = np.vstack([np.eye(6)[::2], np.ones(6)])
    gain = AR_COVARIANCE @ seen.T @ np.linalg.inv(seen @ AR_COVARIANCE @ seen.T + np.diag([0, 0, 0, 1]))
    means, variances = gain @ [*x[::2], 4], np.diag(AR_COVARIANCE - gain @ seen @ AR_COVARIANCE)
    draws = np.moveaxis(fit(summed()).posterior["x_missing"].values, -1, 0)
    for own, mean, variance in zip(draws, means[1::2], variances[1::2]):
        assert_mean(own, mean)
        assert_mean((own - mean) ** 2, variance)


def test_other_weights_or_intervals_do_not_resume(tmp_path):
    def model(weight, upper):
        return location(ppl.between([0, 1], [upper, INF]), weights=[1, weight])

    for draws in (400, 500):
        fit(model(2, 50), draws=draws, checkpoint=tmp_path)
    for changed, what in ((model(3, 50), "weights"), (model(2, 60), "upper ends")):
        with pytest.raises(ValueError, match=what):
            fit(changed, checkpoint=tmp_path)


def test_other_categories_are_refused():
    @ppl.model
    def ratings(frame, by_label=False):
        dims = {"kinds": frame.kind.cat.categories} if by_label else None
        effect = ppl.prior("effect", ppl.Normal(), shape=None if by_label else 2, dims=dims)
        ppl.likelihood("y", ppl.OrderedLogistic(effect[frame.kind.cat.codes], [0]), frame.rating)

    def frame(kinds, order):
        return pd.DataFrame(
            {"kind": pd.Categorical(kinds), "rating": pd.Categorical(["lo"] * 3, order, True)}
        )

    old, subset = frame([*"aba"], ["lo", "hi"]), frame([*"bbb"], ["lo", "hi"])
    mode = ppl.optimize(ratings(old))
    with pytest.raises(ValueError, match=r"categories of 'y' .* code 0 stood for 'lo'"):
        ppl.log_likelihood(ratings(frame([*"aba"], ["hi", "lo"])), mode)
    with pytest.raises(ValueError, match=r"categories of 'kind' .* code 0 stood for 'a'"):
        ppl.predict(ratings(subset), mode)
    scores = ppl.log_likelihood(ratings(subset, True), ppl.optimize(ratings(old, True))).log_likelihood["y"]
    assert np.allclose(scores, ppl.OrderedLogistic(mode.values["effect"][1], [0]).logp(0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["smc", "tempering"])
def test_evidence(sampler):
    def exact(y, cov):
        return stats.multivariate_normal(np.zeros(len(y)), cov).logpdf(y)

    shared = np.array([[1, 0, 1, 0, 0], [0, 1, 0, 0, 1], [1, 0, 2, 0, 0], [0, 0, 0, 2, 0], [0, 1, 0, 0, 2]])
    for model, log_z in (
        (mediated(X, Y), exact([0.5, 1, *Y], 1 + shared)),
        (location([0.0, 1], weights=[2, 1]), exact([0, 0, 1], 1 + np.eye(3))),
        (location(ppl.between([1], [INF])), stats.norm(0, 2**0.5).logsf(1)),
    ):
        attrs = fit(model, sampler).attrs
        assert abs(np.mean(attrs["log_evidence"]) - log_z) < 4 * np.mean(attrs["log_evidence_error"])


@pytest.mark.slow
def test_calibration():
    censored = ppl.between([0, NAN, -INF], [1, NAN, 0])
    for model in (mediated(X, Y), mediated(censored, Y), location([0.0, 1], weights=[5, 1])):
        assert ppl.calibrate(model, runs=60, draws=200, seed=0, cores=1, progress=False).passed
