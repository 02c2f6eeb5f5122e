"""NUTS, the random walk and the slice sampler against known answers, in Monte Carlo standard errors."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import plugin
from ppl.diagnostics import ess, mcse
from ppl.samplers import NUTS, RandomWalk, Slice

SAMPLERS = {"nuts": 2000, "slice": 2000, "random-walk": 20_000}
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
pytestmark = pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")


def run(model, sampler, **options):
    return ppl.sample(
        model, sampler, **{"draws": SAMPLERS.get(sampler, 2000), "seed": 1, **options}, progress=False
    )


def worst_z(values, truth):
    return np.abs((values.mean(axis=(0, 1)) - truth) / mcse(values)).max()


def assert_moments(draws, mean, variance, least_ess=400):
    draws = np.asarray(draws, float)
    assert np.min(ess(draws)) > least_ess  # Or the errors would excuse anything.
    assert worst_z(draws, mean) < 4
    assert worst_z((draws - mean) ** 2, variance) < 4


@ppl.model
def single(dist, shape=None):
    ppl.prior("x", dist, shape=shape)


@ppl.model
def line(x, y):
    a = ppl.prior("a", ppl.Normal(0, 10))
    b = ppl.prior("b", ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.HalfNormal(5))
    ppl.likelihood("y", ppl.Normal(a * x + b, sigma), y)


@ppl.model
def flat_regression(X, y):
    beta = ppl.prior("beta", ppl.Flat(), shape=X.shape[1])
    ppl.likelihood("y", ppl.Normal(X @ beta, ppl.prior("sigma", ppl.HalfFlat())), y)


@each_sampler
def test_line_against_quadrature(sampler):
    x = np.linspace(0, 10, 50)
    y = x + np.random.default_rng(0).normal(size=50)
    a, b, sigma = grid = np.meshgrid(
        *(np.linspace(*ends, 70) for ends in [(0.6, 1.5), (-2.5, 2.5), (0.4, 2)])
    )
    squares = sum((y_i - a * x_i - b) ** 2 for x_i, y_i in zip(x, y))
    weights = np.exp(-(a**2 + b**2) / 200 - sigma**2 / 50 - 50 * np.log(sigma) - squares / (2 * sigma**2))
    posterior = run(line(x, y), sampler)["posterior"]
    for name, values in zip(("a", "b", "sigma"), grid):
        mean = np.average(values, weights=weights)
        assert_moments(posterior[name], mean, np.average((values - mean) ** 2, weights=weights))


@each_sampler
@pytest.mark.parametrize("noise", [1e-3, 2e4])
@pytest.mark.parametrize("seed", range(3))
def test_badly_scaled_ridge_from_default_starts(sampler, noise, seed):
    rng, rows = np.random.default_rng(5), 200
    X = np.column_stack([np.ones(rows), rng.normal(2000, 10, rows), rng.normal(0, 1e-3, rows)])
    y = noise * (X @ [-300, 0.2, 500] + rng.normal(size=rows))
    fit, (squares,), *_ = np.linalg.lstsq(X, y)
    variance = squares / (rows - 3 - 3)  # sigma^2 is inverse gamma, and beta is Student's t.
    posterior = run(flat_regression(X, y), sampler, seed=seed)["posterior"]
    assert_moments(posterior["beta"], fit, variance * np.diag(np.linalg.inv(X.T @ X)))
    assert worst_z(posterior["sigma"].values ** 2, variance) < 4


@pytest.mark.parametrize("sampler", [*SAMPLERS, RandomWalk(scale=0.9), NUTS(max_treedepth=2)], ids=str)
def test_skewed_target(sampler):
    assert_moments(run(single(ppl.Gamma(3, 2), 4), sampler, draws=20_000)["posterior"]["x"], 1.5, 0.75)


@dataclass(frozen=True)
class Lenient(RandomWalk):
    """Wrong on purpose: its Metropolis test is a tenth too lenient."""

    def kernel(self, target, state):
        return lenient


def lenient(state, target, rng):
    for i in range(target.dim):
        state.proposal[i] = state.position[i] + 0.5 * plugin.normal(rng)
    change = plugin.log_density(target, state.proposal) - plugin.log_density(target, state.position)
    if 1.1 * np.log(plugin.uniform(rng)) < change:
        for i in range(target.dim):
            state.position[i] = state.proposal[i]
    return plugin.OK


def test_a_slightly_wrong_sampler_fails():
    draws = run(single(ppl.Gamma(3, 2), 4), Lenient(), draws=20_000)["posterior"]["x"].values
    assert worst_z((draws - 1.5) ** 2, 0.75) > 4


@each_sampler
def test_heavy_tails(sampler):
    draws = run(single(ppl.StudentT(nu=3, mu=5, sigma=2), 3), sampler, draws=20_000)["posterior"]["x"].values
    for probability in (0.01, 0.25, 0.9):
        assert worst_z(draws < stats.t.ppf(probability, 3, 5, 2), probability) < 4


@each_sampler
def test_a_wall_inside_the_support(sampler):
    @ppl.model
    def walled():
        x = ppl.prior("x", ppl.Normal(0, 1))
        ppl.factor("wall", np.where(x > 0, 0, -np.inf))

    assert_moments(run(walled(), sampler, draws=10_000)["posterior"]["x"], *stats.halfnorm.stats())


@each_sampler
def test_nothing_is_stale_between_blocks(sampler):
    @ppl.model
    def switched():
        ppl.prior("x", ppl.Normal(2 * ppl.prior("z", ppl.Bernoulli(0.3)), 1))

    model = switched()
    idata = ppl.sample(model, {"x": sampler, "z": "slice"}, draws=20_000, seed=1)
    z, x = idata["posterior"]["z"].values, idata["posterior"]["x"].values
    assert worst_z(z, 0.3) < 4
    assert_moments(x, 0.6, 1.84)
    fresh = stats.bernoulli.logpmf(z, 0.3) + stats.norm.logpdf(x, 2 * z)
    np.testing.assert_allclose(idata["sample_stats"]["lp"], fresh)


def test_most_chains_in_a_shallow_mode_follow_the_one_in_the_deep_mode():
    @ppl.model
    def trap():
        x = ppl.prior("x", ppl.Flat(), shape=8)
        ppl.factor(
            "modes", np.logaddexp(ppl.Normal(0, 2).logp(x).sum(), ppl.Normal(100, 5).logp(x).sum() - 32)
        )

    idata = run(trap(), "nuts", init=[{"x": np.full(8, 100)}] * 3 + [{"x": np.zeros(8)}])
    assert_moments(idata["posterior"]["x"], 0, 4)


def test_slice_bracket_is_not_lopsided():
    draws = run(single(ppl.Normal(0, 25)), Slice(width=1), warmup=0, draws=10_000)["posterior"]["x"].values
    assert_moments(draws, 0, 625)
    assert worst_z(draws > 0, 0.5) < 4


def test_slice_doubling_is_reversible_across_modes():
    model = single(ppl.NormalMixture([0.3, 0.7], [-3, 3], [0.15, 1.5]))
    draws = run(model, Slice(width=0.7), warmup=0, draws=100_000)["posterior"]["x"].values
    assert worst_z(draws < -2, 0.3 + 0.7 * stats.norm.cdf(-2, 3, 1.5)) < 4


@pytest.mark.parametrize(
    ("dist", "exact", "shape"),
    [
        (ppl.Poisson(0.4), stats.poisson(0.4), 2),
        (ppl.Poisson(3e6), stats.poisson(3e6), 2),
        (ppl.Poisson(7.0), stats.poisson(7.0), 70),
        (ppl.Geometric(0.01), stats.geom(0.01), 2),
        (ppl.Geometric(3e-16), stats.geom(3e-16), 2),
        (ppl.DiscreteUniform(-4000, 9000), stats.randint(-4000, 9001), 2),
    ],
)
def test_wide_integers_by_default(dist, exact, shape):
    draws = run(single(dist, shape), None)["posterior"]["x"].values
    assert draws.dtype.kind == "i"
    assert_moments(draws, *exact.stats())


def test_integers_too_large_for_a_result_are_refused():
    with pytest.raises(ValueError, match=r"'x' reached .* continuous distribution"):
        run(single(ppl.Geometric(1e-20)), None)


def test_slice_finds_a_scale_that_one_move_cannot_shrink_to():
    draws = run(single(ppl.Normal(0, 1e-70), 2), "slice", init={"x": 0})["posterior"]["x"]
    assert_moments(draws * 1e70, 0, 1)


def test_many_coupled_integers_beside_a_real():
    seen = np.random.default_rng(0).poisson(6, 80)

    @ppl.model
    def thinned():
        counts = ppl.prior("counts", ppl.Poisson(ppl.prior("rate", ppl.Gamma(3, 0.2))), shape=80)
        ppl.likelihood("seen", ppl.Binomial(counts, 0.6), seen)

    posterior = run(thinned(), None)["posterior"]
    rate = stats.gamma(3 + seen.sum(), scale=1 / (0.2 + 0.6 * 80))
    assert_moments(posterior["rate"], *rate.stats())
    missed = (posterior["counts"].values - seen).mean(axis=-1)
    assert_moments(missed, 0.4 * rate.mean(), 0.4 * rate.mean() / 80 + 0.16 * rate.var())


def test_slice_follows_a_ridge_through_an_integer_and_a_real():
    @ppl.model
    def ridge():
        ppl.prior("x", ppl.Normal(ppl.prior("k", ppl.Poisson(1e4)), 2))

    posterior = run(ridge(), "slice")["posterior"]
    assert_moments(posterior["k"], 1e4, 1e4)
    assert_moments(posterior["x"] - posterior["k"], 0, 4)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [NUTS(), NUTS(target_accept=0.99), Slice()], ids=str)
def test_no_small_bias_in_a_million_draws(sampler):
    squares = (run(single(ppl.Normal(0, 2), 5), sampler, draws=250_000)["posterior"]["x"].values ** 2).mean(
        -1
    )
    assert worst_z(squares, 4) < 4
    assert mcse(squares) < 0.006
    draws = run(single(ppl.Gamma(3, 2), 4), sampler, draws=250_000)["posterior"]["x"]
    assert_moments(draws, 1.5, 0.75)
