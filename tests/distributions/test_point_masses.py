"""Distributions with both point masses and a density, the edges of supports, and huge counts."""

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import ppl

NARROW, WIDE = stats.norm(0.2, 0.7), stats.norm(1, 2)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_mixture_adds_no_density_to_a_point_mass(stacked):
    mu, sigma, upper = [0.2, 1], [0.7, 2], [0.5, 3]
    parts = [ppl.Censored(ppl.Normal(m, s), upper=u) for m, s, u in zip(mu, sigma, upper)]
    dist = ppl.Mixture([0.3, 0.7], ppl.Censored(ppl.Normal(mu, sigma), upper=upper) if stacked else parts)
    expected = [
        0.3 * NARROW.pdf(0) + 0.7 * WIDE.pdf(0),
        0.3 * NARROW.sf(0.5),
        0.7 * WIDE.pdf(1),
        0.7 * WIDE.sf(3),
    ]
    np.testing.assert_allclose(dist.logp([0, 0.5, 1, 3]), np.log(expected))
    np.testing.assert_allclose(ppl.Censored(dist, upper=3).logp([0, 0.5, 1, 3]), np.log(expected))
    np.testing.assert_allclose(
        ppl.Censored(dist, upper=0.5).logp(0.5), np.log(0.3 * NARROW.sf(0.5) + 0.7 * WIDE.sf(0.5))
    )


def test_censoring_keeps_a_point_mass_at_its_bound():
    twice = ppl.Censored(ppl.Censored(ppl.Normal(1, 2), -1, 0.5), -1, 0.5)
    np.testing.assert_allclose(twice.logp([-1, 0, 0.5]), [WIDE.logcdf(-1), WIDE.logpdf(0), WIDE.logsf(0.5)])
    assert ppl.Censored(ppl.HurdleGamma(0.7, 2, 3), upper=0).logp(0) == pytest.approx(0, abs=1e-14)


def test_each_edge_of_a_beta_follows_its_own_shape():
    @ppl.model
    def shares(y):
        ppl.likelihood("y", ppl.Beta(1, ppl.prior("b", ppl.Exponential(1))), y)

    assert shares([0.0]).log_density({"b": 4}) == pytest.approx(np.log(4) - 4)
    with pytest.raises(ValueError, match="below 1, but have 1 at row 1"):
        shares([0.2, 1.0])


@pytest.mark.parametrize(("mu", "alpha"), [(3e12, 2.5), (3e9, 400.0), (2e5, 1e17), (0.0, 2.0)])
def test_negative_binomial_at_huge_counts(mu, alpha):
    counts = [0, 7, round(1.001 * max(mu, 2e5))]
    with mp.workdps(60):
        m, a = mp.mpf(mu), mp.mpf(alpha)
        exact = [mp.log(mp.binomial(k + a - 1, k) * (a / (a + m)) ** a * (m / (a + m)) ** k) for k in counts]
    np.testing.assert_allclose(
        ppl.NegativeBinomial(mu, alpha).logp(counts), np.array(exact, float), 1e-9, 1e-12
    )


def test_a_name_in_a_distribution_points_to_prior():
    with pytest.raises(TypeError, match=r"ppl.prior\('a', ppl.Normal"):
        ppl.Normal("a", 0)
