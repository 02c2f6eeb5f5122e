"""`sample` learns coordinates unasked, and everything that the user sees stays in the declared variables."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import mcse
from ppl.engine.assignment import assign
from ppl.engine.learning.choice import learning_space
from ppl.engine.learning.sites import fit_site
from ppl.lowering.space import space_of
from ppl.runner.job import checked_job

QUIET = dict(seed=1, cores=1, progress=False)
Y, SD = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


@ppl.model
def schools(sd=SD, **form):
    mu, tau = ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfCauchy(5))
    ppl.likelihood("y", ppl.Normal(ppl.prior("theta", ppl.Normal(mu, tau), shape=8, **form), sd), Y)


def log_evidence_given(taus, sd):
    return np.array([stats.multivariate_normal(cov=25 + np.diag(sd**2 + tau**2)).logpdf(Y) for tau in taus])


def assert_mean(draws, truth):
    assert abs(np.mean(draws) - truth) < 4 * mcse(np.asarray(draws, float))


@pytest.mark.filterwarnings("error::ppl.diagnostics.SamplingWarning")
@pytest.mark.parametrize("sd", [SD, SD / 2, SD / 10])
def test_the_centred_eight_schools_agree_with_quadrature(sd):
    logs = np.linspace(-8, 6, 561)
    weights = np.exp(
        log_evidence_given(np.exp(logs), sd) + stats.halfcauchy(0, 5).logpdf(np.exp(logs)) + logs
    )
    weights /= weights.sum()
    idata = ppl.sample(schools(sd), **QUIET)
    draws = np.log(idata["posterior"]["tau"].values)
    assert not idata["sample_stats"]["diverging"].any()
    assert_mean(draws, mean := weights @ logs)
    assert_mean((draws - mean) ** 2, weights @ (logs - mean) ** 2)
    assert_mean(draws < np.interp(0.05, weights.cumsum() - weights / 2, logs), 0.05)


def test_the_lower_tail_of_a_scale_near_zero_mixes_as_well_as_its_bulk():
    tau = ppl.sample(schools(), **QUIET)["posterior"]["tau"].values
    assert ppl.diagnostics.ess(tau, "tail") > tau.size / 2


@pytest.mark.parametrize("tau", [1e-12, 1e-3, 1, 1e6])
def test_a_bent_scale_starts_at_its_init(tau):
    job = checked_job(schools(), None, 1, 1, None, None, init={"tau": tau})
    job = replace(job, learnt=job.learn())
    assert job.chain(job.density, 0).replica.user_values()["tau"] == pytest.approx(tau, rel=1e-9, abs=0)


@pytest.mark.parametrize("y", [None, np.array([0.0, 0.3, 0.6])])
def test_a_centred_spike_and_slab_weighs_its_switches(y):
    @ppl.model
    def selection():
        z = ppl.prior("z", ppl.Bernoulli(0.5), shape=3)
        beta = ppl.prior("beta", ppl.Normal(0, np.where(z, 1, 1e-3)))
        if y is not None:
            ppl.likelihood("y", ppl.Normal(beta, 0.2), y)

    z = ppl.sample(selection(), **QUIET)["posterior"]["z"].values
    on, off = (np.ones(3) if y is None else stats.norm(0, np.hypot(s, 0.2)).pdf(y) for s in (1, 1e-3))
    for k in range(3):
        assert_mean(z[..., k], on[k] / (on[k] + off[k]))


@pytest.mark.slow
def test_a_switch_that_multiplies_a_wide_coefficient_mixes():
    y = np.array([0.0, 0.1, 0.15])

    @ppl.model
    def selection():
        effects = ppl.prior("z", ppl.Bernoulli(0.5), shape=3) * ppl.prior("beta", ppl.Normal(0, 2), shape=3)
        ppl.likelihood("y", ppl.Normal(effects, 0.05), y)

    z = ppl.sample(selection(), **QUIET)["posterior"]["z"].values
    on, off = (stats.norm(0, np.hypot(slab, 0.05)).pdf(y) for slab in (2, 0))
    for k in range(3):
        assert_mean(z[..., k], on[k] / (on[k] + off[k]))
    assert ppl.diagnostics.ess(z[..., 2].astype(float), "mean") > 1000


class Still(ppl.Sampler):
    """Never moves, and notes the density's gradient at its start."""

    def init(self, target, position, rng):
        self.seen = position, target.log_density_and_gradient(position)[1]
        return {"position": position}

    def step(self, target, state, rng, tune):
        return state, {}


@pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")
def test_a_plugin_starts_at_init_in_coordinates_that_are_already_learnt():
    model, sampler, init = schools(), Still(), {"mu": 1.0, "tau": 30.0, "theta": np.arange(8.0)}
    idata = ppl.sample(model, sampler, init=init, draws=2, warmup=2, chains=1, save_warmup=True, **QUIET)
    position, gradient = sampler.seen
    assert gradient[2:] == pytest.approx(-position[2:], abs=1e-6)
    for group in ("posterior", "warmup_posterior"):
        assert idata[group]["theta"].values[0, 0] == pytest.approx(init["theta"], abs=1e-9)
    assert idata["sample_stats"]["lp"].values[0, 0] == pytest.approx(model.log_density(init))


def learnt(model, sampler=None):
    return [*learning_space(model, assign(model, sampler)).coordinates]


def test_a_fixed_form_and_a_sampler_on_the_user_s_scale_are_respected():
    assert learnt(schools()) == ["theta", "tau"]
    assert learnt(schools(noncentered=True)) == ["tau"]
    assert learnt(schools(noncentered=False)) == []
    for name in ("theta", "tau"):
        assert learnt(schools(), {name: ppl.samplers.Metropolis(lambda x: ppl.Normal(x, 1))}) == []


def test_an_exact_process_is_learnt_and_otherwise_non_centred():
    @ppl.model
    def process():
        f = ppl.gp.exact("f", ppl.gp.Matern52(ppl.prior("length", ppl.LogNormal(0, 1))), np.arange(8.0))
        ppl.likelihood("y", ppl.Normal(f, 1), Y)

    assert learnt(model := process()) == ["f"] and space_of(model).is_rewritten("f")


@pytest.mark.parametrize("form", ["centred", "by hand", "latent offset"])
def test_a_row_with_no_exposure_keeps_its_prior(form):
    @ppl.model
    def rates(exposure):
        scale = ppl.prior("scale", ppl.Uniform(0.5, 1))
        own = ppl.prior("own", ppl.Normal(0, 1 if form == "by hand" else scale), shape=3)
        effect = own * scale if form == "by hand" else own
        offset = np.log(ppl.constant(exposure) * (scale if form == "latent offset" else 1))
        ppl.likelihood("y", ppl.Poisson(np.exp(offset + effect)), [3, 0, 6])

    draws = ppl.sample(rates([3.0, 0.0, 7.0]), seed=1, progress=False)["posterior"]
    standard = draws["own"].values[..., 1] / (1 if form == "by hand" else draws["scale"].values)
    assert_mean(standard, 0)
    assert_mean(standard**2, 1)


def test_a_plain_regression_has_nothing_to_learn():
    @ppl.model
    def regression(x):
        mean = x @ ppl.prior("beta", ppl.Normal(0, 1), shape=x.shape[1])
        mean = mean + ppl.prior("level", ppl.Normal(0, 1), shape=4)[np.arange(len(x)) % 4]
        ppl.likelihood("y", ppl.Normal(mean, ppl.prior("sigma", ppl.HalfNormal(1))), x[:, 0])

    for columns in (3, 9):
        assert learnt(regression(np.random.default_rng(0).normal(size=(20, columns)))) == []


def test_an_effect_that_hardly_moved_gets_no_narrow_site_from_the_noise_of_others():
    x, g = np.random.default_rng(0).normal(size=(2, 75, 1)) * [[[1e-9]], [[1]]]
    assert fit_site(x, g, np.ones(x.shape, bool), False)[0] < 5


@pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")
def test_a_checkpoint_and_an_executor_change_no_draw(tmp_path, monkeypatch):
    def theta(draws, **options):
        return ppl.sample(schools(), draws=draws, chains=2, **QUIET, **options)["posterior"]["theta"].values

    whole = theta(60)
    with ThreadPoolExecutor(1) as executor:
        assert (theta(60, executor=executor) == whole).all()
    theta(30, checkpoint=tmp_path / "run")
    monkeypatch.delattr("ppl.runner.job.learn_sites")  # The pilot is not run again.
    assert (theta(60, checkpoint=tmp_path / "run") == whole).all()


@pytest.mark.slow
def test_another_process_finds_the_same_coordinates():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        here, there = (ppl.sample(schools(), executor=own, **QUIET) for own in (None, executor))
    assert here["posterior"]["theta"].equals(there["posterior"]["theta"])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tempering", "smc"])
def test_hotter_copies_give_the_evidence(sampler):
    logs = np.linspace(-8, 6, 561)
    terms = log_evidence_given(np.exp(logs), SD / 2) + stats.halfcauchy(0, 5).logpdf(np.exp(logs)) + logs
    attrs = ppl.sample(schools(SD / 2), sampler, **QUIET)["posterior"].attrs
    truth = np.log(np.trapezoid(np.exp(terms), logs))
    assert abs(attrs["log_evidence"] - truth) < 4 * attrs["log_evidence_error"]


@ppl.model
def many_groups(y, sd, by_hand=False):
    tau = ppl.prior("tau", ppl.HalfNormal(1))
    effects = ppl.prior("effects", ppl.Normal(0, 1 if by_hand else tau), shape=len(y))
    ppl.likelihood("y", ppl.Normal(tau * effects if by_hand else effects, sd), y)


def group_means(sd):
    return np.random.default_rng(0).normal(0, np.hypot(1, sd), 400)


@pytest.mark.parametrize("sd, by_hand, kept", [(0.1, False, True), (0.1, True, False), (2, False, False)])
def test_the_declared_form_of_many_groups_is_kept_only_if_it_is_good(sd, by_hand, kept):
    job = checked_job(many_groups(group_means(sd), sd, by_hand), None, 1, 1, None, None)
    assert bool(replace(job, learnt=job.learn()).density.space.coordinates) != kept


@ppl.model
def measured(groups, tau):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), 20)
    law = ppl.Normal(ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfNormal(2)))
    y = rng.normal(rng.normal(0, tau, groups)[group])
    ppl.likelihood("y", ppl.Normal(ppl.prior("means", law, shape=groups)[group], 1), y)


def test_coordinates_are_not_even_built_where_the_data_fix_every_element(monkeypatch):
    monkeypatch.delattr("ppl.runner.job.learning_space")
    assert ppl.sample(measured(30, 2), **QUIET).attrs["warmup"] < 200


@pytest.mark.parametrize("groups, tau", [(30, 0.1), (8, 0.3), (3, 2)])
def test_many_rows_do_not_hide_a_funnel_from_the_trial(groups, tau):
    model = measured(groups, tau)
    assert all(checked_job(model, None, 1, seed, None, None).learn().sites for seed in range(10))


def test_priors_from_a_python_loop_agree_with_quadrature():
    y, logs = group_means(2)[:40], np.linspace(-9, 2, 551)

    @ppl.model
    def looped():
        tau = ppl.prior("tau", ppl.HalfNormal(1))
        for k, value in enumerate(y):
            ppl.likelihood(f"y{k}", ppl.Normal(ppl.prior(f"effect{k}", ppl.Normal(0, tau)), 2), value)

    terms = stats.norm(0, np.hypot(np.exp(logs), 2)).logpdf(y[:, None]).sum(0) - np.exp(2 * logs) / 2 + logs
    draws = np.log(ppl.sample(looped(), **QUIET)["posterior"]["tau"].values)
    assert_mean(draws, np.average(logs, weights=np.exp(terms - terms.max())))
    assert ppl.diagnostics.ess(draws, "tail") > 1000


def test_a_long_series_from_a_python_loop_stays_as_declared():
    @ppl.model
    def walk(length):
        step, x = ppl.prior("step", ppl.LogNormal(0, 1)), 0
        for t in range(length):
            x = ppl.prior(f"x{t}", ppl.Normal(x, step))
        ppl.likelihood("y", ppl.Normal(x, 1), 0.0)

    assert len(learnt(walk(5))) == 5 and learnt(walk(40)) == []


def test_a_truncated_hierarchy_agrees_with_quadrature():
    y, logs = np.array([1.2, 0.4, 1.9, 0.8, 1.1, 0.1]), np.linspace(-9, 2, 551)

    @ppl.model
    def positive():
        law = ppl.TruncatedNormal(1, ppl.prior("tau", ppl.HalfNormal(1)), lower=0)
        ppl.likelihood("y", ppl.Normal(ppl.prior("x", law, shape=6), 1), y)

    tau = np.exp(logs)
    mean, sd = (1 + tau**2 * y[:, None]) / (1 + tau**2), tau / np.hypot(1, tau)
    each = stats.norm(1, np.hypot(1, tau)).logpdf(y[:, None]) + stats.norm.logcdf(mean / sd)
    terms = (each - stats.norm.logcdf(1 / tau)).sum(0) - tau**2 / 2 + logs
    draws = np.log(ppl.sample(positive(), **QUIET)["posterior"]["tau"].values)
    assert_mean(draws, np.average(logs, weights=np.exp(terms - terms.max())))
    assert ppl.diagnostics.ess(draws, "tail") > 1000


def test_a_run_that_keeps_the_declared_form_is_right_and_resumes(tmp_path):
    y, taus = group_means(0.1), np.linspace(0.7, 1.3, 601)
    logs = stats.norm(0, np.hypot(taus, 0.1)).logpdf(y[:, None]).sum(0) - taus**2 / 2
    model, options = many_groups(y, 0.1), dict(QUIET, keep=["tau"])
    whole = ppl.sample(model, **options)["posterior"]["tau"].values
    assert_mean(whole, np.average(taus, weights=np.exp(logs - logs.max())))
    ppl.sample(model, draws=500, checkpoint=tmp_path / "run", **options)
    with ThreadPoolExecutor(1) as executor:
        resumed = ppl.sample(model, checkpoint=tmp_path / "run", executor=executor, **options)
    np.testing.assert_array_equal(resumed["posterior"]["tau"].values, whole)


def test_an_easy_pilot_shortens_the_warm_up_of_the_default_samplers_only():
    model, options = many_groups(group_means(1)[:20], 1), dict(QUIET, draws=400)
    own = ppl.samplers.NUTS(target_accept=0.9)
    assert (
        ppl.sample(model, **options).attrs["warmup"]
        < 200
        <= ppl.sample(model, own, **options).attrs["warmup"]
    )
