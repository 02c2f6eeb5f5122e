import itertools

import numpy as np
import pytest
from scipy import stats

import ppl


@ppl.model
def ising(shape, beta, values=(-1, 1)):
    x = ppl.field("x", ppl.Lattice(shape, periodic=True), values=values)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)


@pytest.mark.parametrize("sites", [4, 17])
def test_a_ring_against_its_transfer_matrix(sites):
    exact = ppl.enumerate_states(ising((sites,), 0.5))
    large, small = 2 * np.cosh(0.5), 2 * np.sinh(0.5)
    z = large**sites + small**sites
    assert exact.log_z == pytest.approx(np.log(z))
    energy = -sites * (large ** (sites - 1) * small + small ** (sites - 1) * large) / z
    assert exact.expectation("H") == pytest.approx(energy)
    np.testing.assert_allclose(exact.expectation("x"), np.zeros(sites), atol=1e-12)
    assert exact.marginal("H")[-sites] == pytest.approx(2 * np.exp(sites / 2) / z)


def test_priors_with_data_against_a_sum_by_hand():
    @ppl.model
    def counted():
        n = ppl.prior("n", ppl.DiscreteUniform(2, 4))
        k = ppl.prior("k", ppl.Binomial(n, 0.3), shape=2)
        ppl.likelihood("y", ppl.Normal(k.sum(), 2), 5.5)
        ppl.derived("spare", np.sqrt(n - k))

    states = np.array(list(itertools.product(range(2, 5), range(5), range(5))))
    n, k = states[:, :1], states[:, 1:]
    joint = stats.binom.pmf(k, n, 0.3).prod(axis=1) * stats.norm.pdf(5.5, k.sum(axis=1), 2) / 3
    exact = ppl.enumerate_states(counted())
    assert exact.log_z == pytest.approx(np.log(joint.sum()))
    np.testing.assert_array_equal(exact.values("k"), k)
    np.testing.assert_allclose(exact.probabilities, law := joint / joint.sum())
    np.testing.assert_allclose(exact.expectation("spare"), law @ np.sqrt(np.maximum(n - k, 0)))
    assert exact.expectation(lambda s: s["k"][:, 0] == s["n"]) == pytest.approx(law @ (k[:, 0] == n[:, 0]))
    assert exact.marginal("n") == pytest.approx({m: law @ (n[:, 0] == m) for m in (2, 3, 4)})


def test_counts_with_a_fixed_sum():
    exact = ppl.enumerate_states(ppl.model(lambda: ppl.prior("k", ppl.Multinomial(5, [0.2, 0.3, 0.5])))())
    assert exact.log_z == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(exact.expectation("k"), [1, 1.5, 2.5])


def test_refusals():
    @ppl.model
    def one(dist, shape=None, data=(0.0,)):
        x = ppl.prior("x", dist, shape=shape)
        ppl.likelihood("y", ppl.Cauchy(x.sum(), 1), data)

    for model, message in [
        (ising((1000, 1000), 0.3), r"2\^1e\+06 states"),
        (one(ppl.Bernoulli(0.5), 24, np.arange(1e4)), "operations"),
        (one(ppl.Uniform(0, 1)), "'x' is continuous"),
        (one(ppl.Poisson(2)), "'x' is unbounded"),
        (
            ppl.model(lambda: ppl.factor("f", np.log(0.0 * ppl.prior("x", ppl.Bernoulli(0.5)))))(),
            "zero at every",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.enumerate_states(model)
    exact = ppl.enumerate_states(ising((3,), 0.3))
    with pytest.raises(ValueError, match="not in the model"):
        exact.expectation("m")
    with pytest.raises(ValueError, match="one number"):
        exact.marginal("x")
    with pytest.raises(ValueError, match="for each state"):
        exact.expectation(lambda s: s["x"].sum())
