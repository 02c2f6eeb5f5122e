"""Gaps inside a series or a vector: integrated out of the likelihood, and imputed given what is present."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import ppl

Y = np.array([0.4, -0.3, np.nan, 1.2, np.nan, np.nan, 0.1, 2.0])
COV = 0.6 ** abs(np.arange(10)[:, None] - np.arange(10))
LAGS = (0.5 * np.eye(10, k=-1) - 0.4 * np.eye(10, k=-2)) * (np.arange(10) >= 2)[:, None]
SPREAD = np.linalg.inv(np.eye(10) - LAGS)
LAWS = [
    (lambda s, n: ppl.MvNormal(0.2, s**2 * COV[:n, :n]), np.full(10, 0.2), COV),
    (lambda s, n: ppl.MvNormal(0.2, tau=np.linalg.inv(COV[:n, :n]) / s**2), np.full(10, 0.2), COV),
    (
        lambda s, n: ppl.AR([0.3, 0.5, -0.4], s, constant=True, init_dist=ppl.Normal(0.3, s)),
        SPREAD @ np.full(10, 0.3),
        SPREAD @ SPREAD.T,
    ),
    (
        lambda s, n: ppl.GaussianRandomWalk(0, s, init_dist=ppl.Normal(0, s)),
        np.zeros(10),
        np.tri(10) @ np.tri(10).T,
    ),
]


@ppl.model
def observed(law, length, y=None):
    dims = {"time": length} if np.ndim(y) < 2 else None
    ppl.likelihood("y", law(ppl.prior("s", ppl.HalfFlat()), length), y, dims=dims, missing="omit")


@pytest.mark.parametrize(("law", "mean", "cov"), LAWS)
def test_normal_gaps(law, mean, cov, fitted, assert_moments, assert_gradient):
    model, seen = observed(law, 8, Y), np.flatnonzero(~np.isnan(Y))
    inner = 0.49 * cov[np.ix_(seen, seen)]
    expected = stats.multivariate_normal(mean[seen], inner).logpdf(Y[seen])
    assert model.log_density({"s": 0.7}) == pytest.approx(expected)
    assert_gradient(model, {"s": 0.7})
    fit = fitted(model, s=0.7)
    assert ppl.log_likelihood(model, fit).log_likelihood["y"].values[0, 0].sum() == pytest.approx(expected)
    for target, unseen in ((model, [2, 4, 5]), (observed(law, 10), [2, 4, 5, 8, 9])):
        draws = ppl.predict(target, fit, seed=1).posterior_predictive["y"].values[0][:, unseen]
        cross = 0.49 * cov[np.ix_(unseen, seen)]
        gain = cross @ np.linalg.inv(inner)
        rest = 0.49 * cov[np.ix_(unseen, unseen)] - gain @ cross.T
        assert_moments(draws, mean[unseen] + gain @ (Y - mean[:8])[seen], rest)


def test_rows_with_different_gaps(fitted, assert_moments):
    y = np.array([[np.nan, 2.0, np.nan], [0.3, 0.1, -1.0], [np.nan] * 3, [0.5, np.nan, 1.5]])
    model = observed(lambda s, n: ppl.MvStudentT(9, scale=s * COV[:3, :3]), 3, y)
    parts = [
        (row[keep], COV[np.ix_(keep, keep)]) for row, keep in zip(y[[0, 1, 3]], ([1], [0, 1, 2], [0, 2]))
    ]
    expected = sum(stats.multivariate_t(shape=2 * cov, df=9).logpdf(row) for row, cov in parts)
    assert model.log_density({"s": 2.0}) == pytest.approx(expected)
    draws = ppl.predict(model, fitted(model, s=2.0), seed=1).posterior_predictive["y"].values[0]
    assert_moments(draws[:, 0, ::2], 1.2, (9 + 2) / (9 + 1 - 2) * 2 * 0.64 * np.eye(2))
    assert_moments(draws[:, 2], 0, 9 / 7 * 2 * COV[:3, :3])


def test_hidden_markov_gaps(fitted, assert_moments, assert_gradient):
    moves, y = np.array([[0.9, 0.1], [0.3, 0.7]]), np.ma.masked_equal([-1, 5, -1, 4, 0], -1)

    def law(s, n):
        return ppl.HiddenMarkov(moves, ppl.Poisson([s, 4]))

    paths = np.array(list(itertools.product(range(2), repeat=5)))
    rates = np.array([0.7, 4])[paths]
    logs = stats.poisson(rates[:, ~y.mask]).logpmf(y.compressed()).sum(1)
    logs += np.log(moves[paths[:, :-1], paths[:, 1:]]).sum(1) + np.log(0.5)
    model, chances = observed(law, 5, y), special.softmax(logs)
    assert model.log_density({"s": 0.7}) == pytest.approx(special.logsumexp(logs))
    assert_gradient(model, {"s": 0.7})
    np.testing.assert_allclose(law(0.7, 5).state_probabilities(y)[:, 1], chances @ paths)
    draws = ppl.predict(model, fitted(model, s=0.7), seed=1).posterior_predictive["y"].values[0]
    mean = chances @ rates[:, y.mask]
    centred = rates[:, y.mask] - mean
    assert_moments(draws[:, y.mask], mean, np.diag(mean) + centred.T * chances @ centred)


def test_an_autoregression_needs_its_first_values():
    with pytest.raises(ValueError, match="first 2 of its values"):
        observed(LAWS[2][0], 7, Y[1:])


def test_an_explosive_autoregression_is_continued_without_cancellation(fitted, assert_moments):
    def law(s, n):
        return ppl.AR(1.5, s)

    fit = fitted(observed(law, 200, np.ones(200)), s=0.7)
    draws = ppl.predict(observed(law, 201), fit, seed=1).posterior_predictive["y"].values
    assert_moments(draws[..., -1], 1.5, [[0.49]])


def test_a_series_with_no_data_is_drawn_whole(fitted, assert_moments):
    law, mean, cov = LAWS[2]
    model = observed(law, 8, np.stack([Y, np.full(8, np.nan)]))
    assert model.log_density({"s": 0.7}) == pytest.approx(observed(law, 8, Y).log_density({"s": 0.7}))
    draws = ppl.predict(model, fitted(model, s=0.7), seed=1).posterior_predictive["y"].values[0]
    assert_moments(draws[:, 1], mean[:8], 0.49 * cov[:8, :8])
