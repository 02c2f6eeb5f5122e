"""Rewrites keep the posterior, and have a way there and back."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.distributions.base import Standardized
from ppl.expressions.graph.node import evaluate
from ppl.modeling import rewrites
from ppl.modeling.rewrites.rewritten import change_variables


@ppl.model
def funnel():
    v = ppl.prior("v", ppl.Normal(1, 1.5), noncentered=True)
    x = ppl.prior("x", ppl.Normal(v, np.exp(v / 2)), shape=2, noncentered=True)
    ppl.derived("total", x.sum())


def doubled(model, fixed):
    """Writes each standard normal z as w / 2."""
    change = Standardized(ppl.Normal(0, 2), lambda w: w / 2, lambda z: 2 * z)
    return change_variables(model, {name: change for name in model.priors if name not in fixed})


def test_noncentring_gives_a_model_and_the_way_back():
    model = funnel()
    rewritten, values = rewrites.rewrite(model), {"v": 0.4, "x": np.array([-1.0, 2.0])}
    assert rewritten.model.log_density(values) == pytest.approx(stats.norm.logpdf([0.4, -1, 2]).sum())
    inputs = {rewritten.model.priors[name].node: value for name, value in values.items()}
    (total,) = evaluate(rewritten.back([model.derived["total"].node]), inputs)
    assert total == pytest.approx(2 * 1.6 + np.exp(0.8))


def test_a_fixed_variable_is_left_alone():
    model = funnel()
    assert rewrites.rewrite(model, {"x"}).model.priors["x"] is model.priors["x"]


class Still(ppl.Sampler):
    stats = {"first": float}

    def step(self, target, state, rng, tune):
        return state, {"first": state["position"][0]}


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_rewrites_compose(monkeypatch):
    monkeypatch.setattr(rewrites, "REWRITES", [*rewrites.REWRITES, doubled])
    model, init = funnel(), {"v": 2.5, "x": [0.5, -3.0]}
    still = ppl.sample(model, Still(), init=init, warmup=0, draws=1, chains=1)
    assert still.sample_stats["first"].item() == pytest.approx(2.0)
    assert still.posterior["x"].values.ravel() == pytest.approx(init["x"])
    assert still.sample_stats["lp"].item() == pytest.approx(model.log_density(init))
    result = ppl.sample(model, seed=1)
    for g, exact in ((lambda d: d["v"] ** 2, 3.25), ("total", 2.0)):
        found = ppl.expectation(result, g)
        assert abs(found.mean - exact) < 4.5 * found.mcse
