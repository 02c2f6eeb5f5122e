"""`log_likelihood` integrates out the effects of groups that were not fitted."""

import numpy as np
import pytest
import xarray as xr
from scipy import integrate, special, stats

import ppl

pytestmark = pytest.mark.filterwarnings("ignore:The result does not record")
TAU = np.linspace(0.5, 3, 40)


def posterior(effect):
    """Draws in which the group "old" has this effect."""
    effects = np.broadcast_to(effect, (1, len(TAU), 1, *np.shape(effect)))
    dims = ("chain", "draw", "group", "u_kind")[: effects.ndim]
    return xr.Dataset({"tau": (dims[:2], TAU[None]), "u": (dims, effects)}, {"group": ["old"]})


def scores(prior, noise, y, effect=1.0, **dims):
    @ppl.model
    def model():
        u = ppl.prior(
            "u", prior(ppl.prior("tau", ppl.HalfNormal(2))), dims={"group": ["old", "p", "q"], **dims}
        )
        ppl.likelihood("y", noise(u.sel(group=["old", "p", "p", "q"])), y)

    found = ppl.log_likelihood(model(), posterior(effect))["log_likelihood"]["y"]
    return found.values[0], found.attrs["integration_error"]


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_gaussian_effects_are_exact_on_any_scale(unit):
    y = unit * np.array([1.0, 50, 49, 58])
    found, error = scores(
        lambda tau: ppl.Normal(50 * unit, tau * unit), lambda u: ppl.Normal(u, unit / 20), y, unit
    )
    assert np.allclose(found[:, 0], stats.norm(unit, unit / 20).logpdf(y[0])) and error < 1e-6
    assert np.allclose(found[:, 1:], stats.norm(50 * unit, unit * np.hypot(TAU, 0.05)[:, None]).logpdf(y[1:]))


def by_quadrature(density):
    return np.log(
        integrate.trapezoid(density(grid := np.linspace(-25, 25, 5001)[:, None, None]), grid, axis=0)
    )


Y, SPREAD = np.array([1, 0, 1, 40]), TAU[:, None]
CASES = {
    "binomial": (
        lambda tau: ppl.Normal(0, tau),
        lambda u: ppl.Binomial(40, logit_p=u),
        lambda: by_quadrature(
            lambda u: stats.norm(0, SPREAD).pdf(u) * stats.binom(40, special.expit(u)).pmf(Y)
        ),
    ),
    "positive": (lambda tau: ppl.Gamma(tau, 0.5), ppl.Poisson, lambda: stats.nbinom(SPREAD, 1 / 3).logpmf(Y)),
    "kinked": (
        lambda tau: ppl.Laplace(0, tau),
        lambda u: ppl.Normal(10 * u, 4),
        lambda: by_quadrature(lambda u: stats.laplace(0, SPREAD).pdf(u) * stats.norm(10 * u, 4).pdf(Y)),
    ),
    "discrete": (
        lambda tau: ppl.Bernoulli(tau / 4),
        lambda u: ppl.Poisson(1 + 30 * u),
        lambda: np.log(SPREAD / 4 * stats.poisson(31).pmf(Y) + (1 - SPREAD / 4) * stats.poisson(1).pmf(Y)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_other_effects_are_right_within_the_stated_error(case):
    prior, noise, exact = CASES[case]
    found, error = scores(prior, noise, Y)
    assert np.sqrt(np.square(found - exact())[:, 1:].mean(0)).max() < 2 * error + 1e-3
    assert error < (0.2 if case == "discrete" else 0.021)


def test_a_simplex_for_each_group():
    counts = np.array([[3, 1, 6], [0, 0, 10], [4, 4, 2], [9, 1, 0]])
    found, error = scores(
        lambda tau: ppl.Dirichlet(tau * np.ones(3)),
        lambda u: ppl.Multinomial(10, u),
        counts,
        [0.2, 0.3, 0.5],
        u_kind=3,
    )
    exact = np.array([stats.dirichlet_multinomial([tau] * 3, 10).logpmf(counts[1:]) for tau in TAU])
    assert np.sqrt(np.square(found[:, 1:] - exact).mean(0)).max() < 2 * error < 0.042


def test_effects_that_cannot_be_integrated_well_are_warned_of():
    with pytest.warns(UserWarning, match="only roughly"):
        scores(lambda tau: ppl.Poisson(100 * tau), lambda u: ppl.Normal(u, 0.1), Y, 1)


def test_nested_new_groups_with_weights_and_gaps():
    @ppl.model
    def pupils(rooms, y, weights=None):
        school = ppl.prior("u", ppl.Normal(0, 2), dims={"school": sorted({room[0] for room in rooms})})
        z = ppl.prior("z", ppl.Normal(), dims={"room": rooms})
        mean = school.sel(school=[room[0] for room in rooms]) + 3 * z
        ppl.likelihood("y", ppl.Normal(mean, 0.1), y, weights=weights, missing="omit")

    fit = ppl.sample(pupils(["a1", "a2"], [1.0, 2.0]), draws=10, chains=1, seed=1)
    held_out = pupils(["a1", "a3", "b1", "b2"], [1.1, 4, np.nan, 5], [1, 2, 1, 1])
    found = ppl.log_likelihood(held_out, fit)["log_likelihood"]["y"].values[0]
    u, z = (fit["posterior"][name].values[0, :, :1] for name in "uz")
    exact = stats.norm(np.c_[u + 3 * z, u, u, 0 * u], np.sqrt([0.01, 9.01, 9.01, 13.01])).logpdf(
        [1.1, 4, 4, 5]
    )
    assert np.allclose(found, exact)


def test_later_steps_of_a_latent_series_are_averaged_over():
    @ppl.model
    def level(y):
        walk = ppl.GaussianRandomWalk(0, 0.5, init_dist=ppl.Normal())
        ppl.likelihood("y", ppl.Normal(ppl.prior("x", walk, dims={"time": len(y)}), 1), y)

    fit = ppl.sample(level([0.0, 1, 2]), draws=19, chains=2, seed=1)
    found = ppl.log_likelihood(level([0.0, 1, 2, 2.5, 1]), fit)["log_likelihood"]["y"]
    exact = stats.norm(fit["posterior"]["x"].values[..., -1:], np.sqrt([1.25, 1.5])).logpdf([2.5, 1])
    assert (
        np.sqrt(np.square(found.values[..., 3:] - exact).mean()) < 2 * found.attrs["integration_error"] < 0.2
    )
