"""Spellings of one model have one value and gradient, and about one cost."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import ppl
from ppl import likelihood, prior
from ppl.expressions.graph.node import evaluate, placeholder
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.selection import selected
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of
from ppl.native.memory import address_of, aligned

RNG, N = np.random.default_rng(0), 300
X, Y, BITS = RNG.normal(size=(N, 8)), RNG.normal(size=N), RNG.integers(2, size=N)
ROW, COLUMN = RNG.integers(100, size=N), RNG.integers(70, size=N)
SPARSE = np.eye(100)[ROW] * Y[:, None] + np.eye(100)[COLUMN] * BITS[:, None]


def normal(name, *shape):
    return prior(name, ppl.Normal(0, 1), shape=shape)


def outcome(eta):
    likelihood("y", ppl.Bernoulli(logit_p=eta), BITS)


def topics(count):
    def factors():
        theta = prior("theta", ppl.Dirichlet(np.ones((100, count))))
        return theta, prior("phi", ppl.Dirichlet(np.ones((count, 70))))

    return (
        factors,
        lambda t, p: ppl.factor("w", np.log((t[ROW] * p.T[COLUMN]).sum(1))),
        lambda t, p: likelihood("w", ppl.Categorical(t[ROW] @ p), COLUMN),
    )


def diagonal(**power):
    ((form, exponent),) = power.items()
    return (
        lambda: (normal("mu", N), prior("s", ppl.HalfNormal(1), shape=N)),
        lambda mu, s: likelihood("y", ppl.Normal(mu, s), Y),
        lambda mu, s: likelihood("y", ppl.MvNormal(mu, **{form: np.diag(s**exponent)}), Y),
    )


PAIRS = {
    "few topics": topics(3),
    "more topics": topics(8),
    "many topics": topics(20),
    "covariance": diagonal(cov=2),
    "precision": diagonal(tau=-2),
    "factor": diagonal(chol=1),
    "sum of columns": (lambda: [normal("b", 8)], lambda b: outcome(X @ b), lambda b: outcome((b * X).sum(1))),
    "sparse": (
        lambda: [normal("a", 100)],
        lambda a: outcome(a[ROW] * Y + a[COLUMN] * BITS),
        lambda a: outcome(SPARSE @ a),
    ),
    "triangle": (lambda: [normal("e", N)], lambda e: outcome(np.cumsum(e)), lambda e: outcome(np.tri(N) @ e)),
    "low rank": (
        lambda: (normal("u", 100, 8), normal("v", 70, 8)),
        lambda u, v: outcome((u[ROW] * v[COLUMN]).sum(1)),
        lambda u, v: outcome((u @ v.T)[ROW, COLUMN]),
    ),
    "table": (
        lambda: (normal("a", 100), normal("d", 70)),
        lambda a, d: outcome(a[ROW] - d[COLUMN]),
        lambda a, d: likelihood("y", ppl.Bernoulli(expit(a[:, None] - d)[ROW, COLUMN]), BITS),
    ),
}


def measured(model):
    """The value, gradient and operation count of the compiled density."""
    density = density_of(space_of(model))
    replica, program = Replica(density), density.program(model.latents, True)
    replica.reals[:] = np.random.default_rng(1).uniform(-1, 1, replica.reals.size)
    gradient = aligned(replica.reals.size)
    return replica.bind(program)(address_of(replica.reals), address_of(gradient)), gradient, program.cost


@pytest.mark.parametrize("case", PAIRS)
def test_two_spellings_agree_and_cost_alike(case):
    declare, *spellings = PAIRS[case]
    plain, other = (measured(ppl.model(lambda spell: spell(*declare()))(spell)) for spell in spellings)
    assert other[0] == pytest.approx(plain[0], rel=1e-11)
    np.testing.assert_allclose(other[1], plain[1], rtol=1e-8, atol=1e-9)
    assert other[2] < 2.2 * plain[2]


@pytest.mark.parametrize("count", [3, 8, 20])
def test_a_product_whose_rows_do_not_sum_to_one_has_no_density(count):
    @ppl.model
    def topics():
        theta = prior("theta", ppl.Uniform(0, 1), shape=(100, count))
        likelihood("w", ppl.Categorical((theta @ np.full((count, 70), 1 / 70))[ROW]), COLUMN)

    theta = np.full((100, count), 1 / count)
    assert topics().log_density({"theta": theta}) == pytest.approx(-N * np.log(70))
    theta[ROW[0], 0] *= 0.9
    assert topics().log_density({"theta": theta}) == -np.inf


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: np.exp(x.T[::-1] + x[:, 0]),
        lambda x: np.concatenate([x, np.sin(x[:3])]),
        lambda x: np.bincount(ROW[:40] % 9, x.ravel()[:40]),
        lambda x: (x[:, :, None] * x[:, None]).sum(0),
        lambda x: x.T @ np.cos(x),
        lambda x: x[ROW % 20] @ x.T,
        lambda x: X @ x[0, :8],
        lambda x: x[np.argsort(x[:, 0])],
        lambda x: np.cumsum(x, 1) > 0,
    ],
)
@pytest.mark.parametrize("shape", [(), (5,), (2, 4)])
def test_selection_is_indexing(expression, shape):
    x = placeholder("x", (20, 30))
    node, values = expression(Tensor(x)).node, {x: RNG.normal(size=x.shape)}
    index = RNG.integers(node.size, size=shape)
    whole, part = evaluate([node, selected(node, index)], values)
    np.testing.assert_allclose(part, whole.ravel()[index], atol=1e-12)


@ppl.model
def vectors(y, jitter=0.5):
    t = np.arange(y.shape[-1])
    cov = np.exp(-0.5 * ((t[:, None] - t) / prior("length", ppl.Uniform(1, 5))) ** 2) + jitter * np.eye(
        len(t)
    )
    likelihood("y", ppl.MvNormal(prior("mu", ppl.Flat()), cov), y, missing="omit")


@pytest.mark.parametrize(("width", "share", "jitter"), [(3, 0.4, 0.5), (9, 0.4, 0.5), (25, 0.1, 1e-8)])
def test_vectors_with_gaps_have_the_density_of_what_is_present(width, share, jitter):
    def covariance(length):
        t = np.arange(width)
        return np.exp(-0.5 * ((t[:, None] - t) / length) ** 2) + jitter * np.eye(width)

    def exact(length):
        rows = [
            (row[kept], covariance(length)[np.ix_(kept, kept)]) for row, kept in zip(y, present) if kept.any()
        ]
        return sum(
            stats.multivariate_normal.logpdf(
                row, None, stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
            )
            for row, cov in rows
        )

    rng = np.random.default_rng(2)
    y, present = rng.multivariate_normal(np.zeros(width), covariance(3), 30), rng.random((30, width)) > share
    model, point = vectors(np.where(present, y, np.nan), jitter), {"length": 3.0, "mu": 0.0}
    assert model.log_density(point) == pytest.approx(exact(3) - np.log(4), abs=1e-4)
    assert model.gradient(point)["length"] == pytest.approx((exact(3.001) - exact(2.999)) / 0.002, rel=1e-3)


def test_a_gap_costs_little():
    gap = np.where(np.arange(X.size).reshape(X.shape) == 3, np.nan, X)
    assert measured(vectors(gap))[2] < 2 * measured(vectors(X))[2]
