"""A failure counts only where its result is used."""

import numpy as np
import pytest

import ppl


def growth(k):
    """1 / (1 - k), where that is positive. The solution blows up for k above 1."""
    return ppl.odeint(lambda t, y: k * y**2, 1.0, [0, 1], max_steps=300)[-1]


@ppl.model
def using(function):
    ppl.factor("f", function(ppl.prior("k", ppl.Flat())))


@pytest.mark.parametrize(
    "inverse",
    [
        growth,
        lambda k: ppl.odeint(lambda t, y: np.sqrt(1 - k) ** -2, 0.0, [0, 1])[-1],
        lambda k: np.linalg.cholesky((1 - k) * np.eye(2))[0, 0] ** -2,
        lambda k: np.linalg.solve(np.maximum(1 - k, 0) * np.eye(2), np.ones(2))[0],
    ],
)
def test_an_untaken_branch_may_fail(inverse):
    model = using(lambda k: np.where(k < 0.9, inverse(k), -k) + np.where(k > 0.6, 0, inverse(k)))
    for k, value, slope in [(0.5, 4, 8), (0.75, 4, 16), (3.0, -3, -1)]:
        assert model.log_density({"k": k}) == pytest.approx(value, rel=1e-5)
        assert model.gradient({"k": k})["k"] == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda k: np.where(growth(k) > 2, growth(k), 0),
        lambda k: np.where(k < 0.9, growth(k), 0) + (growth(k) > 2),
    ],
)
def test_a_failure_that_is_used_rejects_the_point(function):
    assert using(function).log_density({"k": 3}) == -np.inf


@pytest.mark.slow
def test_a_choice_between_models_keeps_its_prior():
    @ppl.model
    def choice():
        k, grows = ppl.prior("k", ppl.Uniform(0, 3)), ppl.prior("grows", ppl.Bernoulli(0.5))
        ppl.factor("f", np.where(grows == 1, -np.log(growth(k / 4)), np.log(1 - k / 4)))
        ppl.factor("g", np.where(k < 0.9, np.log(growth(k) * (1 - k)), 0))

    draws = ppl.sample(choice(), seed=1, progress=False).posterior
    assert float(draws["k"].mean()) == pytest.approx(1.2, abs=4 * 0.81 / np.sqrt(400))
    assert float(draws["grows"].mean()) == pytest.approx(0.5, abs=4 * 0.5 / np.sqrt(400))
