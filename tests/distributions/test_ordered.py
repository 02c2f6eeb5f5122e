"""`Ordered` with unlike components: its constant against closed forms, and its draws against plain rejection."""

import numpy as np
import pytest
from scipy import special, stats

import ppl


def race(rates):
    """Independent exponential clocks ring in their order with this log-probability."""
    return ppl.Exponential(rates), np.log(rates / np.cumsum(rates[::-1])[::-1]).sum()


@pytest.mark.parametrize(
    ("dist", "log_order"),
    [
        (ppl.Normal([0, 1], [1, 2]), stats.norm.logcdf(5**-0.5)),
        (ppl.Normal([4, -4], 1), stats.norm.logcdf(-(32**0.5))),
        (ppl.Cauchy([0, 1], [1, 2]), stats.cauchy(0, 3).logcdf(1)),
        (ppl.Gamma([0.2, 0.1], 1), stats.beta(0.2, 0.1).logcdf(0.5)),
        (ppl.Uniform([0, 0.5], [1, 2]), np.log(11 / 12)),
        race(np.linspace(1, 2, 30)),
    ],
)
def test_the_density_is_normalised(dist, log_order):
    x = ppl.Ordered(dist).sample(0)
    assert dist.logp(x).sum() - ppl.Ordered(dist).logp(x) == pytest.approx(log_order, abs=1e-4)


def by_quadrature(law):
    """The log-probability that three values are in order, as an integral over the middle one."""
    x, step = np.linspace(-50, 150, 40_001, retstep=True)
    logs = law.logcdf(x[:, None])[:, 0] + law.logpdf(x[:, None])[:, 1] + law.logsf(x[:, None])[:, 2]
    return special.logsumexp(logs) + np.log(step)


@pytest.mark.parametrize(
    ("dist", "log_order"),
    [
        *((ppl.Normal([gap, 0], [1, 2]), stats.norm.logcdf(-gap / 5**0.5)) for gap in (60, 2000)),
        (ppl.Normal([100, 0, 30], [1, 2, 0.5]), by_quadrature(stats.norm([100, 0, 30], [1, 2, 0.5]))),
        (ppl.Laplace([100, 50, 0], [1, 2, 1.5]), by_quadrature(stats.laplace([100, 50, 0], [1, 2, 1.5]))),
        (ppl.Gamma([300, 2], 1), stats.beta(300, 2).logcdf(0.5)),
        race(np.geomspace(1, 1e6, 10)),
    ],
)
def test_components_far_out_of_order_are_normalised(dist, log_order):
    x = 1.0 + np.arange(dist.shape[0])
    assert dist.logp(x).sum() - ppl.Ordered(dist).logp(x) == pytest.approx(log_order, abs=1e-4)


def test_components_that_cannot_be_in_order_are_refused():
    with pytest.raises(ValueError, match="never in increasing order"):
        ppl.Ordered(ppl.Uniform([2, 0], [3, 1])).logp([2.5, 2.6])
    with pytest.raises(ValueError, match="could not be computed"):
        ppl.Ordered(ppl.Normal([2000, 0], [1, 2])).sample(0)


@pytest.mark.slow
def test_the_gradient_of_the_constant_far_out_of_order_and_at_latent_bounds():
    @ppl.model
    def shifted(family):
        ppl.prior("x", ppl.Ordered(family(ppl.prior("shift", ppl.Flat()) * np.arange(2))))

    gap, law = -200.0, stats.norm(0, 5**0.5)
    found = shifted(lambda mu: ppl.Normal(mu, [1, 2])).gradient({"shift": gap, "x": [0, 0.5]})["shift"]
    assert found == pytest.approx((0.5 - gap) / 4 - np.exp(law.logpdf(gap) - law.logcdf(gap)), abs=1e-3)
    # Uniforms on (0, 1) and (s, s + 1) are in order with the probability 1 - (1 - s)^2 / 2.
    found = shifted(lambda low: ppl.Uniform(low, low + 1)).gradient({"shift": 0.2, "x": [0.3, 0.5]})["shift"]
    assert found == pytest.approx(-0.8 / (1 - 0.8**2 / 2), abs=1e-3)


@pytest.mark.parametrize(
    ("means", "log_order"),
    [
        *(([0, gap], stats.norm.logcdf(gap / 2**0.5)) for gap in (-500, -20, 1, 8, 1e5)),
        (1e-12 * np.arange(30), -special.gammaln(31)),
        (10.0 * np.arange(12), 0),
        ([20, 0, 100, 60, 200, 201], stats.norm.logcdf(np.array([-20, -40, 1]) / 2**0.5).sum()),
    ],
)
def test_normal_components_are_normalised_however_far_out_of_order(means, log_order):
    for dist in (ppl.Normal(3 * np.array(means), 3), ppl.LogNormal(means, 1)):
        x = 1.0 + np.arange(len(means))
        found = dist.logp(x).sum() - ppl.Ordered(dist).logp(x)
        assert found == pytest.approx(log_order, rel=1e-9, abs=2e-6)


def test_the_gradient_of_the_normal_constant_agrees_with_the_general_one():
    @ppl.model
    def cutpoints(spread):
        mu, s = ppl.prior("mu", ppl.Normal(), shape=(2, 4)), ppl.prior("s", ppl.HalfNormal(1))
        ppl.prior("x", ppl.Ordered(ppl.Normal(mu, s * spread)))

    point = {"mu": [[1, 0, 0.5, 3], [-2, -1, 1, 0]], "s": 0.7, "x": np.arange(8).reshape(2, 4) / 4}
    ours, general = (cutpoints(spread).gradient(point) for spread in (1, 1 + 1e-12 * np.arange(4)))
    for name in point:
        assert ours[name] == pytest.approx(general[name], abs=1e-3)


def test_draws_are_those_that_rejection_gives():
    dist = ppl.Normal([[1, 0, 0.5], [-1, 0, 1]], [1, 2, 0.5])
    model = ppl.model(lambda: ppl.prior("x", ppl.Ordered(dist)))()
    draws, free = (
        ppl.simulate(model, draws=4000, seed=0).prior["x"].values[0],
        dist.sample(1, (200_000, 2, 3)),
    )
    for row in range(2):
        kept = free[(np.diff(free[:, row]) > 0).all(-1), row]
        for statistic in (np.asarray, np.diff):
            assert (stats.ks_2samp(statistic(draws[:, row]), statistic(kept)).pvalue > 1e-4).all()


@ppl.model
def apart():
    ppl.prior("x", ppl.Ordered(ppl.Normal(ppl.prior("gap", ppl.Normal(0, 1)) * np.arange(2), 1)))


@pytest.mark.parametrize("gap", [-2.0, 0.0, 1.0])
def test_the_constant_follows_latent_parameters(gap):
    point, law = {"gap": gap, "x": [0, 0.5]}, stats.norm(0, 2**0.5)
    exact = stats.norm.logpdf([gap, 0, 0.5 - gap]).sum() - law.logcdf(gap)
    assert apart().log_density(point) == pytest.approx(exact, abs=1e-6)
    assert apart().gradient(point)["gap"] == pytest.approx(
        0.5 - 2 * gap - law.pdf(gap) / law.cdf(gap), abs=1e-5
    )


@pytest.mark.slow
def test_a_latent_parameter_keeps_its_prior():
    means = ppl.sample(apart(), draws=500, seed=0, cores=1).posterior["gap"].values.reshape(40, -1).mean(1)
    assert abs(means.mean()) < 4 * stats.sem(means)  # Without the constant, the mean would be 0.46.
