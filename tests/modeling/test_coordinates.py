"""Learnt coordinates are a change of variables for any site, and whiten a Gaussian model for the right one."""

import numpy as np
import pytest

import ppl
from ppl.engine.assignment import assign
from ppl.engine.learning.choice import learning_space
from ppl.engine.learning.pilot import learn_sites
from ppl.engine.sweep import Sweep
from ppl.lowering.density import density_of
from ppl.modeling.rewrites.coordinates import Correlated, Elementwise
from ppl.modeling.rewrites.series_coordinates import Autoregressive

RNG = np.random.default_rng(0)
GROUP, TIMES = np.repeat(np.arange(8), 3), np.linspace(0, 3, 8)


def standard(shape):
    return ppl.prior("x", ppl.Normal(0, 1), shape=shape)


def factor(tau, size):
    return np.linalg.cholesky(np.exp(-abs(TIMES[:size, None] - TIMES[:size]) / tau))


def declared(law, shape):
    return lambda mu, tau: ppl.prior("x", law(mu, tau), shape=shape)


GAUSSIAN = {
    "normal": (Elementwise, declared(ppl.Normal, 8)),
    "scalar": (Elementwise, declared(ppl.Normal, ())),
    "by hand": (Elementwise, lambda mu, tau: mu + tau * standard(8)),
    "indexed first": (Elementwise, lambda mu, tau: mu + tau * standard(8)[GROUP]),
    "wide by hand": (Elementwise, lambda mu, tau: mu - ppl.prior("x", ppl.Normal(1, 3), shape=8) / tau),
    "vectors": (Correlated, declared(lambda mu, tau: ppl.MvNormal(mu, chol=tau * factor(tau, 3)), (5, 3))),
    "precision": (Correlated, declared(lambda mu, tau: ppl.MvNormal(mu, tau=np.eye(2) + tau), (4, 2))),
    "process": (Correlated, declared(lambda mu, tau: ppl.MvNormal(mu, chol=factor(tau, 8)), 8)),
    "columns by hand": (Correlated, lambda mu, tau: mu + (factor(tau, 2) @ standard((2, 5))).T),
    "rows by hand": (Correlated, lambda mu, tau: mu + standard((5, 3)) @ factor(tau, 3).T),
    "short vector by hand": (Correlated, lambda mu, tau: mu + factor(tau, 3) @ standard(3)),
    "process by hand": (Correlated, lambda mu, tau: mu + tau * (factor(tau, 8) @ standard(8))),
    "long rows by hand": (Correlated, lambda mu, tau: standard((9, 8)) @ factor(tau, 8).T),
    "walk": (Autoregressive, declared(ppl.GaussianRandomWalk, 9)),
    "walks": (Autoregressive, declared(lambda mu, tau: ppl.AR([mu, 0.7], tau, constant=True), (2, 9))),
    "three lags": (
        Autoregressive,
        declared(lambda mu, tau: ppl.AR([1, 0.5, mu, -0.3], tau, constant=True), 9),
    ),
    "weekly": (
        Autoregressive,
        declared(lambda mu, tau: ppl.AR(-np.ones(6), tau, init_dist=ppl.Normal(mu, 1)), 15),
    ),
    "walk by hand": (Autoregressive, lambda mu, tau: mu + np.cumsum(0.1 + tau * standard(9))),
    "summed steps": (Autoregressive, lambda mu, tau: np.cumsum(ppl.prior("x", ppl.Normal(mu, tau), shape=9))),
}
OTHERS = {
    "student": declared(lambda mu, tau: ppl.StudentT(4, mu, tau), 5),
    "log-normal": declared(ppl.LogNormal, 5),
    "half-normal": declared(lambda mu, tau: ppl.HalfNormal(tau), 5),
    "gamma": declared(lambda mu, tau: ppl.Gamma(np.exp(mu), tau), 5),
    "inverse gamma": declared(lambda mu, tau: ppl.InverseGamma(1 + np.exp(mu), tau), 5),
    "weibull": declared(lambda mu, tau: ppl.Weibull(np.exp(mu), tau), 5),
    "beta": declared(lambda mu, tau: ppl.Beta(np.exp(mu), tau), 5),
    "cut below": declared(lambda mu, tau: ppl.TruncatedNormal(mu, tau, lower=0), 5),
    "cut in places": declared(
        lambda mu, tau: ppl.Truncated(
            ppl.StudentT(4, mu, tau), [0, -np.inf, -np.inf, -1], [np.inf, 1, np.inf, 2]
        ),
        4,
    ),
    "cut log-normal": declared(lambda mu, tau: ppl.Truncated(ppl.LogNormal(mu, tau), upper=3), 5),
    "positive start": declared(
        lambda mu, tau: ppl.GaussianRandomWalk(mu, tau, init_dist=ppl.HalfNormal(tau)), 6
    ),
    "bounded starts": declared(
        lambda mu, tau: ppl.AR([mu, 0.5, -0.3], tau, init_dist=ppl.Uniform([0, -1, 0], 2)), (2, 6)
    ),
    "starts above a latent": declared(
        lambda mu, tau: ppl.AR([0.8], tau, init_dist=ppl.Uniform(mu, mu + np.array([1, 2]))), (2, 5)
    ),
    "zero sum": declared(lambda mu, tau: ppl.ZeroSumNormal(tau), 5),
    "icar": declared(lambda mu, tau: ppl.ICAR(ppl.Lattice((2, 3), periodic=False), tau), (2, 3)),
    "basis": lambda mu, tau: tau * (np.cos(np.outer(np.arange(12), TIMES)) @ standard(8)),
}
EFFECTS = {name: effect for name, (_, effect) in GAUSSIAN.items()} | OTHERS


@ppl.model
def observed(effect, law=ppl.LogNormal(0, 0.5)):  # noqa: B008
    y = effect(ppl.prior("mu", ppl.Normal(0, 1)), ppl.prior("tau", law))
    ppl.likelihood("y", ppl.Normal(y, 0.5), np.cos(np.arange(y.size)).reshape(y.shape))


def sweep_of(model):
    assigned = assign(model, None)
    return Sweep(density_of(learning_space(model, assigned)), assigned)


def derivatives(function, point):
    return np.array([(function(point + d) - function(point - d)) / 2e-6 for d in 1e-6 * np.eye(point.size)])


QUICK = ("by hand", "vectors", "walks", "beta", "cut in places", "positive start")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in EFFECTS]
)
def test_any_site_gives_a_change_of_variables(name):
    model, rng = observed(EFFECTS[name], ppl.HalfNormal(1)), np.random.default_rng(1)
    sweep = sweep_of(model)
    (target,), (h, b) = sweep.targets, sweep.replica.sites()["x"]
    h[...] = rng.exponential(size=h.shape)
    h[...] = h if h.shape == b.shape else h @ h.swapaxes(-1, -2)
    b[...] = rng.normal(size=b.shape)
    for slope, bend in [site for other, site in sweep.replica.sites().items() if other == "tau"]:
        slope[...], bend[...] = 0.4, 0.3
    point = rng.normal(size=target.dim) / 2

    def flat(position):
        return np.concatenate([value.ravel() for value in target.constrain(position).values()])

    values, jacobian = target.constrain(point), derivatives(flat, point)
    volume = np.linalg.slogdet(jacobian @ jacobian.T)[1] / 2
    value, gradient = target.log_density_and_gradient(point)
    assert value == pytest.approx(model.log_density(values) + volume, abs=1e-5)
    numeric = derivatives(lambda x: target.log_density_and_gradient(x)[0], point)
    assert gradient == pytest.approx(numeric, rel=1e-5, abs=1e-5)
    assert target.unconstrain(values) == pytest.approx(point)


@pytest.mark.parametrize("name", GAUSSIAN)
def test_the_form_is_seen_in_the_graph(name):
    kind, effect = GAUSSIAN[name]
    model = observed(effect)
    assert type(learning_space(model, assign(model, None)).coordinates["x"]) is kind


@pytest.mark.parametrize(
    "name", [n if n in ("by hand", "walks") else pytest.param(n, marks=pytest.mark.slow) for n in GAUSSIAN]
)
def test_under_a_gaussian_likelihood_the_learnt_coordinates_are_standard_normal(name):
    sweep = sweep_of(observed(GAUSSIAN[name][1]))
    sweep.replica.set_sites(learn_sites(sweep.replica.density, np.random.SeedSequence(0), {}).sites)
    (target,), point = sweep.targets, RNG.normal(size=sweep.targets[0].dim)
    (own,) = (part.slice for part in target.parts if part.name == "x")
    assert target.log_density_and_gradient(point)[1][own] == pytest.approx(-point[own], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "by hand",
        "student",
        "gamma",
        "icar",
        "vectors",
        "process by hand",
        "walks",
        "cut below",
        "positive start",
    ],
)
def test_simulation_based_calibration(name):
    model = observed(
        EFFECTS[name], ppl.HalfNormal(1) if name in ("by hand", "icar") else ppl.LogNormal(0, 0.5)
    )
    found = ppl.calibrate(model, runs=60, draws=200, warmup=100, chains=1, seed=0, progress=False, cores=1)
    assert found.passed, found
