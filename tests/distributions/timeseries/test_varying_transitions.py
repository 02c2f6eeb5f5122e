"""A hidden Markov model with a matrix for each step, against a sum over all paths."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import ppl

RNG = np.random.default_rng(2)
LOGITS, MEANS, Y = 1.5 * RNG.normal(size=(5, 3, 3)), np.array([-1.0, 0.5, 2]), RNG.normal(size=5)
MATRICES, PATHS = special.softmax(LOGITS, -1), np.array(list(itertools.product(range(3), repeat=5)))


def joint(y, matrices=MATRICES):
    """The probability of each path with the values of y that are present."""
    moves = matrices[np.arange(4), PATHS[:, :-1], PATHS[:, 1:]].prod(1) / 3
    return moves * np.nanprod(stats.norm(MEANS[PATHS]).pdf(y), 1)


def by_step(weights):
    return np.einsum("p,ptk->tk", weights / weights.sum(), np.eye(3)[PATHS])


@pytest.mark.parametrize("allowed", [np.ones((3, 3)), np.tri(3)])
def test_the_density_and_the_states(allowed):
    matrices = MATRICES * allowed / (MATRICES * allowed).sum(-1, keepdims=True)
    chain, weights = ppl.HiddenMarkov(matrices, ppl.Normal(MEANS), time_varying=True), joint(Y, matrices)
    np.testing.assert_allclose(chain.logp([Y, -Y]), np.log([weights.sum(), joint(-Y, matrices).sum()]))
    np.testing.assert_allclose(chain.state_probabilities(Y), by_step(weights), atol=1e-12)
    np.testing.assert_array_equal(chain.likeliest_states(Y), PATHS[weights.argmax()])
    np.testing.assert_allclose(np.exp(chain.states(Y).logp(PATHS)), weights / weights.sum(), atol=1e-12)


@ppl.model
def driven(steps, y=None):
    matrices = ppl.softmax(ppl.prior("strength", ppl.Normal()) * LOGITS[:steps])
    chain = ppl.HiddenMarkov(matrices, ppl.Normal(MEANS), time_varying=True)
    ppl.likelihood("y", chain, y, dims={"time": steps})


def test_the_gradient_replicates_and_forecasts(fitted, assert_gradient):
    assert_gradient(driven(5, Y), {"strength": 0.7})
    simulated = ppl.simulate(driven(5), draws=4000, given={"strength": 1}, seed=1).prior_predictive["y"]
    ahead = ppl.predict(driven(5), fitted(driven(3, Y[:3]), strength=1.0), seed=1).posterior_predictive["y"]
    for draws, seen in ((simulated, 0), (ahead, 3)):
        values = draws.values.reshape(-1, 5)[:, seen:]
        expected = by_step(joint(np.where(np.arange(5) < seen, Y, np.nan)))[seen:] @ MEANS
        np.testing.assert_array_less(abs(values.mean(0) - expected), 4 * stats.sem(values))


def test_a_wrong_number_of_matrices_is_refused():
    with pytest.raises(ValueError, match="4 transition matrices for 5 steps"):
        ppl.HiddenMarkov(MATRICES[:4], ppl.Normal(MEANS), time_varying=True).logp(Y)
    with pytest.raises(ValueError, match="pass time_varying=True"):
        ppl.model(lambda: ppl.likelihood("y", ppl.HiddenMarkov(MATRICES, ppl.Normal(MEANS)), Y))()
