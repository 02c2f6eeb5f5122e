"""Linear algebra on tensors against NumPy's own, at sizes that take each route: written out, loops, LAPACK."""

import numpy as np
import pytest
import scipy.linalg
from graphs import assert_compiles_faithfully, traced

import ppl
from ppl.compiler.program import Program
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate
from ppl.expressions.linalg.functions import covariance_terms

RNG = np.random.default_rng(5)


def triangular(a, b, lower):
    solver = ppl.solve_triangular if isinstance(a, ppl.Tensor) else scipy.linalg.solve_triangular
    if solver is not ppl.solve_triangular and np.ndim(a) > 2:  # SciPy takes stacks only from 1.16.
        return np.linalg.solve((np.tril if lower else np.triu)(a), b)
    return solver(a, b, lower=lower)


def gaussian(a, b):
    matrix, rows = (a + a.mT if isinstance(a, np.ndarray) else a + a.swapaxes(-1, -2)), b.swapaxes(-1, -2)
    matrix = matrix[..., None, :, :] if a.ndim > 2 else matrix
    if isinstance(a, ppl.Tensor):
        return sum(covariance_terms(matrix, rows))
    return (rows * np.linalg.solve(matrix, rows[..., None])[..., 0]).sum(-1) + np.linalg.slogdet(matrix)[1]


FUNCTIONS = {
    "cholesky": lambda a, b: np.linalg.cholesky(a),
    "upper cholesky": lambda a, b: np.linalg.cholesky(a, upper=True),
    "lower solve": lambda a, b: triangular(a, b, True),
    "upper solve": lambda a, b: triangular(a, b, False),
    "solve": lambda a, b: np.linalg.solve(a[..., ::-1], b),
    "solve vector": lambda a, b: np.linalg.solve(a, b.reshape(-1)[: a.shape[-1]]),
    "inv": lambda a, b: np.linalg.inv(a),
    "det": lambda a, b: np.linalg.det(a[..., ::-1] / 3),
    "products": lambda a, b: b.swapaxes(-1, -2) @ a.swapaxes(-1, -2) @ a @ b,
    "gaussian": gaussian,
}


def check_slope(node, inputs, function):
    """Along one random direction."""
    moves = [RNG.normal(size=x.shape) * 1e-6 for x in inputs]
    slopes = gradient(node, list(inputs))
    ends = [function(*(x + side * move for x, move in zip(inputs.values(), moves))) for side in (1, -1)]
    change = sum((slope * move).sum() for slope, move in zip(evaluate(slopes, inputs), moves))
    assert change == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-5)
    assert_compiles_faithfully([node, *slopes], inputs, rtol=1e-9)


@pytest.mark.parametrize(("stack", "n"), [((), 3), ((), 9), ((), 30), ((2,), 2), ((2,), 7), ((2,), 25)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, stack, n):
    function = FUNCTIONS[name]
    arrays = 3 * np.eye(n) + RNG.normal(size=(*stack, n, n)) / n, RNG.normal(size=(*stack, n, 8))
    node, inputs = traced(function, *arrays)
    batch = {
        x: np.stack([value, 2 * value]) if k else value[None] for k, (x, value) in enumerate(inputs.items())
    }
    np.testing.assert_allclose(evaluate([node], batch, True)[0][0], function(*arrays), atol=1e-11)
    weights = RNG.normal(size=node.shape)
    check_slope((ppl.Tensor(node) * weights).sum().node, inputs, lambda *x: (function(*x) * weights).sum())


def test_the_gaussian_shortcut_has_second_derivatives():
    node, inputs = traced(
        lambda a, b: gaussian(a, b).sum(), np.eye(6) + RNG.random((6, 6)) / 6, RNG.random((6, 2))
    )
    size = sum((ppl.Tensor(slope) ** 2).sum() for slope in gradient(node, list(inputs))).node
    check_slope(size, inputs, lambda *x: evaluate([size], dict(zip(inputs, x)))[0])


@pytest.mark.parametrize("n", [2, 9, 30])
@pytest.mark.parametrize("bad", [-1.0, 0.0, np.nan])
def test_a_matrix_that_is_not_positive_definite_rejects_the_point(n, bad):
    node, inputs = traced(lambda a: np.linalg.cholesky(a).sum(), np.diag([1.0] * (n - 1) + [bad]))
    assert Program(value=node).bind(inputs)() == -np.inf
    assert np.isnan(evaluate([node], inputs)[0])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"square matrix.*\(2, 3\)"):
        traced(np.linalg.cholesky, np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"\(2, 2\), but a right-hand side of \(3,\)"):
        traced(np.linalg.solve, np.eye(2), np.ones(3))
    with pytest.raises(ValueError, match="not positive definite"):
        np.linalg.cholesky(ppl.constant(-np.eye(2)))
