"""Zeros that no parameter can move, and arrays with no elements."""

import numpy as np
import pytest
import scipy.special
from graphs import assert_compiles_faithfully, central_differences, compiled, traced

import ppl
from ppl.expressions.graph import ops
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate, walk
from ppl.expressions.graph.singular import singular

X = np.array([0, 0, 2, 0, 1.0])
POINTS = np.array([[0, 0], [1, 2], [1, 2], [3, 0.5]])


def stock(d):
    return ppl.scan(lambda s, x: (d * s + x,) * 2, 0.0, X)[1]


def hill(x, b):
    return 1 / (1 + x**-b)


def distances(p):
    scaled = POINTS / p
    return np.sqrt(((scaled[:, None] - scaled) ** 2).sum(-1))


def compartments(p):
    def slope(t, y):
        return [np.where(t > 1, p[0], 0), hill(p[0] * y[0], 1 + p[1])]

    return ppl.odeint(slope, [0, 0], [0, 3], rtol=1e-10, atol=1e-12)


PINNED = {
    "stock": lambda p: stock(p[0]) ** 0.6,
    "stock, latent power": lambda p: hill(stock(p[0]), p[1]),
    "root in a loop": lambda p: ppl.scan(lambda s, x: (np.sqrt(p[0] * s) + p[1] * x,) * 2, 0.0, X)[1],
    "log in a loop": lambda p: ppl.scan(lambda s, x: (np.exp(p[1] * np.log(p[0] * s)) + x,) * 2, 0.0, X)[1],
    "hill": lambda p: hill(p[0] * X, p[1]),
    "hill by logs": lambda p: scipy.special.expit(p[1] * (np.log(p[0] * X) - p[0])),
    "over a dose": lambda p: 1 / (1 + (p[0] / X) ** p[1]),
    "dose over": lambda p: (X / p[0]) ** p[1],
    "reciprocals": lambda p: 1 / (p[1] + 1 / (p[0] * X)),
    "decay": lambda p: np.exp(-p[1] / (p[0] * X)),
    "saturation": lambda p: (1 - np.exp(-p[0] * X)) ** p[1],
    "cumulative": lambda p: np.sqrt(np.cumsum(p[0] * X)) * p[1],
    "matrix": lambda p: hill(POINTS @ p, p[1]),
    "distances": lambda p: np.exp(-distances(p)),
    "hypot": lambda p: np.hypot(p[0] * X, p[1] * X),
    "angle": lambda p: np.arctan2(p[0] * X, p[1] * X),
    "hinge": lambda p: np.sqrt(p[1] * np.maximum(X - p[0], 0)),
    "condition": lambda p: hill(p[1] * (p[0] < X), p[1]),
    "padding": lambda p: hill(p[0] * np.concatenate([[0], p]), p[1]),
    "empty compartment": lambda p: np.sqrt(compartments(p)),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_zero_that_cannot_move_adds_nothing_to_a_gradient(name):
    node, inputs = traced(lambda p: PINNED[name](p).sum(), [0.4, 0.7])
    ((variable, point),) = inputs.items()
    expected = central_differences(lambda p: evaluate([node], {variable: p})[0], point, 1e-4)
    np.testing.assert_allclose(compiled(gradient(node, [variable]), inputs)[0], expected, rtol=1e-5)


def test_ordinary_expressions_have_no_guards():
    node, _ = traced(lambda p: np.log(np.exp(p[0] + p[1] * X) + 1 / p[1] ** 2).sum(), [0.4, 0.7])
    assert ops.log in {step.op for step in walk([node])} and not singular(walk([node]))


EMPTY = {
    "product": lambda a, b: a @ b,
    "three factors": lambda a, b: b @ np.ones((9, 9)) @ a,
    "both empty": lambda a, b: b @ a,
    "vectors": lambda a, b: a[0] @ b[:, 0],
    "data matrix": lambda a, b: np.ones((30, 0)) @ b[:, 0],
    "no rows": lambda a, b: np.ones((0, 9)) @ (a.sum(1) + 1),
    "solve": lambda a, b: np.linalg.solve(2 * np.eye(9) + a @ b, a),
    "empty stack": lambda a, b: np.linalg.cholesky(b[:, :, None] * b[:, None]),
    "empty stack solve": lambda a, b: np.linalg.inv(b[:, :, None] * b[:, None]),
    "empty stack slogdet": lambda a, b: np.linalg.slogdet(b[:, :, None] * b[:, None])[1],
    "empty stack product": lambda a, b: (b[:, :, None] * b[:, None]) @ (b[:, :, None] + b[:, None]),
    "no determinant": lambda a, b: np.linalg.det(b @ a),
    "no inverse": lambda a, b: np.linalg.inv(b @ a),
    "no factor": lambda a, b: np.linalg.cholesky(b @ a),
    "cumsum": lambda a, b: np.cumsum(a, 1) + np.cumsum(a, 0),
    "sort": lambda a, b: np.sort(a, 1) + np.sort(a, 0),
    "max": lambda a, b: a.max(0),
    "prod": lambda a, b: a.prod(1),
    "sum": lambda a, b: np.exp(a).sum(1) + b.sum(),
    "index": lambda a, b: a[[3, 1, 1]],
    "join": lambda a, b: np.concatenate([a, np.ones((9, 2)), b.T], 1),
    "roll": lambda a, b: np.roll(a, 1, 0) + np.flip(a) * np.where(a > 0, a, 1),
}


@pytest.mark.parametrize("name", EMPTY)
def test_arrays_with_no_elements(name):
    arrays = np.zeros((9, 0)), np.zeros((0, 9))
    node, inputs = traced(EMPTY[name], *arrays)
    np.testing.assert_allclose(evaluate([node], inputs)[0], EMPTY[name](*arrays), strict=True)
    assert_compiles_faithfully([node, *gradient(ppl.Tensor(node).sum().node, list(inputs))], inputs)


def test_a_loop_over_rows_with_no_elements():
    def loop(a, rate):
        (empty, total), rows = ppl.scan(
            lambda c, x: ((c[0] * x, rate * c[1] + x.sum()), c[0]), (a[0], 1.0), a
        )
        return total + empty.sum() + rows.sum()

    node, inputs = traced(loop, np.zeros((3, 0)), 2.0)
    nodes = [node, gradient(node, list(inputs))[1]]
    assert compiled(nodes, inputs) == evaluate(nodes, inputs) == [8, 12]
