"""Multivariate distributions against SciPy and closed forms; their transforms against numerical Jacobians."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from graphs import traced
from scipy import stats

import ppl
from ppl.expressions.graph.node import evaluate

RNG = np.random.default_rng(2)
ISLANDS = ppl.Graph(7, [(0, 4), (4, 2), (2, 0), (2, 6), (1, 5)], weights=[1, 2, 0.5, 3, 1.5])


def covariance(n, stack=()):
    root = RNG.normal(size=(*stack, n, n + 2))
    return root @ root.mT / n


def form_of(form, cov):
    return {form: {"tau": np.linalg.inv, "chol": np.linalg.cholesky}.get(form, np.array)(cov)}


@pytest.mark.parametrize("n", [1, 3, 8, 30])
@pytest.mark.parametrize("form", ["cov", "tau", "chol"])
def test_densities_match_scipy(form, n):
    cov, mu, x = covariance(n, (2,)), RNG.normal(size=n), RNG.normal(size=(5, 2, n))
    normal = np.stack([stats.multivariate_normal(mu, cov[k]).logpdf(x[:, k]) for k in range(2)], -1)
    np.testing.assert_allclose(ppl.MvNormal(mu, **form_of(form, cov)).logp(x), normal)
    heavy = ppl.MvStudentT(3.5, mu=mu, **form_of(form.replace("cov", "scale"), cov[0]))
    np.testing.assert_allclose(heavy.logp(x[:, 0]), stats.multivariate_t(mu, cov[0], 3.5).logpdf(x[:, 0]))
    np.testing.assert_allclose(ppl.MvStudentT(1e15, mu=mu, scale=cov).logp(x), normal)


@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize("form", ["cov", "tau", "chol"])
def test_draws(form, n, assert_moments):
    cov, mu = covariance(n), RNG.normal(size=n)
    assert_moments(ppl.MvNormal(mu, **form_of(form, cov)).sample(1, 8000), mu, cov)
    heavy = ppl.MvStudentT(12, mu=mu, **form_of(form.replace("cov", "scale"), cov))
    assert_moments(heavy.sample(1, 8000), mu, cov * 1.2)


@ppl.model
def process(x, y=None, nu=None):
    length, mu = ppl.prior("length", ppl.Normal(1, 2)), ppl.prior("mu", ppl.Normal(0, 2))
    cov = np.exp(-abs(x[:, None] - x) / length)
    ppl.likelihood(
        "y", ppl.MvNormal(mu, cov) if nu is None else ppl.MvStudentT(nu, mu=mu, scale=cov), y, dims={"x": x}
    )


@pytest.mark.parametrize("n", [3, 9, 30])
def test_gradients_and_invalid_matrices(n, assert_gradient):
    model = pickle.loads(pickle.dumps(process(np.arange(n), RNG.normal(size=n))))
    assert_gradient(model, {"length": 1.7, "mu": 0.3})
    assert model.log_density({"length": -1.0, "mu": 0.0}) == -np.inf


@pytest.mark.parametrize("nu", [None, 9])
def test_predict_conditions_on_the_fitted_points(nu, fitted, assert_moments):
    x, y = np.array([0, 1, 2.5, 4, 0.5, 5]), np.array([1.0, -0.5, 2.0, 0.7])
    fit = fitted(process(x[:4], y, nu), length=2.0, mu=0.4)
    draws = ppl.predict(process(x, None, nu), fit, seed=2).posterior_predictive["y"].values[0]
    cov = np.exp(-abs(x[:, None] - x) / 2)
    gain = np.linalg.solve(cov[:4, :4], cov[:4, 4:]).T
    factor = 1 if nu is None else (nu + (y - 0.4) @ np.linalg.solve(cov[:4, :4], y - 0.4)) / (nu + 4 - 2)
    assert (draws[:, :4] == y).all()
    assert_moments(draws[:, 4:], 0.4 + gain @ (y - 0.4), factor * (cov[4:, 4:] - gain @ cov[:4, 4:]))


def test_the_lkj_constant():
    matrix = np.array([[1, 0.5], [0.5, 1]])
    for eta, expected in ((3, -0.6399026660411), (1, -0.6931471805599)):
        assert ppl.LKJCorr(2, eta).logp(matrix) == pytest.approx(expected, rel=1e-11)
        assert ppl.LKJCholesky(2, eta).logp(np.linalg.cholesky(matrix)) == pytest.approx(expected, rel=1e-11)
    # The 3 by 3 and 4 by 4 correlation matrices have volumes pi^2 / 2 and 32 pi^2 / 27.
    assert ppl.LKJCorr(3).logp(np.eye(3)) == pytest.approx(-np.log(np.pi**2 / 2))
    assert ppl.LKJCorr(4).logp(np.eye(4)) == pytest.approx(-np.log(32 * np.pi**2 / 27))
    assert ppl.LKJCorr(3).logp(1.9 * np.eye(3) - 0.9) == -np.inf


def test_lkj_draws_have_beta_marginals():
    draws = ppl.LKJCorr(5, 1.5).sample(3, 4000)
    for i, j in ((1, 0), (4, 0), (4, 3)):
        assert stats.kstest(draws[:, i, j], stats.beta(3, 3, -1, 2).cdf).pvalue > 1e-4


def on_free_scale(dist, free):
    def parts(u):
        x, log_jacobian = dist.support.constrain(u)
        return x, log_jacobian.sum(), dist.term(x), dist.support.unconstrain(x)

    _, inputs = traced(lambda u: u, free)
    return evaluate([part.node for part in parts(ppl.Tensor(*inputs))], inputs)


@pytest.mark.parametrize(
    ("dist", "shape"),
    [
        (ppl.LKJCholesky(4, 2.5), (4, 4)),
        (ppl.LKJCholesky(8, 0.7), (8, 8)),
        (ppl.LKJCorr(5, 2.5), (5, 5)),
        (ppl.ZeroSumNormal(2.0, 2), (3, 4)),
        (ppl.ICAR(ISLANDS, 0.7), (7,)),
    ],
)
def test_transforms(dist, shape):
    free = RNG.normal(size=dist.support.free_shape(shape)) / 2
    _, log_jacobian, density, back = on_free_scale(dist, free)
    np.testing.assert_allclose(back, free)
    assert np.isfinite(density)
    moves = 1e-5 * np.eye(free.size).reshape(-1, *free.shape)
    slopes = (
        np.array([on_free_scale(dist, free + d)[0] - on_free_scale(dist, free - d)[0] for d in moves]) / 2e-5
    )
    slopes = slopes[:, *np.tril_indices(shape[0], -1)] if isinstance(dist, ppl.LKJCholesky) else slopes
    slopes = slopes.reshape(free.size, -1)
    assert np.linalg.slogdet(slopes @ slopes.T)[1] / 2 == pytest.approx(log_jacobian, abs=1e-6)


def test_a_factor_and_its_matrix_have_one_law():
    free = RNG.normal(size=10)
    factor, matrix = (sum(on_free_scale(kind(5, 2.5), free)[1:3]) for kind in (ppl.LKJCholesky, ppl.LKJCorr))
    assert factor == pytest.approx(matrix)


def graph_covariance(graph):
    precision = np.zeros((graph.n, graph.n))
    for (i, j), weight in zip(graph.edges, graph.weights):
        precision[np.ix_([i, j], [i, j])] += weight * np.array([[1, -1], [-1, 1]])
    return np.linalg.pinv(precision + np.diag(precision.diagonal() == 0))


LATTICE = ppl.Lattice((2, 3), periodic=False)


@pytest.mark.parametrize(
    ("dist", "shape", "cov"),
    [
        (ppl.ZeroSumNormal(0.7), (4,), np.eye(4) - 1 / 4),
        (ppl.ZeroSumNormal(0.7, 2), (2, 3), np.kron(np.eye(2) - 1 / 2, np.eye(3) - 1 / 3)),
        (ppl.ICAR(ISLANDS, 0.7), (7,), graph_covariance(ISLANDS)),
        (ppl.ICAR(LATTICE, 0.7), (2, 3), graph_covariance(LATTICE)),
    ],
)
def test_zero_sum_laws_are_singular_normals(dist, shape, cov, assert_moments):
    model = pickle.loads(pickle.dumps(ppl.model(lambda: ppl.prior("x", dist, shape=(2, *shape)))()))
    draws = ppl.simulate(model, draws=4000, seed=1).prior["x"].values[0]
    assert_moments(draws, 0, 0.49 * cov)
    expected = stats.multivariate_normal(cov=0.49 * cov, allow_singular=True).logpdf(draws[0].reshape(2, -1))
    assert model.log_density({"x": draws[0]}) == pytest.approx(expected.sum())
    assert dist.logp(draws[0, 0] + 0.1) == -np.inf


@pytest.mark.parametrize("noncentered", [False, True])
def test_sampling_gives_back_the_priors(noncentered):
    cov = np.array([[1.0, 0.6], [0.6, 2.0]])

    @ppl.model
    def priors():
        factor = ppl.prior("factor", ppl.LKJCholesky(3, 2.0))
        ppl.derived("r", (factor @ factor.T)[2, 1])
        ppl.prior("b", ppl.MvNormal([1, 2], tau=np.linalg.inv(cov)), shape=(3, 2), noncentered=noncentered)
        ppl.prior("s", ppl.ICAR(ISLANDS, 0.7), noncentered=noncentered)

    idata = ppl.sample(priors(), seed=1, progress=False)
    for statistic, exact in (
        (lambda d: d["r"] ** 2, 1 / 6),
        (lambda d: (d["b"][..., 1, 0] - 1) * (d["b"][..., 1, 1] - 2), 0.6),
        (lambda d: d["s"][..., 6] ** 2, 0.49 * graph_covariance(ISLANDS)[6, 6]),
    ):
        found = ppl.expectation(idata, statistic)
        assert abs(found.mean - exact) < 4 * found.mcse


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.MvNormal(0, [[1, 2], [2, 1]]).logp([0, 0]), "cov must be positive definite"),
        (lambda: ppl.MvNormal(0, [[1, 0], [0.5, 1]]).logp([0, 0]), "cov must be symmetric"),
        (lambda: ppl.MvNormal(0, chol=[[1, 0.5], [0, 1]]).logp([0, 0]), "chol must be lower triangular"),
        (lambda: ppl.MvNormal([0, 0, 0], np.eye(2)), r"mu has shape \(3,\)"),
        (lambda: ppl.MvNormal(0), "takes cov, or tau, or chol"),
        (lambda: ppl.MvNormal(0, [1, 2]), "square matrix"),
        (lambda: ppl.LKJCorr(2.5), "whole number"),
        (lambda: ppl.ZeroSumNormal([1, 2]), "length 1 along"),
        (lambda: ppl.model(lambda: ppl.prior("x", ppl.ZeroSumNormal()))(), "shape"),
        (lambda: ppl.ICAR(np.eye(3)), "Graph.from_sparse"),
        (lambda: ppl.ICAR(ppl.Graph(2, [(0, 1)], weights=[-1])), "edge 0 has -1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_dirichlet_multinomial(assert_moments):
    a, x = np.array([0.3, 2, 5]), np.array([[0, 2, 7], [4, 4, 1]])
    dist, exact = ppl.DirichletMultinomial(9, a), stats.dirichlet_multinomial(a, 9)
    np.testing.assert_allclose(dist.logp(x), exact.logpmf(x))
    np.testing.assert_allclose(
        ppl.DirichletMultinomial(9, 1e15 * a).logp(x), ppl.Multinomial(9, a / 7.3).logp(x)
    )
    assert dist.logp([1, 1, 1]) == -np.inf
    assert_moments(dist.sample(1, 8000), exact.mean(), exact.cov())


def laplacian_of(graph):
    weights = np.zeros((graph.n, graph.n))
    weights[tuple(graph.edges.T)] = graph.weights
    return np.diag((weights + weights.T).sum(1)), weights + weights.T


@pytest.mark.parametrize("alpha", [-0.6, 0.95])
def test_car(alpha, assert_moments, assert_gradient):
    graph = ppl.Graph(6, [(0, 4), (4, 2), (2, 0), (2, 3), (1, 5)], weights=[1, 2, 0.5, 3, 1.5])
    (degrees, weights), mu, x = laplacian_of(graph), RNG.normal(size=6), RNG.normal(size=(3, 6))
    cov = np.linalg.inv(2.5 * (degrees - alpha * weights))
    for form in (graph, weights, scipy.sparse.csr_matrix(weights)):
        np.testing.assert_allclose(
            ppl.CAR(mu, form, alpha, 2.5).logp(x), stats.multivariate_normal(mu, cov).logpdf(x)
        )
    assert_moments(ppl.CAR(mu, graph, alpha, 2.5).sample(1, 8000), mu, cov)
    model = ppl.model(lambda: ppl.prior("x", ppl.CAR(mu, graph, ppl.prior("a", ppl.Flat()), 2.5)))()
    assert_gradient(model, {"a": alpha, "x": x[0]})
    with pytest.raises(ValueError, match="site 3 has none"):
        ppl.CAR(0, ISLANDS, alpha, 1)
    with pytest.raises(ValueError, match="must be symmetric"):
        ppl.CAR(0, np.triu(weights), alpha, 1)


def test_the_scaling_factor_of_bym2():
    degrees, weights = laplacian_of(ISLANDS)
    variances, expected = np.linalg.pinv(degrees - weights, rtol=1e-10).diagonal(), np.ones(7)
    for part in ([0, 2, 4, 6], [1, 5]):
        expected[part] = stats.gmean(variances[part])
    np.testing.assert_allclose(ppl.ICAR(ISLANDS).scaling_factor(), expected)
    ring = ppl.Lattice((150,), periodic=True)
    np.testing.assert_allclose(ppl.ICAR(ring).scaling_factor(), (150**2 - 1) / (12 * 150))
