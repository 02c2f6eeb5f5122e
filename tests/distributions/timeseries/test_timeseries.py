"""Series against their joint normal laws, against sums over all paths, and against Python loops."""

import itertools
import pickle

import numpy as np
import pytest
from scipy import special, stats

import ppl

RNG = np.random.default_rng(4)


def joint(intercept, weights, sigma, length):
    """The mean and covariance of an autoregression whose first values are Normal(1, 2)."""
    order = len(weights)
    later = np.arange(length) >= order
    lags = sum(weight * np.eye(length, k=-k) for k, weight in enumerate(weights, 1)) * later[:, None]
    spread = np.linalg.inv(np.eye(length) - lags)
    root = spread * np.where(later, sigma, 2)
    return spread @ np.where(later, intercept, 1), root @ root.T


START = ppl.Normal(1, 2)
SERIES = [
    (lambda s: ppl.AR([0.3, 0.5, -0.4], s, constant=True, init_dist=START), 0.3, [0.5, -0.4]),
    (lambda s: ppl.AR([0.5, -0.4], s, init_dist=ppl.MvNormal(1, 4 * np.eye(2))), 0, [0.5, -0.4]),
    (lambda s: ppl.AR(0.8, tau=s**-2, init_dist=START), 0, [0.8]),
    (lambda s: ppl.GaussianRandomWalk(0.2, s, init_dist=START), 0.2, [1]),
]


@ppl.model
def observed(law, length, y=None):
    ppl.likelihood("y", law(ppl.prior("s", ppl.HalfFlat())), y, dims={"time": length})


@pytest.mark.parametrize(("law", "intercept", "weights"), SERIES)
def test_autoregressions_are_their_joint_normals(law, intercept, weights, fitted, assert_moments):
    mean, cov = joint(intercept, weights, 0.7, 7)
    draws = law(0.7).sample(1, (8000, 7))
    assert_moments(draws, mean, cov)
    np.testing.assert_allclose(
        law(0.7).logp(draws[:3]), stats.multivariate_normal(mean, cov).logpdf(draws[:3])
    )
    y = draws[0, :4]
    fit = fitted(observed(law, 4, y), s=0.7)
    steps = ppl.log_likelihood(observed(law, 4, y), fit).log_likelihood["y"].values[0, 0]
    assert steps.shape == (4,)
    assert steps.sum() == pytest.approx(stats.multivariate_normal(mean[:4], cov[:4, :4]).logpdf(y))
    ahead = ppl.predict(observed(law, 7), fit, seed=1).posterior_predictive["y"].values[0]
    gain = np.linalg.solve(cov[:4, :4], cov[:4, 4:]).T
    assert (ahead[:, :4] == y).all()
    assert_moments(ahead[:, 4:], mean[4:] + gain @ (y - mean[:4]), cov[4:, 4:] - gain @ cov[:4, 4:])


def test_each_series_has_its_own_parameters():
    rho, sigma, first, x = RNG.normal(size=(3, 1)), RNG.random(3), RNG.normal(size=3), RNG.normal(size=(3, 5))
    expected = stats.norm(first).logpdf(x[:, 0]) + stats.norm(rho * x[:, :-1], sigma[:, None]).logpdf(
        x[:, 1:]
    ).sum(1)
    dist = ppl.AR(rho, sigma, init_dist=ppl.Normal(first, 1), steps=4)
    np.testing.assert_allclose(dist.logp(x), expected)
    assert dist.sample(1).shape == (3, 5)


@pytest.mark.parametrize("noncentered", [False, True])
def test_a_latent_series_is_smoothed_and_continued(noncentered):
    y = RNG.normal(size=6)

    @ppl.model
    def noisy(length, y=None):
        x = ppl.prior("x", SERIES[0][0](0.7), dims={"time": np.arange(length)}, noncentered=noncentered)
        ppl.likelihood("y", ppl.Normal(x, 0.5), y, dims="time")

    idata = ppl.predict(noisy(9), ppl.sample(noisy(6, y), seed=1, progress=False), seed=2)
    mean, cov = joint(0.3, [0.5, -0.4], 0.7, 9)
    exact = mean + cov[:, :6] @ np.linalg.solve(cov[:6, :6] + 0.25 * np.eye(6), y - mean[:6])
    found = ppl.expectation(idata, "y", group="posterior_predictive")
    np.testing.assert_array_less(abs(found.mean - exact), 4 * found.mcse)


@pytest.mark.parametrize("noncentered", [False, True])
def test_a_latent_series_may_start_in_a_bounded_set(noncentered):
    law = ppl.GaussianRandomWalk(init_dist=ppl.Exponential([0.5, 2]))
    model = ppl.model(lambda: ppl.prior("x", law, shape=(2, 3), noncentered=noncentered))()
    found = ppl.expectation(
        ppl.sample(model, ppl.samplers.NUTS(target_accept=0.9), seed=1, progress=False), "x"
    )
    np.testing.assert_array_less(abs(found.mean - [[2], [0.5]]), 4 * found.mcse)


def garch(s):
    return ppl.Recursive(lambda v: ppl.Normal(0, np.sqrt(v)), lambda v, y: s + 0.2 * y**2 + 0.3 * v, 2)


def test_a_recursive_series(fitted, assert_moments, assert_gradient):
    y, variances = np.array([0.5, -2.0, 1.5]), [2.0]
    for value in y:
        variances.append(0.4 + 0.2 * value**2 + 0.3 * variances[-1])
    model = pickle.loads(pickle.dumps(observed(garch, 3, y)))
    assert model.log_density({"s": 0.4}) == pytest.approx(
        stats.norm(0, np.sqrt(variances[:3])).logpdf(y).sum()
    )
    assert_gradient(model, {"s": 0.4})
    ahead = ppl.predict(observed(garch, 5), fitted(model, s=0.4), seed=1).posterior_predictive["y"].values[0]
    assert_moments(ahead[:, 3:], 0, np.diag([variances[3], 0.4 + 0.5 * variances[3]]))
    assert_moments(garch(0.4).sample(1, (8000, 3)), 0, np.diag([2, 1.4, 1.1]))


def test_recursive_counts_with_covariates(assert_moments):
    dist = ppl.Recursive(lambda last, x: ppl.Poisson(x + last / 2), lambda _, y, x: y, [0, 2], xs=[1.0, 3.0])
    assert dist.logp([[2, 0], [1, 4]]) == pytest.approx(
        stats.poisson([1, 2, 4, 3]).logpmf([2, 0, 1, 4]).sum()
    )
    cov = np.diag([1, 2, 3.75, 4.5]) + np.diag([0.5, 1], 2) + np.diag([0.5, 1], -2)
    assert_moments(dist.sample(1, 8000), [1, 2, 3.5, 4], cov)


def all_paths(transition, initial, logs):
    """Every path of states, and the log of its joint density with the data."""
    paths = np.array(list(itertools.product(range(len(initial)), repeat=len(logs))))
    with np.errstate(divide="ignore"):
        moves = np.log(initial[paths[:, 0]]) + np.log(transition[paths[:, :-1], paths[:, 1:]]).sum(1)
    return paths, moves + logs[np.arange(len(logs)), paths].sum(1)


CHAINS = [
    (np.array([[0.8, 0.2], [0.4, 0.6]]), np.array([0.3, 0.7]), [0.2, 1.9, 0.7, 2.5, -1.0]),
    (np.array([[0.8, 0.2], [0.4, 0.6]]), np.array([1.0, 0.0]), [900.0]),
    # Outliers that make the only possible explanation underflow, for a while.
    (np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]]), np.array([1.0, 0, 0]), [0.0, 900, 1.0, -1500, 0.8]),
    (RNG.dirichlet(np.ones(8), 8), RNG.dirichlet(np.ones(8)), [0.3, 5.0, 2.2]),
]


@pytest.mark.parametrize(("transition", "initial", "y"), CHAINS)
def test_hidden_states_against_all_paths(transition, initial, y, fitted, assert_moments, assert_gradient):
    levels = np.arange(len(initial))
    paths, logs = all_paths(transition, initial, stats.norm(levels, 0.8).logpdf(np.c_[y]))
    chances = special.softmax(logs)

    def law(s):
        return ppl.HiddenMarkov(transition, ppl.Normal(levels, s), initial)

    dist, model = law(0.8), pickle.loads(pickle.dumps(observed(law, len(y), y)))
    assert dist.logp(y) == pytest.approx(special.logsumexp(logs))
    assert model.log_density({"s": 0.8}) == pytest.approx(special.logsumexp(logs))
    assert_gradient(model, {"s": 0.8})
    smoothed = np.einsum("p,ptk->tk", chances, paths[..., None] == levels)
    np.testing.assert_allclose(dist.state_probabilities(y), smoothed, atol=1e-9)
    np.testing.assert_array_equal(dist.likeliest_states(y), paths[logs.argmax()])
    np.testing.assert_allclose(np.exp(dist.states(y).logp(paths)), chances, atol=1e-9)
    centred = paths - chances @ paths
    assert_moments(dist.states(y).sample(1, 8000), chances @ paths, centred.T * chances @ centred)
    ahead = (
        ppl.predict(observed(law, len(y) + 2), fitted(model, s=0.8), seed=1).posterior_predictive["y"].values
    )
    last = smoothed[-1] @ transition @ transition
    assert_moments(ahead[..., -1], last @ levels, [[0.64 + last @ levels**2 - (last @ levels) ** 2]])


def test_hidden_states_with_latent_transitions_and_several_series(assert_gradient):
    y, rates = RNG.poisson(2, size=(3, 4)), np.linspace(1, 2, 4)
    values = {"moves": np.array([[0.8, 0.2], [0.4, 0.6]]), "rate": 3.0}

    @ppl.model
    def counts(recover=False):
        moves, rate = (
            ppl.prior("moves", ppl.Dirichlet(np.ones((2, 2)))),
            ppl.prior("rate", ppl.Exponential(0.5)),
        )
        chain = ppl.HiddenMarkov(moves, [ppl.Poisson(rates), ppl.Poisson(rate)])
        ppl.likelihood("y", chain, y)
        ppl.derived("chances", chain.state_probabilities(y))
        ppl.derived("best", chain.likeliest_states(y))
        if recover:
            ppl.likelihood("state", chain.states(y), None)

    emissions = stats.poisson(np.c_[rates, np.full(4, 3)]).logpmf(y[..., None])
    expected = sum(special.logsumexp(all_paths(values["moves"], np.full(2, 0.5), e)[1]) for e in emissions)
    assert counts().log_density(values) == pytest.approx(expected + np.log(0.5) - 1.5)
    assert_gradient(counts(), values)
    idata = ppl.predict(counts(True), ppl.sample(counts(), seed=1, progress=False), seed=1)
    gaps = idata.posterior_predictive["state"].values - idata.posterior["chances"].values[..., 1]
    np.testing.assert_array_less(abs(gaps.mean((0, 1))), 4 * gaps.std((0, 1)) / np.sqrt(4000))
    assert idata.posterior["best"].shape == (4, 1000, 3, 4)


def test_hidden_states_with_vector_emissions(assert_moments):
    (transition, initial, _), means, y = CHAINS[0], np.array([[0, 1.0], [2, -1]]), RNG.normal(size=(3, 2))
    dist = ppl.HiddenMarkov(transition, ppl.MvNormal(means, np.eye(2)), initial)
    logs = stats.norm(means).logpdf(y[:, None]).sum(-1)
    assert dist.logp(y) == pytest.approx(special.logsumexp(all_paths(transition, initial, logs)[1]))
    chances = initial @ transition
    centred = means - chances @ means
    assert_moments(
        dist.sample(1, (8000, 3))[:, 1], chances @ means, np.eye(2) + centred.T * chances @ centred
    )


def test_missing_observations_are_left_out_and_imputed(fitted, assert_moments):
    def law(s):
        return ppl.Normal(0, s)

    model = observed(law, 3, np.ma.masked_invalid([1, np.nan, 3]))
    assert model.log_density({"s": 1.0}) == pytest.approx(-6.837877066409)
    assert_moments(
        ppl.predict(model, fitted(model, s=2.0), seed=1).posterior_predictive["y"][..., 1].values, 0, [[4]]
    )
    with pytest.raises(ValueError, match=r"nan at row 1.*missing='omit'"):
        observed(law, 3, [1, np.nan, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.model(lambda: ppl.prior("x", ppl.GaussianRandomWalk()))(), "shape="),
        (lambda: ppl.AR([0.1, 0.2]).logp([1, 2]), "length 3 or more"),
        (lambda: ppl.AR([0.1], constant=True), "at least one lag"),
        (lambda: ppl.AR([0.1, 0.2], init_dist=ppl.Normal([0, 0, 0])), "2 first values"),
        (lambda: ppl.HiddenMarkov(np.eye(2), ppl.Normal([0, 1, 2])), "3 components"),
        (lambda: ppl.HiddenMarkov([[0.8, 0.4], [0.2, 0.6]], ppl.Normal([0, 1])).logp([0]), "sum of 1"),
        (lambda: ppl.Recursive(ppl.Normal, lambda s, y: [s, y], 0), "update returns shape"),
        (lambda: observed(garch, 3, np.ma.masked_invalid([1, np.nan, 3])), "part of an event"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
