"""Kernels against their formulas, approximations against kernels, and predictions against the closed form."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import ppl
from ppl import gp
from ppl.gp.kernels import Region, as_inputs

RNG = np.random.default_rng(5)
A, B, LS = RNG.uniform(0, 3, (9, 2)), RNG.uniform(0, 3, (5, 2)), np.array([0.8, 1.7])
R, FIRST = cdist(A / LS, B / LS), A[:, :1] - B[:, 0]


def matern(nu, r):
    s = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / special.gamma(nu) * s**nu * special.kv(nu, s)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (gp.ExpQuad(LS), np.exp(-(R**2) / 2)),
        (gp.Matern12(LS), matern(0.5, R)),
        (gp.Matern32(2), matern(1.5, cdist(A, B) / 2)),
        (gp.Matern52(LS), matern(2.5, R)),
        (gp.RatQuad(3, LS), (1 + R**2 / 6) ** -3),
        (gp.Periodic(2, 0.7, active_dims=0), np.exp(-(np.sin(np.pi * FIRST / 2) ** 2) / 0.98)),
        (
            2 * gp.Linear([1, 2]) * gp.Matern12(1, active_dims=[0]) + 3,
            2 * (A - [1, 2]) @ (B - [1, 2]).T * np.exp(-abs(FIRST)) + 3,
        ),
        (sum([gp.ExpQuad(LS), gp.Matern12(LS) ** 2]), np.exp(-(R**2) / 2) + np.exp(-2 * R)),
        (gp.WhiteNoise(2) + gp.Constant(1), np.ones((9, 5))),
    ],
)
def test_kernels(kernel, expected):
    np.testing.assert_allclose(kernel(A, B), expected)


@pytest.mark.parametrize("length", [0.5, 2.0])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda ls: 2 * gp.ExpQuad(ls) + gp.ExpQuad(1),
        lambda ls: gp.Matern52([ls, 1]),
        lambda ls: gp.Matern32(ls, active_dims=1) + gp.Linear(1) + 0.5,
        lambda ls: gp.Matern12(ls, active_dims=0),
        lambda ls: gp.Periodic(1.3, 0.11 * ls / 0.5, active_dims=0) * gp.ExpQuad(ls, active_dims=0),
    ],
)
def test_the_basis_gives_the_kernel_at_both_ends_of_the_lengths(kernel, length):
    x = np.vstack([A, [[0, 0], [3, 3]]])
    region = Region(np.array([[0, 3], [0, 3]]), np.array([[0.5, 2], [0.5, 2]]))
    basis, logs = map(np.asarray, kernel(length).features(as_inputs(x), region))
    exact = kernel(length)(x)
    assert abs((basis * np.exp(logs)) @ basis.T - exact).max() < 0.025 * exact.max()  # Two cuts of 1% each.


X, NEW = np.array([0.0, 1, 2.5, 1, 4, 0.1 + 0.2]), np.array([0.3, 5, 2.5, 3.3])
Y, KERNEL = np.array([1.0, -0.5, 2.0, 0.1, 0.7, 1.2]), 2 * gp.Matern52(1.5)


def closed_form(new):
    gain = np.linalg.solve(KERNEL(X) + 0.25 * np.eye(len(X)), KERNEL(X, new)).T
    return gain @ Y, KERNEL(new) - gain @ KERNEL(X, new)


@ppl.model
def latent(declare, x, y=None, **options):
    f = ppl.derived("values", declare("f", KERNEL, x, **options))
    ppl.likelihood("y", ppl.Normal(f, 0.5), y)


@pytest.mark.parametrize(
    ("declare", "new", "options"),
    [(gp.exact, np.r_[X, NEW], {}), (gp.hilbert, NEW, {"domain": (0, 5), "lengths": (0.4, 3)})],
)
def test_a_latent_function_at_new_and_tied_inputs(declare, new, options):
    fit = ppl.sample(latent(declare, X, Y, **options), seed=1, progress=False)
    draws = ppl.predict(latent(declare, new, **options), fit, seed=1).posterior_predictive["values"].values
    mean, cov = closed_form(new)
    for terms, expected in ((draws, mean), ((draws - mean) ** 2, cov.diagonal())):
        errors = terms.std((0, 1)) / np.sqrt([ppl.diagnostics.ess(terms[..., k]) for k in range(len(new))])
        np.testing.assert_array_less(abs(terms.mean((0, 1)) - expected), 4.5 * errors)
    other = options | {"domain": (-1, 4)} if options else {}
    with pytest.raises(ValueError, match=r"the same domain|list all 5 fitted"):
        ppl.predict(latent(declare, NEW[[0, 3]], **other), fit)


@ppl.model
def regression(y, new=None):
    size, length = ppl.prior("size", ppl.Flat()), ppl.prior("length", ppl.Flat())
    process = gp.Marginal(size * gp.Matern52(length), X, 0.5)
    ppl.likelihood("y", process, y, missing="omit")
    if new is not None:
        ppl.likelihood("f", process.conditional(y, new), None)


def test_a_function_that_is_integrated_out(fitted, assert_moments, assert_gradient):
    values = {"size": 2.0, "length": 1.5}
    expected = stats.multivariate_normal(cov=KERNEL(X) + 0.25 * np.eye(len(X))).logpdf(Y)
    assert regression(Y).log_density(values) == pytest.approx(expected)
    assert_gradient(regression(Y), values)
    found = ppl.predict(regression(Y, NEW), fitted(regression(Y), **values), seed=1)
    assert_moments(found.posterior_predictive["f"].values, *closed_form(NEW))
    gap = gp.Marginal(KERNEL, np.r_[X, 3], 0.5).conditional(np.r_[Y, np.nan], NEW)
    np.testing.assert_allclose(gap.mu, closed_form(NEW)[0])


def test_a_prediction_includes_the_mean():
    expected = closed_form(NEW)[0]
    level = gp.Marginal(KERNEL, X, 0.5, mean=100)
    np.testing.assert_allclose(level.conditional(Y + 100, NEW).mu, expected + 100)
    np.testing.assert_allclose(level.conditional(Y + 100, NEW, kernel=KERNEL).mu, expected)
    line = gp.Marginal(KERNEL, X, 0.5, mean=3 * X)
    np.testing.assert_allclose(line.conditional(Y + 3 * X, NEW, mean=3 * NEW).mu, expected + 3 * NEW)
    with pytest.raises(ValueError, match="give conditional the mean="):
        line.conditional(Y, NEW)


@pytest.mark.filterwarnings("error::ppl.SamplingWarning")
def test_draws_that_leave_the_range_of_the_basis_are_reported():
    @ppl.model
    def unobserved(centre):
        length = np.exp(ppl.prior("log_length", ppl.Normal(np.log(centre), 0.1)))
        gp.hilbert("f", gp.ExpQuad(length), X, domain=(0, 4), lengths=(1, 2))
        gp.hilbert("season", gp.Periodic(2, length), X)

    ppl.sample(unobserved(1.4), seed=1, progress=False)
    with pytest.warns(ppl.SamplingWarning, match=r"'f' does not hold in 100% .* Widen lengths=\(1, 2\)"):
        ppl.sample(unobserved(0.5), seed=1, progress=False)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: gp.exact("f", KERNEL, [0, np.nan]), "'f'.*nan at row 1"),
        (lambda: gp.exact("f", gp.ExpQuad([1, 2, 3]), A), "3 values of a parameter for 2 columns"),
        (lambda: gp.exact("f", np.eye(6), X), "Expected a kernel"),
        (lambda: gp.exact("f", KERNEL, np.arange(20_000)), "gp.hilbert"),
        (lambda: gp.ExpQuad(-1), "must be positive"),
        (lambda: gp.hilbert("f", KERNEL, X, domain=(0, 3), lengths=(1, 2)), "4 at row 4.*outside the domain"),
        (lambda: gp.hilbert("f", KERNEL, X, domain=(0, 4)), "Give lengths"),
        (lambda: gp.hilbert("f", KERNEL, X, lengths=(1, 2)), "Give domain"),
        (lambda: gp.hilbert("f", KERNEL, X, domain=(0, 4), lengths=(2, 3)), "ls is 1.5. Widen"),
        (lambda: gp.hilbert("f", gp.Periodic(1, 0.02), X), "Raise Periodic's harmonics"),
        (lambda: gp.hilbert("f", KERNEL, A, domain=(0, 4), lengths=(0.01, 9)), "limit is 20,000"),
        (lambda: gp.hilbert("f", gp.RatQuad(1, 1), X, domain=(0, 4), lengths=(1, 2)), "no Hilbert-space"),
    ],
)
def test_mistakes(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppl.model(declare)()
