"""The groups of a result agree with each other, and ArviZ can use them."""

import tracemalloc

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from run_models import groups
from scipy import stats

import ppl
from ppl.engine.sampler import Assigned
from ppl.runner.inputs import input_groups
from ppl.runner.layout import per_block

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
OLD_ARVIZ = az.__version__.startswith("0.")
RNG = np.random.default_rng(0)
X, X_TEST = RNG.uniform(-3, 3, 30), RNG.uniform(2, 9, 30)
Y, Y_TEST = RNG.normal(1 + 2 * X, 0.8), RNG.normal(1 + 2 * X_TEST, 0.8)
GAPPY = np.where(np.isin(np.arange(30), [4, 17]), np.nan, Y)
TWO_BLOCKS = {("a", "b"): "nuts", "sigma": "nuts"}


@ppl.model
def line(x, y=None):
    a, b = ppl.prior("a", ppl.Normal(0, 5)), ppl.prior("b", ppl.Normal(0, 5))
    ppl.likelihood("y", ppl.Normal(a + b * x, ppl.prior("sigma", ppl.HalfNormal(2))), y, missing="omit")


@pytest.fixture(scope="module")
def fit():
    return ppl.sample(line(X, Y), seed=1, draws=300)


def both(model, idata, scores_first=False):
    if scores_first:
        return ppl.predict(model, ppl.log_likelihood(model, idata), seed=1)
    return ppl.log_likelihood(model, ppl.predict(model, idata, seed=1))


def test_constant_data_are_the_arrays_that_the_model_was_given():
    @ppl.model
    def model(table, design, note, *, weights):
        mean = design @ ppl.prior("b", ppl.Normal(), dims={"term": ["p", "q"]}) + np.log(table.dose)
        ppl.likelihood("y", ppl.Normal(mean, weights), table.y, dims={"row": np.arange(30) + 10})

    table, design = pd.DataFrame({"dose": X_TEST, "y": Y, "name": "n"}), np.c_[X, X**2]
    built = model(table, design, "text", weights=[2.0] * 30)
    design[:] = 0
    data = groups(ppl.sample(built, draws=5, warmup=5, seed=1))["constant_data"]
    assert {name: x.dims for name, x in data.items()} == {
        "dose": ("row",),
        "design": ("row", "term"),
        "weights": ("row",),
    }
    assert np.array_equal(data["dose"], X_TEST) and np.array_equal(data["design"], np.c_[X, X**2])


def test_recording_a_large_design_copies_nothing():
    @ppl.model
    def model(design, y, unused):
        ppl.likelihood("y", ppl.Poisson(np.exp(design @ ppl.prior("b", ppl.Normal(), shape=30))), y)

    design, y = RNG.normal(size=(100_000, 30)), RNG.poisson(1, 100_000)
    tracemalloc.start()
    try:
        built = model(design, y, design.T)
        recorded = input_groups(built, {"b": np.zeros((4, 10, 30))})
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert list(recorded["constant_data"]) == ["design"] and held < 1.3 * design.nbytes


@pytest.mark.parametrize("scores_first", [False, True])
def test_held_out_rows_replace_the_fitted_ones(fit, scores_first):
    trained = both(line(X, Y), fit)
    assert "fit_observed_data" not in groups(trained)
    held_out = groups(both(line(X_TEST, Y_TEST), trained, scores_first))
    assert np.array_equal(held_out["observed_data"]["y"], Y_TEST)
    assert np.array_equal(held_out["constant_data"]["x"], X_TEST)
    assert np.array_equal(held_out["fit_observed_data"]["y"], Y)
    assert np.array_equal(held_out["fit_constant_data"]["x"], X)
    assert "log_likelihood" not in groups(ppl.predict(line(X_TEST, Y_TEST), trained))
    assert "posterior_predictive" not in groups(ppl.log_likelihood(line(X_TEST, Y_TEST), trained))
    unseen = ppl.predict(line(X_TEST), trained)
    assert groups(unseen).keys().isdisjoint(["observed_data", "log_likelihood"])
    assert "posterior_predictive" in groups(ppl.log_likelihood(line(X_TEST, Y_TEST), unseen))
    assert "posterior_predictive" not in groups(ppl.log_likelihood(line(X, Y), unseen))
    assert np.array_equal(fit["observed_data"]["y"], Y)


@pytest.mark.parametrize("shape", [(30,), (5, 6)])
@pytest.mark.parametrize("scores_first", [False, True])
def test_beside_scores_all_groups_leave_out_the_missing_rows(fit, scores_first, shape):
    model, seen = line(X.reshape(shape), GAPPY.reshape(shape)), ~np.isnan(GAPPY)
    whole = ppl.predict(model, fit, seed=1)["posterior_predictive"]["y"].values
    once = both(model, fit, scores_first)
    for found in map(groups, (once, both(model, once, scores_first))):
        assert np.array_equal(found["predictions"]["y"], whole)
        assert np.array_equal(found["posterior_predictive"]["y"], whole.reshape(4, 300, 30)[..., seen])
        assert np.array_equal(found["observed_data"]["y"], Y[seen])
        assert np.array_equal(found["constant_data"]["x"], X[seen])
        for name in ("posterior_predictive", "observed_data", "constant_data", "log_likelihood"):
            assert np.array_equal(found[name]["y_observed"], np.flatnonzero(seen))


def test_the_groups_of_simulate_join_those_of_a_fit():
    model, by_arviz = line(X, GAPPY), ppl.sample(line(X, GAPPY), seed=1, draws=50)
    late = groups(ppl.simulate(model, both(model, by_arviz), draws=30, seed=1))
    (by_arviz.extend if OLD_ARVIZ else by_arviz.update)(ppl.simulate(model, draws=30, seed=1))
    early = groups(both(model, by_arviz))
    assert early.keys() == late.keys() and all(early[name].equals(late[name]) for name in early)
    assert late["prior_predictive"]["y"].shape == (1, 30, 28) and late["prior"]["a"].shape == (1, 30)


def test_log_prior_and_log_likelihood_add_up_to_lp(fit):
    scored = groups(ppl.log_likelihood(line(X, Y), fit))
    prior = scored["log_prior"]
    assert np.allclose(prior["sigma"], stats.halfnorm(0, 2).logpdf(fit["posterior"]["sigma"]))
    total = sum(prior.values()) + scored["log_likelihood"]["y"].sum("y_dim_0")
    assert np.allclose(total, fit["sample_stats"]["lp"])


def test_a_series_with_gaps_is_scored_by_step(fitted):
    @ppl.model
    def model(law):
        y = [0.2, 0.9, np.nan, np.nan, 2.5, 2.1]
        ppl.likelihood("y", law(ppl.prior("s", ppl.HalfNormal(2))), y, missing="omit")

    walk = model(lambda s: ppl.GaussianRandomWalk(0, s, init_dist=ppl.Normal(0, 3)))
    scored = groups(both(walk, fitted(walk, s=0.5)))
    exact = stats.norm([0, 0.2, 0.9, 2.5], [3, 0.5, 0.5 * 3**0.5, 0.5]).logpdf([0.2, 0.9, 2.5, 2.1])
    assert np.allclose(scored["log_likelihood"]["y"], exact)
    assert "y" in scored["predictions"] and "posterior_predictive" not in scored
    replicated = ppl.log_likelihood(walk, ppl.predict(walk, fitted(walk, s=0.5), redraw="y"))
    assert replicated["posterior_predictive"]["y"].shape == (1, 8000, 4)

    moves, means = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.0, 2.0])
    chain = model(lambda s: ppl.HiddenMarkov(moves, ppl.Normal(means, s), [0.5, 0.5]))
    belief, exact = np.array([0.5, 0.5]), []
    for value, steps in ((0.2, 0), (0.9, 1), (2.5, 3), (2.1, 1)):
        weights = belief @ np.linalg.matrix_power(moves, steps) * stats.norm(means, 0.5).pdf(value)
        belief, exact = weights / weights.sum(), [*exact, np.log(weights.sum())]
    assert np.allclose(ppl.log_likelihood(chain, fitted(chain, s=0.5))["log_likelihood"]["y"], exact)


def test_several_blocks_give_the_statistics_that_arviz_reads():
    @ppl.model
    def model():
        ppl.prior("calm", ppl.Normal())
        ppl.factor("wall", np.where(ppl.prior("walled", ppl.Cauchy(0, 1), shape=3) > -1, 0, -np.inf))

    idata = ppl.sample(model(), {"calm": "nuts", "walled": "nuts"}, seed=1, draws=300)
    found = groups(idata)["sample_stats"]
    assert found["walled_diverging"].any() and found["diverging"].dtype == bool
    assert np.array_equal(found["diverging"], found["calm_diverging"] | found["walled_diverging"])
    energies = [found[f"{name}_energy"].values for name in ("calm", "walled")]
    worst = min(energies, key=lambda x: (np.square(np.diff(x)).mean(1) / x.var(1)).min())
    assert np.array_equal(found["energy"], worst)
    if not OLD_ARVIZ:
        report = az.diagnose(idata, show_diagnostics=False, return_diagnostics=True)[1]
        assert report["divergent"]["n_divergent"] == found["diverging"].sum()


def test_two_blocks_on_one_variable_keep_their_statistics_apart():
    blocks = [Assigned(("x", "y"), ppl.Sampler()), Assigned(("x",), ppl.Sampler())]
    names = per_block(blocks, [["accepted"], ["accepted"]], [])
    assert names == [{"accepted": "x_accepted"}, {"accepted": "x_2_accepted"}]


@pytest.fixture(scope="module", params=["plain", "missing", "held out", "two blocks"])
def complete(request):
    """A result with every group, and the data that it should be about."""
    y = GAPPY if request.param == "missing" else Y
    idata = ppl.sample(line(X, y), TWO_BLOCKS if request.param == "two blocks" else None, seed=1, draws=300)
    x, y = (X_TEST, Y_TEST) if request.param == "held out" else (X, y)
    return (
        ppl.simulate(line(x, y), both(line(x, y), idata), draws=300, seed=1),
        x[~np.isnan(y)],
        y[~np.isnan(y)],
    )


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_pairs_the_right_rows(complete):
    idata, x, y = complete
    a, b, sigma = (idata["posterior"][name].values.reshape(-1, 1) for name in ("a", "b", "sigma"))
    weights = 1 / stats.norm(a + b * x, sigma).pdf(y)
    exact = (weights * stats.norm(a + b * x, sigma).cdf(y)).sum(0) / weights.sum(0)
    pit = az.loo_pit(idata, y="y") if OLD_ARVIZ else az.loo_pit(idata)["y"]
    error = np.sqrt(0.25 * (weights**2).sum(0)) / weights.sum(0)
    assert pit.shape == y.shape and (abs(pit - exact) < 4.5 * error).all()
    if not OLD_ARVIZ:
        rmse = np.sqrt(np.mean(((a + b * x).mean(0) - y) ** 2))
        assert az.metrics(idata, kind="rmse").mean == pytest.approx(rmse, abs=4.5 * 0.8 / 1200**0.5)
        assert az.loo_expectations(idata)[0].shape == y.shape


def calls(idata):
    """Each statistic and plot that applies to a regression on continuous data: its name, arguments and options."""
    other = {"first": idata, "second": idata}
    plain = (
        "summary ess rhat mcse hdi bfmi loo extract plot_autocorr plot_energy plot_ess plot_forest plot_mcse"
    )
    plain += " plot_pair plot_parallel plot_rank plot_trace"
    found = [("compare", other, {}), ("plot_compare", az.compare(other), {})]
    found += [("plot_khat", az.loo(idata, pointwise=True), {})]
    if OLD_ARVIZ:
        plain += " waic plot_bpv plot_density plot_dist_comparison plot_posterior plot_ppc plot_violin"
        found += [(name, idata, {"y": "y"}) for name in ("loo_pit", "plot_loo_pit")]
        found += [("plot_lm", "y", {"idata": idata, "x": "x"}), ("plot_elpd", other, {})]
        found += [("psens", idata, {"component": part}) for part in ("prior", "likelihood")]
        found += [(name, idata, {"var_name": "a"}) for name in ("bayes_factor", "plot_bf")]
    else:
        plain += " diagnose eti mean median mode std var mad iqr kde histogram qds thin metrics loo_metrics"
        plain += (
            " loo_expectations loo_influence loo_pit loo_score psense psense_summary plot_convergence_dist"
        )
        plain += (
            " plot_dgof plot_dgof_dist plot_dist plot_ess_evolution plot_lm plot_loo_interval plot_loo_pit"
        )
        plain += " plot_ppc_dist plot_ppc_dist_pit plot_ppc_interval plot_ppc_pit plot_ppc_tstat"
        plain += " plot_prior_posterior plot_psense_dist plot_rank_dist plot_ridge plot_trace_dist"
        found += [("loo_r2", idata, {"var_name": "y"}), ("loo_subsample", idata, {"observations": 10})]
        found += [(name, idata, {"var_names": "a"}) for name in ("bayes_factor", "plot_bf")]
        found += [("loo_i", 0, {"data": idata}), ("ci_in_rope", idata, {"rope": (0, 1)})]
        found += [
            ("plot_pair_focus", idata, {"focus_var": "a"}),
            ("plot_ecdf_pit", idata, {"group": "posterior"}),
        ]
        found += [("plot_psense_quantities", idata, {"quantities": ["mean"]})]
        found += [("plot_ppc_dist", idata, {"group": "prior_predictive"})]
        found += [("ecdf", idata["posterior"].dataset, {})]
        found += [("weight_predictions", [idata, idata], {})]
    return [(name, idata, {}) for name in plain.split()] + found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_statistic_and_plot_of_arviz(complete):
    plt.switch_backend("agg")
    failures = {}
    for name, argument, options in calls(complete[0]):
        try:
            getattr(az, name)(argument, **options)
        except Exception as error:
            failures[name] = repr(error)
        plt.close("all")
    assert not failures


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_plots_of_arviz_for_discrete_data():
    @ppl.model
    def switches(x, y):
        ppl.likelihood("y", ppl.Bernoulli(logit_p=ppl.prior("b", ppl.Normal()) * x), y, missing="omit")

    plt.switch_backend("agg")
    model = switches(X, np.where(np.isnan(GAPPY), np.nan, X + 2 * np.sin(40 * X) > 0))
    idata = both(model, ppl.sample(model, seed=1, draws=300))
    if OLD_ARVIZ:
        assert az.plot_separation(idata, y="y").has_data()
    else:
        for plot in (az.plot_ppc_pava, az.plot_loo_pava, az.plot_ppc_rootogram):
            assert plot(idata).viz["figure"].item().axes
        assert az.plot_ppc_pava_residuals(idata, x_var="x").viz["figure"].item().axes
    plt.close("all")
