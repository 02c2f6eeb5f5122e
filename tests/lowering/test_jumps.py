"""Densities that jump in a continuous variable: finding them, sampling them and maximising them."""

import numpy as np
import pytest
import scipy.special

import ppl
from ppl.engine.assignment import assign
from ppl.lowering.jumps import jumping
from ppl.lowering.space import space_of

T = np.arange(40.0)


def series(seed, noise=1.0):
    return np.where(T < 27, 1.0, 3.0) + noise * np.random.default_rng(seed).normal(size=40)


@ppl.model
def fitted(mean, y=series(0), dist=ppl.Uniform(0, 40)):  # noqa: B008
    switch = ppl.prior("switch", dist)
    a, b = ppl.prior("a", ppl.Normal(0, 10)), ppl.prior("b", ppl.Normal(0, 10))
    ppl.likelihood("y", ppl.Normal(mean(switch, a, b), 1), y)


def change(s, a, b):
    return np.where(s > T, a, b)


def huber(r):
    return np.where(abs(r) < 1.3, r**2 / 2, 1.3 * (abs(r) - 0.65))


def recursion(step):
    return lambda s, a, b: ppl.scan(lambda x, t: (step(x, s, a) + t,) * 2, 0.0, T / 9)[1] + b


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (change, {"switch"}),
        (lambda s, a, b: a + b * np.sign(T - s), {"switch"}),
        (lambda s, a, b: np.floor(s) * a + np.round(b), {"switch", "b"}),
        (lambda s, a, b: a * ((T - s) % 7) + b, {"switch"}),
        (lambda s, a, b: np.where(s > T, a, b + a * (T - s)), {"switch"}),
        (lambda s, a, b: np.stack([a, b]).argmax() + s, {"a", "b"}),
        (recursion(lambda x, s, a: np.where(x > s / 9, 0.1, 0.5) * x), {"switch"}),
        (recursion(lambda x, s, a: np.where(x > s / 9, x / 2 - s / 18, 0)), set()),
        (lambda s, a, b: np.where(s > T, a, a + b * (T - s)), set()),
        (lambda s, a, b: (s > T) * a + (s <= T) * (a + b * (T - s)), set()),
        (lambda s, a, b: huber(a * T - s) + np.maximum(T - s, 0) * b, set()),
        (lambda s, a, b: np.sign(T - s) * abs(T - s) ** 0.5 + np.logaddexp(a, b), set()),
        (lambda s, a, b: np.interp(s, T, T**2) + (a * T).max() + np.sort(b * T), set()),
    ],
)
def test_jumps_are_told_from_kinks(mean, expected):
    assert jumping(space_of(fitted(mean))) == expected


def test_a_switch_far_from_the_origin_is_found():
    model = fitted(lambda s, a, b: change(s - 1900, a, b), dist=ppl.Normal(1920, 10))
    assert jumping(space_of(model)) == {"switch"}


def test_many_smooth_variables_stay_with_nuts():
    @ppl.model
    def model():
        switch, levels = ppl.prior("switch", ppl.Uniform(0, 40)), ppl.prior("levels", ppl.Normal(), shape=40)
        ppl.likelihood("y", ppl.Normal(levels + change(switch, 1, 3), 1), series(0))

    blocks = {names: type(sampler).__name__ for names, sampler in assign(model(), None)}
    assert blocks == {("levels",): "NUTS", ("switch",): "Slice"}


def step_heights(y, marginal):
    """For each k, the log-density with switch in (k - 1, k], at the best levels or with them integrated out."""

    def segment(part):
        precision = len(part) + 0.01
        return part.sum() ** 2 / precision / 2 - marginal * np.log(precision) / 2

    return np.array([segment(y[:k]) + segment(y[k:]) for k in range(1, 41)])


def test_the_default_draws_match_the_exact_posterior():
    y = series(1, 1.5)
    exact = scipy.special.softmax(step_heights(y, True)) @ (T + 0.5)
    draws = ppl.sample(fitted(change, y), seed=1).posterior["switch"].values
    ess = ppl.diagnostics.ess(draws)
    assert ess > 1000 and abs(draws.mean() - exact) < 4 * draws.std() / np.sqrt(ess)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("init", [None, {"switch": 3.0}])
def test_optimize_finds_the_best_step(seed, init):
    y = series(seed, 1.5)
    found = ppl.optimize(fitted(change, y), init=init, seed=seed)
    assert found.converged and np.ceil(found.values["switch"]) == 1 + step_heights(y, False).argmax()


def test_a_plateau_or_a_trough_is_no_peak():
    def model(shape):
        return ppl.model(lambda: ppl.factor("f", shape(ppl.prior("x", ppl.Flat()))))()

    for shape in (lambda x: -((np.maximum(x - 5, 0) - 2) ** 2), lambda x: -((x**2 - 49) ** 2)):
        assert abs(ppl.optimize(model(shape), init={"x": 0}).values["x"]) == pytest.approx(7)


def test_the_insides_of_distributions_are_not_probed(monkeypatch):
    @ppl.model
    def counts():
        ppl.likelihood("y", ppl.NegativeBinomial(3, ppl.prior("alpha", ppl.HalfNormal(1))), T)

    monkeypatch.delattr("ppl.lowering.jumps.Program")
    assert not jumping(space_of(counts()))


def test_a_threshold_in_a_recursive_law_is_found():
    @ppl.model
    def regimes():
        level = ppl.prior("level", ppl.Normal())
        law = ppl.Recursive(lambda x: ppl.Normal(np.where(x > level, 2, 0), 1), lambda x, y: (x + y) / 2, 0.0)
        ppl.likelihood("y", law, series(0))

    assert jumping(space_of(regimes())) == {"level"}
