import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ppl
from ppl.runner.results import inference_data

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")


def near(draws, truth):
    draws = np.ravel(draws)
    return abs(draws.mean() - truth) < 4.5 * draws.std() / np.sqrt(draws.size)


def result(coords=None, **variables):
    """A posterior of 2 chains of 2,000 draws, made by hand. A value is (dimensions, elements)."""
    arrays = {
        name: (("chain", "draw", *dims), np.broadcast_to(value, (2, 2000, *np.shape(value))))
        for name, (dims, value) in variables.items()
    }
    leading = {"chain": [0, 1], "draw": np.arange(2000)}
    return inference_data({"posterior": xr.Dataset(arrays, leading | (coords or {}))}, {})


@ppl.model
def line(x, y=None, **options):
    a = ppl.prior("a", ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.Gamma(3, 2))
    mean = ppl.derived("mean", a * x)
    ppl.likelihood("y", ppl.Normal(mean, sigma), y, **options)


X = np.linspace(-1, 2, 12)
Y = 1.5 * X + np.random.default_rng(0).normal(size=12)


@pytest.fixture(scope="module")
def fit():
    return ppl.sample(line(X, Y), seed=1, draws=500)


@ppl.model
def groups(labels, rows, y=None):
    mu = ppl.prior("mu", ppl.Normal(0, 5))
    effect = ppl.prior("effect", ppl.Normal(mu, 2), dims={"group": labels})
    ppl.likelihood("y", ppl.Normal(effect.sel(group=rows), 0.5), y)


GROUPS = result({"group": ["p", "q", "r"]}, mu=((), 7.0), effect=(["group"], [10.0, 20.0, 30.0]))


def test_simulate_follows_the_hierarchy():
    @ppl.model
    def model():
        rate = ppl.prior("rate", ppl.Gamma(3, 2))
        y = ppl.likelihood("y", ppl.Poisson(rate), [0, 1, 2])
        ppl.derived("twice", 2 * rate)
        ppl.derived("total", y.sum())

    drawn = ppl.simulate(model(), draws=40_000, seed=1)
    prior, data = drawn["prior"], drawn["prior_predictive"]
    assert set(prior.data_vars) == {"rate", "twice"} and set(data.data_vars) == {"y", "total"}
    assert data["y"].dtype == np.int64 and np.array_equal(data["y"].values.sum(-1), data["total"])
    assert near(prior["rate"], 1.5) and near(data["y"][..., 0] == 0, (2 / 3) ** 3)
    assert near((data["y"][..., 0] - 1.5) * (data["y"][..., 1] - 1.5), 0.75)


def test_given_fixes_variables_and_a_seed_fixes_draws():
    drawn = ppl.simulate(line(X), draws=30_000, given={"a": 2, "sigma": 0.5}, seed=2)
    y = drawn["prior_predictive"]["y"].values[0]
    assert (drawn["prior"]["a"] == 2).all() and near(y[:, -1], 4) and near((y - 2 * X) ** 2, 0.25)
    assert len(np.unique(y[:, 0])) == len(y)
    shorter = ppl.simulate(line(X), draws=20_000, given={"a": 2, "sigma": 0.5}, seed=2)
    assert np.array_equal(shorter["prior_predictive"]["y"][0], y[:20_000])


def test_ordered_draws_are_sorted():
    model = ppl.model(lambda: ppl.prior("x", ppl.Ordered(ppl.Normal(0, 1)), shape=2))()
    x = ppl.simulate(model, draws=20_000, seed=3)["prior"]["x"].values[0]
    assert (x[:, 0] < x[:, 1]).all() and near(x[:, 0], -0.5641895835) and near(x[:, 1], 0.5641895835)


def test_simulate_refuses_what_it_would_get_wrong():
    @ppl.model
    def model(dist, forbid=False):
        x = ppl.prior("x", dist)
        if forbid:
            ppl.factor("positive", np.where(x < 0, -np.inf, 0))
        ppl.likelihood("y", ppl.Normal(0, x), None)

    for arguments, options, message in [
        ((ppl.Normal(0, 1), True), {}, "factor 'positive'"),
        ((ppl.HalfFlat(),), {}, "'x'.*improper.*given="),
        ((ppl.Normal(0, 1),), {}, "'y'.*invalid"),
        ((ppl.Gamma(2, 2),), {"given": {"x": -1}}, "must be"),
        ((ppl.Gamma(2, 2),), {"given": {"z": 1}}, "not in the model"),
        ((ppl.Gamma(2, 2),), {"draws": 0}, "draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.simulate(model(*arguments), **{"draws": 50, "seed": 1} | options)
    assert "prior_predictive" in ppl.simulate(model(ppl.Normal(0, 1), True), draws=5, given={"x": 2})


def test_counts_past_int64_stay_floats():
    model = ppl.model(lambda: ppl.prior("k", ppl.Poisson(1e25)))()
    assert np.allclose(ppl.simulate(model, draws=5, seed=1)["prior"]["k"], 1e25)


def test_predict_never_redraws_a_fitted_variable():
    @ppl.model
    def model(y, rows=None):
        ppl.likelihood("y", ppl.Normal(ppl.prior("m", ppl.Normal(0, 10)), 1), y, shape=rows)

    predicted = ppl.predict(model(None, 5), ppl.sample(model([19, 20, 21]), seed=1, draws=4000), seed=2)
    for g, truth in [
        (lambda d: d.y, 19.93355481728),
        (lambda d: (d.y - 19.93355481728) ** 2, 1.154220911967**2),
    ]:
        found = ppl.expectation(predicted, g, group="posterior_predictive")
        assert found.mean.shape == (5,) and (abs(found.mean - truth) < 4.5 * found.mcse).all()


def test_predict_adds_a_group_and_derived_quantities_at_new_inputs(fit):
    same, new = ppl.predict(line(X, Y), fit, seed=1), ppl.predict(line(X + 5), fit, seed=1)
    assert set(same) == {*fit, "posterior_predictive"} and "posterior_predictive" not in fit
    assert list(same["posterior_predictive"].data_vars) == ["y"] and same.attrs == fit.attrs
    mean = fit["posterior"]["a"].values[..., None] * (X + 5)
    assert np.allclose(new["posterior_predictive"]["mean"], mean)
    assert near(((new["posterior_predictive"]["y"] - mean) / fit["posterior"]["sigma"]) ** 2, 1)


def test_a_variable_that_was_not_kept_is_an_error_and_thinning_lines_up():
    dropped = ppl.sample(line(X, Y), seed=1, draws=40, keep=["a"])
    thinned = ppl.sample(line(X, Y), seed=1, draws=40, keep={"a": 2, "sigma": 3})
    for verb in (ppl.predict, ppl.log_likelihood):
        with pytest.raises(ValueError, match=r"'sigma'.*keep="):
            verb(line(X, Y), dropped)
    whole = ppl.log_likelihood(line(X, Y), ppl.sample(line(X, Y), seed=1, draws=40))["log_likelihood"]["y"]
    assert np.allclose(ppl.log_likelihood(line(X, Y), thinned)["log_likelihood"]["y"], whole[:, 5::6])


def test_known_groups_reuse_their_draws_and_new_ones_are_drawn():
    group = ppl.predict(groups(["r", "new", "p"], ["p", "r", "new", "new"]), GROUPS, seed=1)[
        "posterior_predictive"
    ]
    y, effect = group["y"].values, group["effect"]
    assert (effect.sel(group=["p", "r"]) == [10, 30]).all()
    assert near(y[..., 0], 10) and near(y[..., 1], 30) and near(y[..., 2], 7)
    assert near((y[..., 2] - 7) * (y[..., 3] - 7), 4)


def test_predict_refuses_what_it_cannot_line_up():
    @ppl.model
    def model(dist, forbid=False, **axes):
        mu = ppl.prior("mu", ppl.Normal(0, 5))
        effect = ppl.prior("effect", dist, **axes)
        if forbid:
            ppl.factor("centred", -(effect.sum() ** 2))
        ppl.likelihood("y", ppl.Normal(mu + effect, 1), None)

    more = {"group": ["p", "q", "r", "s"]}
    for built, message in [
        (model(ppl.Normal(), dims={"group": 4}), "length 3.*now has 4"),
        (model(ppl.Normal(), shape=3), "dimensions"),
        (model(ppl.Normal(), dims={"group": [0, 1, 2]}), "text.*numbers"),
        (model(ppl.Dirichlet(np.ones(4)), dims=more), "not independent"),
        (model(ppl.Normal(), True, dims=more), "factor 'centred'"),
        (line(X), "not in the result"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.predict(built, GROUPS)


def test_a_new_latent_variable_is_drawn_unless_a_fitted_one_depends_on_it(fit):
    @ppl.model
    def model(upstream):
        extra = ppl.prior("extra", ppl.Normal(3, 2))
        ppl.prior("sigma", ppl.Gamma(3, 2))
        ppl.likelihood(
            "y", ppl.Normal(ppl.prior("a", ppl.Normal(extra if upstream else 0, 10)) + extra, 1), None
        )

    assert near(ppl.predict(model(False), fit, seed=1)["posterior_predictive"]["extra"], 3)
    with pytest.raises(ValueError, match="'extra' was not in the fit"):
        ppl.predict(model(True), fit)


def test_log_likelihood_matches_scipy_and_serves_arviz(fit):
    import arviz as az

    scored = ppl.log_likelihood(line(X, Y), fit)
    a, sigma = (fit["posterior"][name].values[..., None] for name in ("a", "sigma"))
    assert np.allclose(scored["log_likelihood"]["y"], stats.norm(a * X, sigma).logpdf(Y), 1e-12)
    worse = ppl.log_likelihood(line(X**2, Y), ppl.sample(line(X**2, Y), seed=1, draws=500))
    assert next(iter(az.compare({"worse": worse, "line": scored}).index)) == "line"


def test_missing_observations_are_imputed_and_not_scored(fit):
    import arviz as az

    model = line(
        X, np.where(np.arange(12) == 4, np.nan, Y), missing="omit", dims={"row": list("abcdefghijkl")}
    )
    scored = ppl.log_likelihood(model, ppl.predict(model, fit, seed=1))
    whole = ppl.log_likelihood(line(X, Y), fit)["log_likelihood"]["y"].values
    assert np.allclose(scored["log_likelihood"]["y"], np.delete(whole, 4, -1))
    assert "".join(scored["log_likelihood"]["y_observed"].values) == "abcdfghijkl"
    assert az.loo(scored).n_data_points == 11
    assert near(scored["predictions"]["y"][..., 4] - X[4] * fit["posterior"]["a"], 0)


ELSEWHERE = """
import sys, arviz as az, numpy as np, ppl
@ppl.model
def groups(labels, rows, y=None):
    mu = ppl.prior("mu", ppl.Normal(0, 5))
    effect = ppl.prior("effect", ppl.Normal(mu, 2), dims={"group": labels})
    ppl.likelihood("y", ppl.Normal(effect.sel(group=rows), 0.5), y)
loaded = ppl.log_likelihood(groups(["q"], ["q"], [3.0]), az.from_netcdf(sys.argv[1]))
ppl.predict(groups(["s", "q"], ["q"], [3.0]), loaded, seed=5).to_netcdf(sys.argv[2])
"""


def test_a_saved_result_serves_another_process(tmp_path):
    import arviz as az

    fitted = ppl.sample(groups(["p", "q"], ["p", "q"], [1.0, 2.0]), seed=1, draws=50)
    paths = [str(tmp_path / name) for name in ("fit.nc", "predicted.nc")]
    fitted.to_netcdf(paths[0])
    subprocess.run([sys.executable, "-c", ELSEWHERE, *paths], check=True, timeout=200)
    there, here = az.from_netcdf(paths[1]), ppl.predict(groups(["s", "q"], ["q"]), fitted, seed=5)
    assert np.array_equal(there["posterior_predictive"]["y"], here["posterior_predictive"]["y"])
    expected = stats.norm(fitted["posterior"]["effect"][..., 1:], 0.5).logpdf(3)
    assert np.allclose(there["log_likelihood"]["y"], expected)


@ppl.model
def ising(beta=None, observed=None):
    beta = ppl.prior("beta", ppl.Uniform(0, 1)) if beta is None else beta
    x = ppl.field("x", ppl.Lattice((3, 3), periodic=True), observed=observed)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.likelihood("y", ppl.Normal(x, 0.1), None)


def test_a_field_is_drawn_from_its_law_and_independently():
    drawn = ppl.simulate(ising(0.435), draws=4000, seed=1)
    x, energy = drawn["prior"]["x"].values, drawn["prior"]["H"].values[0] / 9
    assert near(energy, -1.5925) and near(x.mean((2, 3)), 0) and near(drawn["prior_predictive"]["y"] - x, 0)
    assert near((energy[4:] + 1.5925) * (energy[:-4] + 1.5925), 0)


def test_a_field_follows_each_draw_of_its_parameters():
    spins = 2 * np.indices((2,) * 9).reshape(3, 3, -1) - 1
    energies = -sum((spins * np.roll(spins, 1, axis)).sum((0, 1)) for axis in (0, 1))
    prior = ppl.simulate(ising(), draws=2000, seed=2)["prior"]
    weights = np.exp(-prior["beta"].values[0, :, None] * energies)
    error = prior["H"].values[0] - weights @ energies / weights.sum(1)
    assert near(error, 0) and near(error * (prior["beta"].values[0] - 0.5), 0)
    replicas = ppl.predict(ising(observed=np.ones((3, 3))), result(beta=((), 0.435)), seed=3)
    assert near(replicas["posterior_predictive"]["H"] / 9, -1.5925)


def test_a_gap_is_imputed_given_the_data_that_it_depends_on():
    @ppl.model
    def model():
        x = ppl.likelihood("x", ppl.Normal(0, 3), [1.0, 5.0])
        ppl.likelihood("y", ppl.Normal(ppl.prior("a", ppl.Normal()) * x, 0.5), [2, np.nan], missing="omit")

    group = ppl.predict(model(), result(a=((), 2.0)), seed=1)["posterior_predictive"]
    assert near((group["y"][..., 1] - 10) ** 2, 0.25)
    assert near((group["y"][..., 0] - 2) ** 2, 0.25)


@ppl.model
def walks(time, rows=("p",)):
    ppl.prior(
        "x", ppl.GaussianRandomWalk(0.5, 2, init_dist=ppl.Normal(0, 3)), dims={"row": rows, "time": time}
    )


def test_a_latent_series_goes_on_from_its_draws():
    fitted = result({"row": ["p"], "time": [1990, 1991, 1992]}, x=(["row", "time"], [[7.0, 9.0, 20.0]]))
    x = ppl.predict(walks(range(1990, 1996), ["new", "p"]), fitted, seed=1)["posterior_predictive"][
        "x"
    ].values
    assert (
        (x[..., 1, :3] == [7, 9, 20]).all()
        and near(x[..., 1, 5], 21.5)
        and near((x[..., 1, 5] - 21.5) ** 2, 12)
    )
    assert near(x[..., 0, 2], 1) and near((x[..., 0, 2] - 1) ** 2, 17)
    with pytest.raises(ValueError, match="all 3 fitted steps"):
        ppl.predict(walks([1993, 1994]), fitted)


def test_an_observed_series_goes_on_from_its_data_and_is_scored_by_step():
    @ppl.model
    def model(steps, y=None):
        rho = ppl.prior("rho", ppl.Uniform(-1, 1), shape=1)
        ppl.likelihood("y", ppl.AR(rho, 0.5, init_dist=ppl.Normal(0, 2)), y, dims={"time": steps})

    fitted = ppl.sample(model(12, Y), seed=1)
    rho = fitted["posterior"]["rho"].values
    y = ppl.predict(model(14), fitted, seed=1)["posterior_predictive"]["y"].values
    assert (y[..., :12] == Y).all() and near((y[..., 12:] - rho * y[..., 11:13]) ** 2, 0.25)
    assert near(ppl.predict(model(12), fitted, seed=1)["posterior_predictive"]["y"][..., 0] ** 2, 4)
    scores = ppl.log_likelihood(model(12, Y), fitted)["log_likelihood"]["y"]
    assert np.allclose(scores[..., 1:], stats.norm(rho * Y[:-1], 0.5).logpdf(Y[1:]))


def test_a_result_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="GB"):
        ppl.simulate(line(X), draws=10**12)


@ppl.model
def doses(labels, y=None):
    effect = ppl.prior("effect", ppl.Normal(0, 30), dims={"dose": labels})
    ppl.likelihood("y", ppl.Normal(effect, 0.5), y)


def test_labels_match_across_precisions_but_never_against_positions():
    fitted = ppl.sample(doses([0.1, 0.7], [-20, 20]), seed=1)
    y = ppl.predict(doses(np.float32([0.7])), fitted, seed=1)["posterior_predictive"]["y"]
    assert near(y[..., 0], 20 * 900 / 900.25)
    with pytest.raises(ValueError, match="fitted without labels"):
        ppl.predict(doses([1, 2]), ppl.sample(doses(2, [-20, 20]), seed=1))
