"""A block's prior and likelihood apart, and its forks."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.engine.initialize import start_chain
from ppl.engine.sampler import Assigned
from ppl.lowering.density import density_of
from ppl.lowering.space import space_of

COV, Y = np.array([[2.0, 0.6], [0.6, 1.0]]), np.array([0.3, 2.0])


@ppl.model
def nested():
    scale = ppl.prior("scale", ppl.Gamma(3, 2))
    centre = ppl.prior("centre", ppl.Normal(1, scale))
    x = ppl.prior("x", ppl.MvNormal(centre * np.array([1, -1]), COV))
    ppl.likelihood("y", ppl.Normal(x, 0.5), Y)


def target_of(*names):
    model = nested()
    blocks = [Assigned(own, ppl.Sampler()) for own in (names, tuple(set(model.latents) - set(names))) if own]
    init = model.given({"scale": 2.0, "centre": 0.7, "x": [0.1, 0.2]}, "init")
    return start_chain(density_of(space_of(model)), blocks, np.random.SeedSequence(0), init).sweep.targets[0]


def test_prior_and_likelihood_are_the_two_parts_of_the_density():
    target, points = target_of("scale"), np.array([[-0.5], [0.9]])
    priors = stats.gamma.logpdf(np.exp(points[:, 0]), 3, scale=0.5) + points[:, 0]
    likelihoods = stats.norm.logpdf(0.7, 1, np.exp(points[:, 0]))
    for method, exact in (
        ("log_prior", priors),
        ("log_likelihood", likelihoods),
        ("log_density", priors + likelihoods),
    ):
        assert np.diff([getattr(target, method)(x) for x in points]) == pytest.approx(np.diff(exact))


def test_prior_draws_follow_the_other_blocks(assert_moments):
    target, rng = target_of("x"), np.random.default_rng(0)
    assert target.gaussian_prior_mean() == pytest.approx([0.7, -0.7])
    assert_moments([target.draw_prior(rng) for _ in range(4000)], [0.7, -0.7], COV)


def test_prior_draws_follow_their_parents_in_the_block(assert_moments):
    target, rng = target_of("x", "centre"), np.random.default_rng(0)
    loadings = np.array([1, -1, 1])
    covariance = 4 * np.outer(loadings, loadings) + np.pad(COV, (0, 1))
    assert_moments([target.draw_prior(rng) for _ in range(4000)], loadings, covariance)


@pytest.mark.parametrize("names", [("scale",), ("centre", "x")])
def test_only_independent_gaussian_priors_have_a_mean(names):
    assert target_of(*names).gaussian_prior_mean() is None


def test_a_fork_moves_the_chain_s_own_values():
    target = target_of("x")
    fork = target.fork(sampler := ppl.samplers.Slice())
    assert fork is target.fork(sampler) and np.shares_memory(fork.targets[0].position, target.position)
