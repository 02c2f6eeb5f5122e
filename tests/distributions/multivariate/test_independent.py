"""Events of several independent values, alone and as the emissions of mixtures and hidden Markov models."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import ppl

RNG = np.random.default_rng(4)
MOVES, RATES = np.array([[0.8, 0.2], [0.4, 0.6]]), np.array([[1.0, 5], [0.2, 2]])  # (state, column)


@ppl.model
def observed(dist, y, shape=None):
    ppl.likelihood("y", dist(ppl.prior("a", ppl.Flat())), y, missing="omit", shape=shape)


def by_enumeration(logs):
    """The density of a series whose emissions have these log-densities, as (time, state)."""
    paths = np.array(list(itertools.product((0, 1), repeat=len(logs))))
    moves = np.log(MOVES[paths[:, :-1], paths[:, 1:]]).sum(1)
    return special.logsumexp(np.log(0.5) + moves + logs[np.arange(len(logs)), paths].sum(1))


@pytest.mark.parametrize(
    "emission",
    [
        lambda a: ppl.Independent(ppl.Exponential(a * RATES)),
        lambda a: ppl.Independent([ppl.Exponential(a * RATES[:, 0]), ppl.Gamma(1, a * RATES[:, 1])]),
        lambda a: [ppl.Independent(ppl.Exponential(a * row)) for row in RATES],
    ],
)
def test_a_hidden_markov_model_with_two_values_a_step(emission, assert_gradient):
    y = RNG.exponential(size=(7, 2))
    y[2], y[4, 1] = np.nan, np.nan
    model = observed(lambda a: ppl.HiddenMarkov(MOVES, emission(a)), y)
    expected = by_enumeration(np.nansum(stats.expon(0, 1 / RATES).logpdf(y[:, None]), -1))
    assert model.log_density({"a": 1.0}) == pytest.approx(expected)
    assert_gradient(model, {"a": 1.3})
    assert model.log_density({"a": -1.0}) == -np.inf


def test_a_table_is_not_taken_for_many_short_series():
    y = RNG.exponential(size=(50, 2))
    for emission in (ppl.Exponential(RATES), ppl.Exponential(RATES[:, 0])):
        with pytest.raises(ValueError, match=r"50 series of 2 steps.*Independent"):
            ppl.HiddenMarkov(MOVES, emission).logp(y)
    expected = [by_enumeration(stats.expon(0, 1 / RATES).logpdf(row[:, None])) for row in y]
    np.testing.assert_allclose(ppl.HiddenMarkov(MOVES, ppl.Exponential(RATES), steps=2).logp(y), expected)


def test_a_mixture_of_unlike_columns(assert_moments):
    means, limits = np.array([1.0, 6]), np.array([2.0, 10])
    dist = ppl.Mixture([0.5, 0.5], ppl.Independent([ppl.Poisson(means), ppl.Uniform(0, limits)]))
    expected = special.logsumexp(np.log(0.5) + stats.poisson(means).logpmf(3) - np.log(limits))
    np.testing.assert_allclose(dist.logp([[3, 1.5], [3.5, 1.5]]), [expected, -np.inf])
    assert_moments(dist.sample(1, 8000), [3.5, 3], [[3.5 + 6.25, 5], [5, 104 / 24 + 4]])


def test_bounds_that_differ_by_component_and_column():
    dist = ppl.Mixture([0.5, 0.5], ppl.Independent(ppl.Uniform(0, [[1, 8, 1], [4, 2, 1]])))
    np.testing.assert_allclose(
        np.exp(dist.logp([[3, 1, 0.5], [0.5, 5, 0.5], [3, 5, 0.5]])), [1 / 16, 1 / 16, 0]
    )


def test_log_likelihood_scores_each_event(fitted):
    y = RNG.normal(size=(5, 3))
    model = observed(lambda a: ppl.Independent(ppl.Normal(a, 2)), y)
    scores = ppl.log_likelihood(model, fitted(model, a=0.3)).log_likelihood["y"].values[0, 0]
    np.testing.assert_allclose(scores, stats.norm(0.3, 2).logpdf(y).sum(1))


def test_a_list_as_a_prior_is_refused():
    model = ppl.model(lambda: ppl.prior("x", ppl.Independent([ppl.Normal(), ppl.Gamma(1, 1)])))
    with pytest.raises(ValueError, match="a prior for each"):
        ppl.sample(model())
