"""`odeint` against closed forms and SciPy's solver of order 8."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from graphs import assert_compiles_faithfully, central_differences, compiled, traced
from scipy.integrate import solve_ivp

import ppl
from ppl.compiler.program import Program
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate
from ppl.native.failure import Control

TIMES = np.array([0, 0.5, 0.5, 2, 7])
RNG = np.random.default_rng(8)


def exact(function, y0, times, t0=0.0):
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-13, "dense_output": True}
    return solve_ivp(function, (t0, times[-1]), y0, **options).sol(times).T


def predators(solve, p, y0):
    return solve(
        lambda t, y: [p[0] * y[0] - y[0] * y[1], p[1] * y[0] * y[1] - y[1] + np.cos(t) / 9], y0, TIMES
    )


def latent_times(solve, p, times):
    return solve(lambda t, y: -p * y * t + 1, p[::-1], times[1:], t0=times[0])


def forced(solve, levels, y0):
    return solve(lambda t, y: np.interp(t, [0.5, 2, 7], levels) - y, y0, TIMES)


def ring(solve, p, y0):
    return solve(lambda t, y: p[0] * (np.roll(y, 1) - y) - p[1] * y**2 * y.mean(), y0, TIMES)


def one_each(solve, rate, y0):
    return np.stack([solve(lambda t, y, k=k: -k * y, y0, TIMES) for k in rate])


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (predators, [[1.3, 0.6], [2.0, 0.7]]),
        (latent_times, [[0.4, 1.2], [0.3, 1.0, 2.5]]),
        (forced, [[0.4, 1.2, -1.0], [0.3]]),
        (ring, [[0.8, 0.3], RNG.random(40)]),
        (one_each, [[0.3, 0.9], [2.0]]),
    ],
)
def test_values_and_gradients(function, arrays):
    arrays = [np.array(array) for array in arrays]
    node, inputs = traced(lambda *args: function(ppl.odeint, *args), *arrays)
    expected = function(exact, *arrays)
    weights = RNG.normal(size=node.shape)
    slopes = gradient((ppl.Tensor(node) * weights).sum().node, list(inputs))
    values, *found = compiled([node, *slopes], inputs)
    np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-7)
    for k, slope in enumerate(found):
        move = RNG.normal(size=slope.shape)

        def total(size, k=k, move=move):
            return (function(exact, *arrays[:k], arrays[k] + size * move, *arrays[k + 1 :]) * weights).sum()

        assert (slope * move).sum() == pytest.approx(central_differences(total, 0.0, 1e-5), rel=1e-4)
    assert_compiles_faithfully([node, *slopes], inputs, rtol=1e-7)
    assert pickle.loads(pickle.dumps(node)) is node


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_interpolation(count):
    knots, x = np.sort(RNG.normal(size=count)), np.r_[RNG.normal(size=30) * 2, np.nan]
    node, inputs = traced(lambda x, levels: np.interp(x, knots, levels), x, levels := RNG.normal(size=count))
    np.testing.assert_allclose(compiled([node], inputs)[0], np.interp(x, knots, levels), atol=1e-14)


def test_the_error_follows_the_tolerance():
    matrix = np.array([[-0.1, 2.0], [-2.0, -0.3]])
    expected = [scipy.linalg.expm(matrix * t)[:, 0] for t in TIMES]
    for rtol in (1e-3, 1e-6, 1e-10):
        node, inputs = traced(
            lambda a, r=rtol: ppl.odeint(lambda t, y: a @ y, [1, 0], TIMES, rtol=r, atol=r / 100), matrix
        )
        assert abs(compiled([node], inputs)[0] - expected).max() < 5 * rtol


def test_a_solver_inside_a_scan():
    def doses(rate, amounts):
        return ppl.scan(
            lambda y, x: (ppl.odeint(lambda t, y: -rate * y, y + x, [2.0], t0=0)[0], None), 0, amounts
        )[0]

    node, inputs = traced(doses, 0.4, [1.0, 3.0])
    value, slope = compiled([node, gradient(node, list(inputs))[0]], inputs)
    assert value == pytest.approx(np.exp(-1.6) + 3 * np.exp(-0.8), rel=1e-5)
    assert slope == pytest.approx(-4 * np.exp(-1.6) - 6 * np.exp(-0.8), rel=1e-5)


def test_a_failed_solve_rejects_the_point_and_is_counted():
    node, inputs = traced(lambda k: ppl.odeint(lambda t, y: k * y**2, 1.0, [0, 2], max_steps=300)[-1], 0.25)
    ((rate, cell),) = inputs.items()
    control = Control()
    context = Program(value=node, outputs=gradient(node, [rate])).bind(inputs, control)
    for cell[...] in (1.0, np.nan, 1e300):  # The solution 1 / (1 - k t) blows up before t = 2.
        assert context() == -np.inf
    assert (control.stop, control.failures) == (False, 3)
    cell[...] = 0.25
    assert (context(), context.outputs[0]) == pytest.approx((2, 8), rel=1e-5)
    batch = evaluate([node], {rate: np.array([0.25, 1.0, np.nan, -1.0])}, batched=True)[0]
    np.testing.assert_allclose(batch, [2, np.nan, np.nan, 1 / 3], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [0, 2, 1]}, "never decrease.*1 at row 2"),
        ({"t0": 3}, "never decrease"),
        ({"times": 1.0}, "vector of times"),
        ({"function": lambda t, y: [y, y]}, r"returns shape \(2,\), but y0 has \(\)"),
        ({"function": lambda t, y: -1e7 * y, "max_steps": 20}, "more than max_steps"),
        ({"atol": 0}, "atol > 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ppl.odeint(**{"function": lambda t, y: -y, "y0": 1.0, "times": [0, 1], **options})
