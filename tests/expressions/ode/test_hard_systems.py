"""Stiff systems, equilibria, switches and pulses, against closed forms and SciPy's Radau."""

import numpy as np
import pytest
from graphs import central_differences, compiled, traced
from scipy.integrate import solve_ivp
from scipy.special import expit

import ppl
from ppl.expressions.graph.gradient import gradient


def solved(function, p):
    """The values of a function of a vector, and the gradient of their sum."""
    node, inputs = traced(function, np.array(p, float))
    return compiled([node, *gradient(ppl.Tensor(node).sum().node, list(inputs))], inputs)


def from_zero(slope, times, y0=0.0):
    return lambda p: ppl.odeint(lambda t, y: slope(t, y, p), y0(p) if callable(y0) else y0, times, t0=0)


def infusion(t, start, end, rate, k):
    """The solution of y' = rate * (start < t < end) - k y."""
    on = np.clip(t - start, 0, end - start)
    return -rate / k * np.expm1(-k * on) * np.exp(-k * np.maximum(t - end, 0))


T = np.array([2.0, 3, 5])
DAYS = np.array([30.0, 55, 100])
CLOSED_FORMS = {
    "equilibrium": (
        from_zero(lambda t, y, p: p[0] - p[1] * y, [24, 72, 168], lambda p: p[0] / p[1]),
        lambda p: np.full(3, p[0] / p[1]),
        [10, 2],
    ),
    "equilibrium by chance": (
        from_zero(lambda t, y, p: p[0] * (p[1] - y), T, 1e6),
        lambda p: p[1] + (1e6 - p[1]) * np.exp(-p[0] * T),
        [0.7, 1e6],
    ),
    "zero solution": (
        from_zero(lambda t, y, p: [y[1], -4 * y[0]], [10, 30], lambda p: np.stack([p[0], 0])),
        lambda p: p[0] * np.array([[np.cos(2 * t), -2 * np.sin(2 * t)] for t in (10, 30)]),
        [0],
    ),
    "forcing of size zero": (
        from_zero(lambda t, y, p: p[0] * np.cos(9 * t), T),
        lambda p: p[0] * np.sin(9 * T) / 9,
        [0],
    ),
    "stiff decay": (
        from_zero(lambda t, y, p: p[0] * (p[1] - y), [1e-5, 50, 200]),
        lambda p: -p[1] * np.expm1(-p[0] * np.array([1e-5, 50, 200])),
        [1e5, 2],
    ),
    "lag": (
        from_zero(lambda t, y, p: np.where(t > p[0], p[1], 0) - p[2] * y, T),
        lambda p: infusion(T, p[0], 9, *p[1:]),
        [1.2, 4, 0.5],
    ),
    "stiff with a lag": (
        from_zero(lambda t, y, p: [1e6 * (np.where(t > p[0], p[1], 0) - y[0]), y[0]], T, [1.0, 0.0]),
        lambda p: np.stack([p[1] + 0 * T, 1e-6 + p[1] * (T - p[0] - 1e-6)], 1),
        [1.2, 4],
    ),
    "molar units": (
        lambda p: 1e12 * from_zero(lambda t, y, p: -p[0] * y, T, 1e-12)(p),
        lambda p: np.exp(-p[0] * T),
        [0.9],
    ),
    "molar units from zero": (
        lambda p: 1e10 * from_zero(lambda t, y, p: np.where(t > 1, 1e-10, 0) - p[0] * y, T)(p),
        lambda p: infusion(T, 1, 9, 1, p[0]),
        [2.0],
    ),
    "rare invader": (
        lambda p: from_zero(lambda t, y, p: np.stack([1, p[0]]) * y * (1 - y), DAYS, [1, 1e-12])(p)[:, 1],
        lambda p: expit(p[0] * DAYS + np.log(1e-12)),
        [0.9],
    ),
    "narrow pulse": (
        from_zero(lambda t, y, p: (abs(t - p[0]) < 1e-6 * p[1]) * 1e6 - y, T),
        lambda p: 2e6 * np.sinh(1e-6 * p[1]) * np.exp(p[0] - T),
        [1.7, 0.5],
    ),
    "daily doses": (
        from_zero(lambda t, y, p: np.where((t - p[0]) % p[1] < p[2], 50, 0) - 0.1 * y, DAYS),
        lambda p: sum(infusion(DAYS, p[0] + k * p[1], p[0] + k * p[1] + p[2], 50, 0.1) for k in range(5)),
        [1.3, 24, 0.05],
    ),
    "staircase": (
        from_zero(lambda t, y, p: np.floor(t / p[0]), T),
        lambda p: sum(np.maximum(T - k * p[0], 0) for k in range(1, 9)),
        [0.7],
    ),
    "list of doses": (
        from_zero(lambda t, y, p: ((t >= p) & (t < p + 0.01)).sum() - y, T),
        lambda p: sum(infusion(T, start, start + 0.01, 1, 1) for start in p),
        [0.2, 0.5, 1, 1.5, 2.2, 2.9, 3.3, 4],
    ),
    "equal lags": (
        from_zero(lambda t, y, p: np.where((t > p) & (t < 9), [1, 2, 5], 0) + (t > 1) - y, T, np.zeros(3)),
        lambda p: infusion(T[:, None], p, 9, np.array([1, 2, 5]), 1) + infusion(T[:, None], 1, 9, 1, 1),
        [1, 1, 1],
    ),
    "threshold in the state": (
        from_zero(lambda t, y, p: np.where(y < p[0], p[1] * y, 0.3), T, lambda p: p[2]),
        lambda p: p[0] + 0.3 * (T - np.log(p[0] / p[2]) / p[1]),
        [3, 1.5, 0.4],
    ),
    "emptying": (
        from_zero(lambda t, y, p: [np.where(y[0] > 0, -p[0], 0), y[0]], T, [1.0, 0.0]),
        lambda p: np.stack([0 * T, 0.5 / p[0] + 0 * T], 1),
        [0.8],
    ),
    "resting on a threshold": (
        from_zero(lambda t, y, p: np.where(y < 1, p[0] * (1 - y), 0), [0.01, 100]),
        lambda p: -np.expm1(-p[0] * np.array([0.01, 100])),
        [70],
    ),
    "peaks of a wave": (
        from_zero(lambda t, y, p: 1.0 * (np.sin(t) > p[0]), [20 * np.pi]),
        lambda p: 20 * np.arccos(p),
        [0.99],
    ),
    "kink in the state": (
        from_zero(lambda t, y, p: np.maximum(y, p[0]), T),
        lambda p: p[0] * np.exp(T - 1),
        [0.6],
    ),
    "draining tank": (
        from_zero(lambda t, y, p: -p[0] * np.sqrt(np.maximum(y, 0)), T, 1.0),
        lambda p: np.maximum(1 - p[0] * T / 2, 0) ** 2,
        [0.8],
    ),
    "spike in a table": (
        from_zero(lambda t, y, p: np.interp(t - p[0], [0, 1, 1.001, 1.002, 9], [0, 0, 1e3, 0, 0]) - y, T),
        lambda p: np.exp(1.001 + p[0] - T),
        [0.4],
    ),
    "Gaussian pulse": (
        from_zero(lambda t, y, p: 1e3 * np.exp(-(((t - p[0]) / 1e-3) ** 2)) - y, T),
        lambda p: np.sqrt(np.pi) * np.exp(p[0] - T),
        [1.37],
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name):
    function, exact, p = CLOSED_FORMS[name]
    values, slope = solved(function, p)
    np.testing.assert_allclose(values, exact(np.array(p, float)), rtol=2e-5, atol=1e-7)
    expected = central_differences(lambda p: exact(p).sum(), p, 1e-4)
    np.testing.assert_allclose(slope, expected, rtol=1e-4, atol=1e-8)


def test_a_pulse_between_two_steep_ramps():
    def slope(t, y, p):
        return 1e3 * (expit(1e5 * (t - p[0])) - expit(1e5 * (t - p[0] - 1e-3))) - y

    values, (by_start,) = solved(from_zero(slope, T), [1.37])
    np.testing.assert_allclose(values, np.exp(1.3705 - T), rtol=2e-5)
    # During the pulse the sensitivity is 1,000, and the solver's rtol of 1e-6 is relative to that.
    assert by_start == pytest.approx(values.sum(), abs=1e3 * 1e-6)


def robertson(t, y, p):
    first, second, third = 0.04 * p[0] * y[0], 3e7 * p[1] * y[1] ** 2, 1e4 * p[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


def van_der_pol(t, y, p):
    return [y[1], 1000 * p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]]


@pytest.mark.parametrize(
    ("slope", "y0", "times", "count"),
    [
        (robertson, [1.0, 0, 0], [0.4, 40, 4e3, 4e5], 3),
        pytest.param(van_der_pol, [2.0, 0], [500, 1000, 2000, 3000], 2, marks=pytest.mark.slow),
    ],
)
def test_stiff_systems(slope, y0, times, count):
    def reference(p):
        return solve_ivp(slope, (0, times[-1]), y0, "Radau", times, args=(p,), rtol=1e-9, atol=1e-12).y.T

    weights, direction = np.arange(1, len(y0) + 1) ** 2, np.array([1, -0.7, 0.4])[:count]
    values, slopes = solved(lambda p: from_zero(slope, times, y0)(p) * weights, np.ones(count))
    up, down = (reference(1 + step * direction) * weights for step in (1e-4, -1e-4))
    np.testing.assert_allclose(values, (up + down) / 2, rtol=2e-5, atol=1e-9)
    assert slopes @ direction == pytest.approx((up - down).sum() / 2e-4, rel=1e-4)


def test_a_stiff_external_slope_needs_no_gradient():
    decay = ppl.external(lambda y, k: k * (1 - y))
    node, inputs = traced(lambda k: ppl.odeint(lambda t, y: decay(y, k), 0.0, [0, 200]), 1e5)
    np.testing.assert_allclose(compiled([node], inputs)[0], [0, 1], rtol=1e-6)


def doses_by_scan(t):
    def add_dose(carry, _):
        start, rate = carry
        return (start + 24, rate + ((t > start) & (t < start + 0.05))), None

    return ppl.scan(add_dose, (7.0, 0.0), length=4)[0][1]


@pytest.mark.parametrize(
    ("slope", "starts", "width"),
    [
        (lambda t, y, p: ppl.external(lambda t: 41 < t < 41.05)(t) - p[0] * y, [41], 0.05),
        (lambda t, y, p: doses_by_scan(t) - p[0] * y, [7, 31, 55, 79], 0.05),
        (ppl.external(lambda t, y, p: (41.1 < t < 42.1) - p[0] * y), [41.1], 1),
    ],
)
def test_pulses_that_the_graph_does_not_show(slope, starts, width):
    node, inputs = traced(from_zero(slope, DAYS), np.array([0.1]))
    exact = sum(infusion(DAYS, start, start + width, 1, 0.1) for start in starts)
    np.testing.assert_allclose(compiled([node], inputs)[0], exact, rtol=1e-3)


def test_a_component_of_rounding_error_does_not_fail_the_solve():
    def slope(t, y, p):
        growth = p[0] * y[1] * (1 - y[1] / 1e6)
        return [growth - (p[0] * y[1] - p[0] * y[1] ** 2 / 1e6), growth]

    node, inputs = traced(from_zero(slope, T, [0, 1e4]), np.array([0.7]))
    exact = np.stack([0 * T, 1e6 * expit(0.7 * T - np.log(99))], 1)
    np.testing.assert_allclose(compiled([node], inputs)[0], exact, rtol=1e-5, atol=1e-8)


def test_a_population_that_crashes_and_recovers():
    """It falls by e^-40. A few hundred steps each add up to rtol = 1e-6 to the error of its logarithm."""
    times = np.array([3.0, 6, 9, 12])
    solve = from_zero(lambda t, y, p: -p[0] * np.sin(t) * y, times, 1.0)
    logs, slope = solved(lambda p: np.log(solve(p)), [20.0])
    np.testing.assert_allclose(logs, 20 * (np.cos(times) - 1), atol=5e-4)
    np.testing.assert_allclose(slope, (np.cos(times) - 1).sum(), atol=5e-4)
