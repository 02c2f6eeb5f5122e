"""StateSpace against statsmodels' Kalman filter and smoother."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import ppl

RNG, STEPS = np.random.default_rng(3), 12


def covariance(*shape):
    root = RNG.normal(size=(*shape, shape[-1] + 1))
    return root @ root.mT


def system(m, p, time=()):
    """With p of None, a number at each step."""
    values = () if p is None else (p,)
    return {
        "transition": RNG.normal(size=(*time, m, m)) * 0.5 / np.sqrt(m),
        "state_intercept": RNG.normal(size=(*time, m)),
        "state_cov": covariance(*time, m),
        "design": RNG.normal(size=(*time, *values, m)),
        "obs_intercept": RNG.normal(size=(*time, *values)),
        "obs_cov": RNG.uniform(0.5, 2, time) if p is None else covariance(*time, p),
        "initial_mean": RNG.normal(size=m),
        "initial_cov": covariance(m),
    }


def reference(parts, y):
    y, m = y.reshape(len(y), -1), len(parts["transition"].T)
    smoother = KalmanSmoother(y.shape[1], m, selection=np.eye(m), tolerance=0)
    smoother.bind(np.ascontiguousarray(y))
    for name in parts.keys() - {"initial_mean", "initial_cov"}:
        by_step = np.reshape(parts[name], (-1, *smoother.shapes[name][:-1]))
        smoother[name] = np.asfortranarray(np.moveaxis(by_step, 0, -1))
    if isinstance(parts["initial_cov"], str):
        smoother.initialize_stationary()
    else:
        smoother.initialize_known(parts["initial_mean"], parts["initial_cov"])
    return smoother.smooth()


ARMA = {  # Both of its covariances are singular.
    "transition": np.array([[0.7, 1], [0, 0]]),
    "state_intercept": np.array([0.4, 0]),
    "state_cov": np.outer([1, -0.4], [1, -0.4]),
    "design": np.array([1.0, 0]),
    "obs_cov": 0.0,
    "initial_cov": "stationary",
}
SYSTEMS = {
    "numbers": system(2, None),
    "vectors": system(3, 2),
    "varying numbers": system(2, None, (STEPS,)),
    "varying vectors": system(2, 3, (STEPS,)),
    "large": system(9, 6),
    "ARMA": ARMA,
}


def series(parts, gaps):
    y = RNG.normal(size=(STEPS, *np.shape(parts["obs_cov"])[-1:] * (np.ndim(parts["obs_cov"]) > 1)))
    if gaps:
        y[[0, 5, 6, -1]] = np.nan
        y.reshape(STEPS, -1)[3, 0] = np.nan
    return y


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("name", SYSTEMS)
def test_density_and_smoothed_states(name, gaps):
    y = series(SYSTEMS[name], gaps)
    dist, expected = ppl.StateSpace(**SYSTEMS[name]), reference(SYSTEMS[name], y)
    np.testing.assert_allclose(dist.term_by_step(ppl.constant(y), gaps), expected.llf_obs, atol=1e-9)
    mean, cov = dist.smoothed_states(y)
    np.testing.assert_allclose(mean, expected.smoothed_state.T, atol=1e-9)
    np.testing.assert_allclose(cov, expected.smoothed_state_cov.T, atol=1e-9)


@ppl.model
def scaled(parts, y, shape=None, recover=None):
    """Every part depends on `a`, and is unchanged where that is 1."""
    a = ppl.prior("a", ppl.Flat())
    dist = ppl.StateSpace(**{k: v if isinstance(v, str) else a * v for k, v in parts.items()})
    dims = ["time", "value"][: len(shape or y.shape)]
    ppl.likelihood("y", dist, y, missing="omit", shape=shape, dims=dims)
    if recover is not None:
        ppl.likelihood("states", dist.states(recover), None)


@pytest.mark.parametrize(
    "name",
    [name if name in ("ARMA", "vectors") else pytest.param(name, marks=pytest.mark.slow) for name in SYSTEMS],
)
def test_compiled_density_and_gradient(name, assert_gradient):
    y = series(SYSTEMS[name], gaps=name != "ARMA")
    model = scaled(SYSTEMS[name], y)
    assert model.log_density({"a": 1.0}) == pytest.approx(reference(SYSTEMS[name], y).llf)
    assert_gradient(model, {"a": 0.9})
    assert model.log_density({"a": -0.5}) == -np.inf
    if name == "ARMA":
        assert model.log_density({"a": 1.5}) == -np.inf  # It is not stationary.


@pytest.mark.parametrize("name", ["ARMA", "varying vectors"])
def test_predict_fills_gaps_and_draws_states(name, fitted, assert_moments):
    parts, y = SYSTEMS[name], series(SYSTEMS[name], gaps=True)
    found = ppl.predict(
        scaled(parts, y, recover=y), fitted(scaled(parts, y), a=1.0), seed=1
    ).posterior_predictive
    expected = reference(parts, y)
    for t in (0, 5, 8):
        mean, cov = expected.smoothed_state[:, t], expected.smoothed_state_cov[..., t]
        if cov.trace() > 1e-6:
            assert_moments(found["states"].values[0, :, t], mean, cov)
    if name != "ARMA":  # The second step of the gap.
        design, mean, cov = (
            parts["design"][6],
            expected.smoothed_state[:, 6],
            expected.smoothed_state_cov[..., 6],
        )
        mean, cov = parts["obs_intercept"][6] + design @ mean, design @ cov @ design.T + parts["obs_cov"][6]
        assert_moments(found["y"].values[0, :, 6], mean, cov)


def test_a_value_missing_from_a_step_follows_the_others(assert_moments):
    """With no state to learn from, that is the regression on correlated noise."""
    from ppl.expressions.random import Random, evaluate_draws

    dist = ppl.StateSpace(
        transition=0, design=np.zeros((2, 1)), state_cov=1, obs_cov=[[2, 1], [1, 1]], initial_cov=1
    )
    node = dist.imputed(Random(), ppl.constant([[np.nan, 3.0]])).node
    assert_moments(evaluate_draws([node], {}, np.random.default_rng(1), 4000)[0][:, 0, 0], [3], [[1]])


def test_forecasts(fitted, assert_moments):
    parts, y = SYSTEMS["vectors"], series(SYSTEMS["vectors"], gaps=False)
    longer = scaled(parts, None, (STEPS + 3, 2))
    draws = ppl.predict(longer, fitted(scaled(parts, y), a=1.0), seed=1).posterior_predictive["y"].values[0]
    expected = reference(parts, np.vstack([y, np.full((3, 2), np.nan)]))
    assert (draws[:, :STEPS] == y).all()
    assert_moments(draws[:, -1], expected.forecasts[:, -1], expected.forecasts_error_cov[..., -1])


def test_several_series_and_the_density_of_the_states():
    parts = SYSTEMS["numbers"]
    dist, y = ppl.StateSpace(**parts), np.stack([series(parts, gaps=False), series(parts, gaps=True)])
    np.testing.assert_allclose(dist.term_with_gaps(ppl.constant(y)), [reference(parts, row).llf for row in y])
    mean, cov = dist.smoothed_states(y[0, :1])
    assert dist.states(y[0, :1]).logp(mean + 0.3) == pytest.approx(
        ppl.MvNormal(mean[0], cov[0]).logp(mean[0] + 0.3)
    )


def test_the_design_of_one_value_may_be_a_row():
    y = np.arange(5.0)
    assert ppl.StateSpace(**ARMA | {"design": [ARMA["design"]]}).logp(y) == ppl.StateSpace(**ARMA).logp(y)


@pytest.mark.parametrize(
    ("change", "shape", "message"),
    [
        ({"state_cov": [1, 2]}, (9,), "np.diag"),
        ({"state_cov": [[1, 2], [2, 1]]}, (9,), "positive semidefinite"),
        ({"obs_cov": -1}, (9,), "obs_cov must be"),
        ({"design": np.ones((3, 2))}, (9, 3), "give obs_cov as a matrix"),
        ({"obs_intercept": np.ones(8)}, (9,), "8 steps"),
        ({"transition": 1.0}, (9,), "singular|not stationary"),
        ({"transition": 1.1}, (9,), "not stationary"),
    ],
)
def test_mistakes(change, shape, message):
    with pytest.raises(ValueError, match=message):
        ppl.StateSpace(**ARMA | change).logp(np.zeros(shape))
