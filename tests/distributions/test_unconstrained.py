"""Priors whose mass lies where floats round to an edge: their draws and densities on the samplers' scale."""

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.expressions.graph import sums
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate
from ppl.expressions.random import Random, evaluate_draws
from ppl.lowering.space import space_of

A = 0.002


def softplus(u):
    return np.logaddexp(0, u)


def log_gamma(u, a=A):
    return a * u - np.exp(np.minimum(u, 700)) - special.gammaln(a)


def logit_beta(u, a, b):
    return -a * softplus(-u) - b * softplus(u) - special.betaln(a, b)


def two_gammas(u):
    return np.logaddexp(log_gamma(u), log_gamma(u, 2)) - np.log(2)


def lkj(u):
    b = A + np.array([0.5, 0.5, 0])
    return logit_beta(2 * u, b, b) + np.log(2)


# A prior, and the log-density of each of its unconstrained coordinates, which are independent.
DRAWN = {
    "Gamma": (ppl.Gamma(A, 3), lambda u: log_gamma(u + np.log(3))),
    "ChiSquared": (ppl.ChiSquared(2 * A), lambda u: log_gamma(u - np.log(2))),
    "InverseGamma": (ppl.InverseGamma(A, 3), lambda u: log_gamma(np.log(3) - u)),
    "Weibull": (ppl.Weibull(A, 3), lambda u: log_gamma(A * (u - np.log(3)), 1) + np.log(A)),
    "LogNormal": (ppl.LogNormal(5, 600), stats.norm(5, 600).logpdf),
    "Pareto": (ppl.Pareto(A, 3), lambda u: logit_beta(u - np.log(3), 1, A)),
    "Beta": (ppl.Beta(A, 2 * A), lambda u: logit_beta(u, A, 2 * A)),
    "Dirichlet": (
        ppl.Dirichlet([A, 2 * A, A]),
        lambda u: logit_beta(u - np.log([2, 1]), np.array([A, 2 * A]), np.array([3 * A, A])),
    ),
    "LKJCholesky": (ppl.LKJCholesky(3, A), lkj),
    "LKJCorr": (ppl.LKJCorr(3, A), lkj),
    "LKJCorr of two": (ppl.LKJCorr(2, A), lambda u: logit_beta(2 * u, A, A) + np.log(2)),
    "Mixture": (ppl.Mixture([0.5, 0.5], ppl.Gamma([A, 2], 1)), two_gammas),
    "Mixture of many": (ppl.Mixture(np.full(8, 1 / 8), ppl.Gamma([A, 2] * 4, 1)), two_gammas),
    "Mixture of a list": (ppl.Mixture([0.5, 0.5], [ppl.Gamma(A, 1), ppl.Gamma(2, 1)]), two_gammas),
}
UNDRAWN = {
    "Truncated": (
        ppl.Truncated(ppl.Beta(A, 1), upper=0.5),
        lambda u: logit_beta(u, A, 1),
    ),
    "Truncated below": (
        ppl.Truncated(ppl.Beta(1, A), lower=0.5),
        lambda u: logit_beta(u, 1, A),
    ),
    "HalfStudentT": (
        ppl.HalfStudentT(A, 3),
        lambda u: logit_beta(2 * u - np.log(9 * A), 0.5, A / 2) + np.log(2),
    ),
}


@ppl.model
def alone(dist, shape=None):
    ppl.prior("x", dist, shape=shape)


@pytest.mark.parametrize("batch", [(), (1,), (2,), (9,)])
@pytest.mark.parametrize("case", DRAWN | UNDRAWN)
def test_densities_and_gradients_far_out(case, batch):
    dist, exact = (DRAWN | UNDRAWN)[case]
    space = space_of(alone(dist, batch + dist.shape))
    raw, total = space.raw["x"], sums.total(sums.weighted_terms(space.terms["x"]))
    for centre in (-2000, -50, 0, 50, 2000):
        u = centre + np.random.default_rng(0).normal(size=raw.shape)
        if exact(u).sum() > -1e5:
            value, slope = evaluate([total, *gradient(total, [raw])], {raw: u})
            assert value == pytest.approx(exact(u).sum(), rel=1e-9)
            np.testing.assert_allclose(slope, (exact(u + 1e-4) - exact(u - 1e-4)) / 2e-4, 1e-5, 1e-7)


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 9)])
@pytest.mark.parametrize("centre", [-2000, 0, 200])
def test_ordered_values_far_out(shape, centre):
    def density(dist, u):
        space = space_of(alone(ppl.Ordered(dist), shape))
        total = sum(evaluate(space.terms["x"], {space.raw["x"]: u})[k].sum() for k in range(2))
        return total - u[..., 0].size * special.gammaln(shape[-1] + 1)

    u = centre + np.random.default_rng(0).normal(size=shape)
    logs = np.logaddexp.accumulate(u, -1)
    assert density(ppl.Gamma(A, 1), u) == pytest.approx((log_gamma(logs) - logs + u).sum())
    # Each value takes a share of what the last left of the unit interval.
    logits = u - np.log(np.arange(shape[-1], 0, -1))
    above = np.cumsum(-softplus(logits), -1)
    below = np.logaddexp.accumulate(above + logits, -1)
    exact = (A - 1) * (below + above) - special.betaln(A, A) + above - softplus(-logits)
    assert density(ppl.Beta(A, A), u) == pytest.approx(exact.sum())


@pytest.mark.parametrize("case", DRAWN)
def test_draws_far_out(case):
    dist, exact = DRAWN[case]
    node = dist.draw_unconstrained(Random(), dist.shape).node
    draws = evaluate_draws([node], {}, np.random.default_rng(1), 5000)[0].reshape(5000, -1)
    grid = np.sinh(np.linspace(-10, 10, 20_000))
    masses = np.exp(exact((grid[1:] + grid[:-1])[:, None] / 2)) * np.diff(grid)[:, None]
    for column, cdf in zip(draws.T, masses.cumsum(0).T, strict=True):
        assert stats.kstest(np.interp(column, grid[1:], cdf), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("case", UNDRAWN)
def test_draws_that_would_round_are_refused(case):
    with pytest.raises(ValueError, match="round to an edge"):
        UNDRAWN[case][0].draw_unconstrained(Random(), ())


@pytest.mark.parametrize(
    ("dist", "chance", "mean"),
    [
        (ppl.Dirichlet([A, A]), lambda x: x[0], 0.5),
        pytest.param(
            ppl.LKJCorr(2, A),
            lambda x: 0.1 + 0.8 * x[0, 1] ** 2,
            0.1 + 0.8 / (1 + 2 * A),
            marks=pytest.mark.slow,
        ),
        pytest.param(ppl.Gamma(A, A), lambda x: np.exp(-x), (A / (1 + A)) ** A, marks=pytest.mark.slow),
        pytest.param(UNDRAWN["Truncated"][0], lambda x: 1 - x, 1 - 0.5 * A / (1 + A), marks=pytest.mark.slow),
        pytest.param(
            ppl.VonMises(2.5, 3),
            lambda x: 0.5 + 0.4 * np.cos(x - 2.5),
            0.5 + 0.4 * special.i1(3) / special.i0(3),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_evidence(dist, chance, mean):
    @ppl.model
    def model():
        ppl.likelihood("y", ppl.Bernoulli(chance(ppl.prior("x", dist))), 1)

    attrs = ppl.sample(model(), "tempering", seed=1, progress=False).attrs
    assert abs(attrs["log_evidence"] - np.log(mean)) <= 4 * attrs["log_evidence_error"] < 0.3
