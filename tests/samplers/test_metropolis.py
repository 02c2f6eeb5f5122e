import numpy as np
import pytest
from scipy import sparse, stats

import ppl
from ppl.samplers import Metropolis

WEIGHTS = np.array([1.0, 4.0, 0.0, 8.0, 3.0])


@ppl.model
def single(dist, shape=None):
    ppl.prior("x", dist, shape=shape)


@ppl.model
def weighted(weights, lowest=0):
    x = ppl.prior("x", ppl.DiscreteUniform(lowest, lowest + len(weights) - 1))
    ppl.factor("weight", np.log(ppl.constant(weights)[x - lowest]))


def assert_close(idata, g, truth):
    found = ppl.expectation(idata, g)
    assert np.all(abs(found.mean - truth) <= 4 * found.mcse), (found, truth)
    assert np.all(found.ess > 400)


@pytest.mark.parametrize(
    "proposal",
    [
        ppl.Normal(0, 0.8),
        ppl.Normal([0.3, -0.2, 0.1, 0], 0.8),
        ppl.Uniform(-0.8, 1.3),
        ppl.Gumbel(0, 0.6),
        lambda x: ppl.LogNormal(np.log(x), 0.6),
        lambda x: ppl.Gamma(4, 4 / x),
        lambda x: ppl.Exponential(0.7),
        lambda x: ppl.Normal(x + 0.25 * (2 / x - 2), 0.7),  # Langevin.
        lambda x: ppl.Uniform(x / 2, 2.5 * x),
    ],
)
def test_the_hastings_ratio_is_derived(proposal):
    idata = ppl.sample(single(ppl.Gamma(3, 2), 4), Metropolis(proposal), draws=40_000, seed=1)
    assert_close(idata, "x", 1.5)
    assert_close(idata, lambda p: (p["x"] - 1.5) ** 2, 0.75)


@pytest.mark.parametrize(
    ("dist", "proposal", "mean"),
    [
        (ppl.Poisson(3.5), ppl.DiscreteUniform(-2, 3), 3.5),
        (ppl.Poisson(3.5), lambda k: ppl.Poisson(k + 0.5), 3.5),
        (ppl.Binomial(6, 0.3), ppl.DiscreteUniform(-9, 9), 1.8),
        (ppl.Categorical([0.2, 0.3, 0.5]), ppl.DiscreteUniform(-3, 2), 1.3),
        (
            ppl.Categorical([0.2, 0.3, 0.5]),
            lambda k: ppl.Categorical(ppl.constant(np.eye(3) * 0.4 + 0.2)[k]),
            1.3,
        ),
        (ppl.Beta(2, 5), ppl.Cauchy(0, 0.3), 2 / 7),
        (ppl.Dirichlet([2, 3, 5]), lambda p: ppl.Dirichlet(1 + 20 * p), [0.2, 0.3, 0.5]),
        (ppl.Multinomial(9, [0.2, 0.3, 0.5]), lambda k: ppl.Multinomial(9, (k + 1) / 12), [1.8, 2.7, 4.5]),
    ],
)
def test_other_supports(dist, proposal, mean):
    init = {"x": [3, 3, 3]} if isinstance(dist, ppl.Multinomial) else None
    assert_close(ppl.sample(single(dist), Metropolis(proposal), draws=10_000, init=init, seed=2), "x", mean)


def test_acceptance_on_a_normal_is_known():
    idata = ppl.sample(single(ppl.Normal(3, 2)), Metropolis(ppl.Normal(0, 5)), draws=20_000, seed=3)
    for name in ("accepted", "acceptance_rate"):
        found = ppl.expectation(idata, name, group="sample_stats")
        assert abs(found.mean - 2 / np.pi * np.arctan(2 * 2 / 5)) < 4 * found.mcse
    np.testing.assert_allclose(idata.sample_stats["lp"], stats.norm.logpdf(idata.posterior["x"], 3, 2))


@ppl.model
def dependent():
    z = ppl.prior("z", ppl.Bernoulli(0.3))
    x = ppl.prior("x", ppl.Uniform(0, 1 + z))
    ppl.prior("y", ppl.Normal(2 * x, 0.5), shape=2)


@pytest.mark.parametrize("joint", [ppl.Normal(0, [0.4, 0.8, 0.8]), lambda v: ppl.Normal(0.9 * v, 0.6)])
def test_blocks(joint):
    samplers = {"z": Metropolis([[0.1, 0.9], [0.6, 0.4]]), ("x", "y"): Metropolis(joint)}
    one, two = (ppl.sample(dependent(), samplers, draws=30_000, seed=4, cores=cores) for cores in (1, 2))
    np.testing.assert_array_equal(one.posterior["y"], two.posterior["y"])
    assert_close(one, "z", 0.3)
    assert_close(one, "y", 1.3)


@pytest.mark.parametrize(("form", "lowest"), [(np.array, 0), (sparse.csc_matrix, -2)])
def test_simulated_transitions_match_the_exact_matrix(form, lowest):
    proposal = np.random.default_rng(0).random((5, 5))
    proposal[1, 3] = proposal[4, 4] = 0
    proposal /= proposal.sum(axis=1, keepdims=True)
    idata = ppl.sample(weighted(WEIGHTS, lowest), Metropolis(form(proposal)), draws=50_000, seed=5)
    counts = ppl.finite.transition_counts(idata.posterior["x"] - lowest, 5).toarray()
    exact, visits = (
        ppl.finite.metropolis_matrix(WEIGHTS, proposal).toarray(),
        counts.sum(axis=1, keepdims=True),
    )
    assert visits[2] == 0
    assert (abs(counts - visits * exact) <= 4 * np.sqrt(visits * exact * (1 - exact))).all()


def test_small_steps_on_a_mixture_draw_a_warning():
    target = ppl.Mixture([0.3, 0.7], [ppl.Normal(-20, 10), ppl.Normal(20, 10)])
    for seed in range(10):
        with pytest.warns(ppl.SamplingWarning):
            ppl.sample(single(target), Metropolis(ppl.Normal(0, 1)), seed=seed)


RING = (np.roll(np.eye(5), 1, axis=1) + np.roll(np.eye(5), -1, axis=1)) / 2


@pytest.mark.parametrize(
    ("model", "proposal", "message"),
    [
        (weighted([1, 0, 2, 3, 0], 10), RING, "from state 10 it cannot reach states 12, 13,"),
        (weighted([1, 0, 2, 3]), ppl.DiscreteUniform(-1, 1), "from state 0 it cannot reach states 2, 3,"),
        (weighted([1, 2, 3]), lambda k: ppl.Bernoulli(0.5), "cannot reach state 2,"),
        (single(ppl.Categorical([0.3, 0.3, 0.4]), 2), lambda k: ppl.Bernoulli(0.5), "from 0 to 1, but"),
        (single(ppl.Binomial(1500, 0.5)), lambda k: ppl.DiscreteUniform(700, 760), "from 700 to 760, but"),
        (single(ppl.Uniform(0, 1), 2), lambda x: ppl.Uniform(0, [1, 0.5]), "from 0 to 0.5, but"),
        (single(ppl.Normal(0, 1), 2), ppl.Uniform([-1, 0], 1), "only one sign"),
        (weighted([1, 2]), RING, "5 states, but 'x' takes the values from 0 to 1"),
        (single(ppl.Binomial(4, 0.5), 2), RING, "moves one number"),
        (single(ppl.Poisson(2)), ppl.Normal(0, 1), "cannot move 'x'"),
        (single(ppl.Poisson(2)), lambda k: ppl.Normal(k, 1), "continuous, but 'x' is discrete"),
        (single(ppl.Normal(0, 1)), ppl.Exponential(1), "only one sign"),
        (single(ppl.Normal(0, 1)), lambda x: ppl.LogNormal(np.log(x), 1), "only reaches from 0 to inf"),
        (single(ppl.Normal(0, 1), 3), ppl.Normal(0, [1, 2]), r"shape \(2,\), but the block 'x' has \(3,\)"),
        (single(ppl.Normal(0, 1)), ppl.Normal(0, -1), "sigma must be"),
        (single(ppl.Normal(0, 1)), ppl.Flat(), "improper"),
        (single(ppl.Normal(0, 1)), lambda x: x + 1, "must return a distribution"),
        (single(ppl.Normal(0, 1)), 0.5, "A proposal is"),
        (single(ppl.Dirichlet([1, 2, 3])), ppl.Normal(0, 0.1), "surface"),
        (single(ppl.Uniform(0, 1), 3), lambda x: ppl.Dirichlet(1 + x), "surface"),
    ],
)
def test_bad_proposals(model, proposal, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppl.sample(model, Metropolis(proposal))
