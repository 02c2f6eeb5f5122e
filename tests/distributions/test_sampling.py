"""Transforms and wrappers inside whole models: the draws of `ppl.sample` against known moments."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import ppl


def assert_expectations(model, *pairs):
    idata = ppl.sample(model, seed=1, progress=False)
    for function, expected in pairs:
        estimate = ppl.expectation(idata, function)
        assert (np.abs(np.asarray(estimate.mean) - expected) <= 4 * np.asarray(estimate.mcse)).all()


@ppl.model
def alone(dist, **options):
    ppl.prior("x", dist, **options)


def test_the_simplex_transform_keeps_a_flat_dirichlet_flat():
    assert_expectations(
        alone(ppl.Dirichlet([1, 1, 1, 1])),
        ("x", 0.25),
        (lambda d: (d.x - 0.25) ** 2, 0.0375),
        (lambda d: d.x < 0.1, 0.271),
    )


@pytest.mark.parametrize(
    ("dist", "means"),
    [
        (ppl.Normal(0, 1), [-0.5641895835, 0.5641895835]),
        (ppl.Exponential(2), np.cumsum([1 / 6, 1 / 4, 1 / 2])),
        (ppl.Uniform(2, 6), [3, 4, 5]),
        (ppl.Uniform([0, 1], [2, 2]), [7 / 9, 14 / 9]),
    ],
    ids=["free", "positive", "bounded", "own bounds"],
)
def test_ordered_priors(dist, means):
    assert_expectations(alone(ppl.Ordered(dist), shape=len(means)), ("x", means))


def test_a_mean_direction_on_the_seam():
    y = np.array([3.0, -3.1, 2.8, -2.9, 3.1])

    @ppl.model
    def model():
        ppl.likelihood("y", ppl.VonMises(ppl.prior("x", ppl.VonMises(0, 0.5)), 20), y)

    resultant = 0.5 + 20 * np.exp(1j * y).sum()
    mean = resultant / abs(resultant) * special.i1e(abs(resultant)) / special.i0e(abs(resultant))
    assert_expectations(model(), (lambda d: np.cos(d.x), mean.real), (lambda d: np.sin(d.x), mean.imag))


@pytest.mark.parametrize(
    ("sampler", "mu"), [(None, 2.5), (None, -3.1), ("slice", 2.5), (ppl.samplers.RandomWalk(scale=0.5), 2.5)]
)
def test_a_concentrated_angle_is_centred_on_its_mean(sampler, mu):
    idata = ppl.sample(alone(ppl.VonMises(mu, 20)), sampler, draws=10_000, seed=1, progress=False)
    estimate = ppl.expectation(idata, lambda d: np.sin(d.x - mu))
    assert abs(estimate.mean) <= 4 * estimate.mcse < 0.015


def test_mixtures_keep_the_shape_of_their_components_support():
    angles = ppl.Mixture([0.999, 0.001], [ppl.VonMises(3.1, 50), ppl.Uniform(-np.pi, np.pi)])
    assert angles.support is ppl.supports.circle
    contrasts = ppl.Mixture([0.5, 0.5], [ppl.ZeroSumNormal(1), ppl.ZeroSumNormal(2)])
    assert_expectations(alone(contrasts, shape=3), (lambda d: d.x**2, 2.5 * 2 / 3))


def test_bounds_that_depend_on_other_variables():
    @ppl.model
    def model():
        edge = ppl.prior("edge", ppl.Gamma(3, 2))
        ppl.prior("u", ppl.Uniform(-edge, 2 * edge))
        ppl.prior("t", ppl.Truncated(ppl.Gamma(2, 3), edge))
        ppl.prior("p", ppl.Pareto(6, edge))

    def mean_above(edge):
        return 2 / 3 * special.gammaincc(3, 3 * edge) / special.gammaincc(2, 3 * edge)

    mean = integrate.quad(lambda edge: mean_above(edge) * stats.gamma.pdf(edge, 3, 0, 0.5), 0, 30)[0]
    assert_expectations(model(), ("edge", 1.5), ("u", 0.75), ("t", mean), ("p", 1.8))


def test_a_prior_with_point_masses_is_refused():
    with pytest.raises(ValueError, match="point masses"):
        ppl.sample(alone(ppl.Censored(ppl.Normal(), 0, 1)), progress=False)
