"""Simulation-based calibration (Talts et al., 2018) of every distribution as a prior, under the default sampler.

The replicates of a row are the independent elements of one model, so a row is compiled and sampled once.
"""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions
from ppl.distributions.supports import Circle

REPLICATES, NOISE, LEVEL = 300, 0.7, 1e-5
COV = np.array([[1e-4, 0.99], [0.99, 1e4]])
TWO_PARTS_AND_AN_ISLAND = ppl.Graph(6, [(0, 1), (1, 2), (3, 4)], weights=[0.1, 10, 1])

# A prior, or a prior and the shape of one replicate.
ROWS = [
    (ppl.AR([0.5, 1.2, -0.3], 0.1, constant=True, init_dist=ppl.HalfNormal(2)), (5,)),
    ppl.AsymmetricLaplace(5, -3, 0.1),
    ppl.Bernoulli(0.03),
    ppl.Beta(0.1, 0.3),
    ppl.BetaBinomial(0.3, 0.2, 40),
    ppl.Binomial(5000, 0.999),
    ppl.CAR(3, [[0, 1, 0], [1, 0, 4], [0, 4, 0]], 0.99, 0.1),
    ppl.Categorical([0.6, 0, 0.01, 0.39]),
    ppl.Cauchy(-300, 0.01),
    ppl.Censored(ppl.Poisson(4), 2, 5),
    ppl.ChiSquared(0.4),
    ppl.Dirichlet([0.1, 0.2, 30]),
    ppl.DiscreteUniform(-3000, 5),
    ppl.ExGaussian(5, 0.01, 3),
    ppl.Exponential(1e6),
    ppl.Gamma(0.1, 1e-3),
    (ppl.GaussianRandomWalk(3, 0.1, init_dist=ppl.Normal(0, 1)), (4,)),
    ppl.GenExtreme(10, 2, -0.7),
    ppl.Geometric(0.01),
    ppl.Gumbel(1e3, 0.01),
    ppl.HalfCauchy(1e4),
    ppl.HalfNormal(1e-6),
    ppl.HalfStudentT(0.5, 3),
    (ppl.HiddenMarkov([[0.9, 0.1], [0, 1]], ppl.Normal([0, 2], [1, 0.7]), [0.8, 0.2]), (4,)),
    ppl.Hurdle(0.5, ppl.Binomial(9, 0.1)),
    ppl.HurdleNegativeBinomial(0.3, 5, 0.5),
    ppl.HurdlePoisson(0.9, 0.01),
    ppl.ICAR(TWO_PARTS_AND_AN_ISLAND, 30),
    ppl.Independent(ppl.Gamma([0.3, 5], 2)),
    ppl.InverseGamma(0.2, 1e-3),
    ppl.Laplace(50, 1e-3),
    ppl.LKJCholesky(4, 0.3),
    ppl.LKJCorr(3, 0.1),
    ppl.Logistic(-1e4, 300),
    ppl.LogNormal(-20, 8),
    ppl.Mixture([0.3, 0.7], [ppl.Exponential(1), ppl.LogNormal(1, 0.5)]),
    ppl.MvNormal([5, -500], COV),
    ppl.MvStudentT(3, mu=[0, 9], scale=[[1, -2], [-2, 9]]),
    ppl.NegativeBinomial(30, 0.3),
    ppl.Normal(1e4, 1e-3),
    ppl.NormalMixture([0.1, 0.9], [-2, 1], [1, 0.7]),
    (ppl.Ordered(ppl.Beta(0.5, 0.5)), (4,)),
    ppl.OrderedLogistic(3, [-2, 2.9, 3, 8]),
    ppl.OrderedProbit(3, [-2, 2.9, 3, 8], 2),
    ppl.Pareto(0.2, 1e3),
    ppl.Poisson(1e4),
    ppl.SkewNormal(-20, 3, 0.1),
    (ppl.StateSpace(transition=0.8, design=2, state_cov=1, obs_cov=0.1, initial_cov="stationary"), (4,)),
    ppl.StudentT(1.5, 10, 100),
    ppl.Truncated(ppl.Gamma(0.2, 1), upper=1e-3),
    ppl.TruncatedNormal(0, 1, lower=30),
    ppl.Uniform(1e6, 1e6 + 0.01),
    ppl.VonMises(2.5, 20),
    ppl.VonMises(np.pi, 0.5),
    ppl.Wald(30, 0.5, alpha=2),
    ppl.Weibull(0.1, 50),
    ppl.ZeroInflated(0.4, ppl.Geometric(0.2)),
    ppl.ZeroInflatedBinomial(0.5, 60, 0.9),
    ppl.ZeroInflatedNegativeBinomial(0.8, 20, 2),
    ppl.ZeroInflatedPoisson(0.5, 5),
    (ppl.ZeroSumNormal(1e-3, 2), (2, 3)),
    "Recursive",
]
# These cannot be calibrated: they have no draws, or no default sampler.
REFUSED = [
    (ppl.Flat(), "improper"),
    (ppl.HalfFlat(), "improper"),
    (ppl.DiscreteFlat(0), "improper"),
    (ppl.DirichletMultinomial(5, [0.2, 0.8]), "elements depend on each other"),
    (ppl.HurdleGamma(0.5, 2, 1), "point masses"),
    (ppl.HurdleLogNormal(0.5), "point masses"),
    (ppl.Multinomial(5, [0.2, 0.8]), "elements depend on each other"),
]


def name(row):
    return row if isinstance(row, str) else type(row[0] if isinstance(row, tuple) else row).__name__


def prior_of(row, count):
    """The distribution and the shape of `count` replicates, and the axis along which they lie."""
    if row == "Recursive":  # An ARCH series. Its time axis comes first.
        arch = ppl.Recursive(
            lambda x: ppl.Normal(0, np.sqrt(0.5 + 0.5 * x**2)), lambda _, x: x, np.zeros(count)
        )
        return arch, (3, count), 1
    dist, shape = row if isinstance(row, tuple) else (row, row.shape)
    return dist, (count, *shape), 0


@ppl.model
def noisy(dist, shape, signal=None, y=None):
    x = ppl.prior("x", dist, shape=shape)
    if signal is not None:
        ppl.likelihood("y", ppl.Normal(signal(x), NOISE), y)


def simulated(row, count, seed):
    dist, shape, _ = prior_of(row, count)
    return ppl.simulate(noisy(dist, shape), draws=1, seed=seed)["prior"]["x"].values[0, 0]


def calibration(row, truth_from=None):
    """The least p-value of the ranks of two elements and the log-likelihood."""
    dist, shape, axis = prior_of(row, REPLICATES)
    rng, truth = np.random.default_rng(1), simulated(truth_from or row, REPLICATES, 2)
    low, centre, high = np.quantile(simulated(row, 1000, 3), [0.1, 0.5, 0.9], axis, keepdims=True)
    width = np.where(high - low > 1e-12, high - low, 1) / 3

    def signal(x):  # Bounded, so that the data inform every prior alike.
        return np.sin(x) if isinstance(dist.support, Circle) else np.arctan((x - centre) / width)

    y = rng.normal(signal(truth), NOISE)
    draws = ppl.sample(noisy(dist, shape, signal, y), chains=2, draws=500, seed=4, progress=False)
    both = np.concatenate([truth[None], *draws["posterior"]["x"].values])
    values, misfits = (
        np.moveaxis(a, axis + 1, 1).reshape(len(a), REPLICATES, -1) for a in (both, y - signal(both))
    )
    p_values = []
    for statistic in (values[..., 0], values[..., -2 % values.shape[-1]], (misfits**2).sum(-1)):
        below, tied = (statistic < statistic[0]).mean(0), (statistic == statistic[0]).mean(0)
        p_values.append(stats.kstest(below + tied * rng.random(REPLICATES), "uniform").pvalue)
    return min(p_values)


def test_every_distribution_has_a_row():
    assert {*map(name, ROWS + REFUSED), "Distribution", "supports"} == set(distributions.__all__)


@pytest.mark.parametrize(("dist", "reason"), REFUSED, ids=map(name, REFUSED))
def test_what_cannot_be_calibrated_is_refused(dist, reason):
    with pytest.raises(ValueError, match=reason):
        dist.sample(1)
        ppl.sample(noisy(dist, None), progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
@pytest.mark.parametrize("row", ROWS, ids=name)
def test_ranks_are_uniform(row):
    assert calibration(row) > LEVEL


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_a_prior_with_distant_modes():
    assert calibration(ppl.ZeroInflatedPoisson(0.5, 40)) > LEVEL


@pytest.mark.slow
def test_a_prior_that_lacks_its_jacobian_fails():
    # Without the log transform's Jacobian, Gamma(3, 1) would be sampled as Gamma(2, 1).
    assert calibration(ppl.Gamma(2, 1), truth_from=ppl.Gamma(3, 1)) < LEVEL


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
@pytest.mark.parametrize("row", ROWS, ids=name)
def test_one_replicate_without_data_follows_its_prior(row):
    """Ranks notice a shift of about 0.3 standard deviations. Long chains on the prior notice a tenth of that."""
    dist, shape, axis = prior_of(row, 1)
    exact = simulated(row, 40_000, 5)
    idata = ppl.sample(noisy(dist, shape), draws=5000, seed=6, progress=False)
    for cut in np.quantile(exact, [0.1, 0.5, 0.9], axis, keepdims=True):
        cut = cut + 1e-12 * abs(cut)  # So that an element that is constant is never cut by rounding.
        share = (exact <= cut).mean(axis, keepdims=True)
        estimate = ppl.expectation(idata, lambda d, cut=cut: d.x <= cut)
        error = np.sqrt(np.nan_to_num(np.asarray(estimate.mcse)) ** 2 + share * (1 - share) / 40_000)
        assert (abs(np.asarray(estimate.mean) - share) <= 4.5 * error).all() and (error < 0.03).all()
