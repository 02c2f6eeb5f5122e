"""Outside Python functions: as a log-density and as a forward model, with and without gradients."""

import pickle
import traceback

import numpy as np
import pytest
from graphs import assert_compiles_faithfully, traced

import ppl
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate

X = np.linspace(0, 2, 5)


def decay(size, rate, *, at):
    return size[0] * np.exp(-rate * at) + size[1]


def decay_slopes(size, rate, *, at):
    return np.c_[np.exp(-rate * at), np.ones(len(at))], -at * size[0] * np.exp(-rate * at)


def decay_and_slopes(size, rate, *, at):
    return decay(size, rate, at=at), decay_slopes(size, rate, at=at)


@ppl.external
def gamma_density(x, shape):
    return (shape - 1) * np.log(x) - 2 * x if x > 0 else -np.inf


@pytest.mark.parametrize(
    "outside",
    [
        ppl.external(decay, gradient=decay_slopes, shape=5),
        ppl.external(gradient=True, shape=5)(decay_and_slopes),
    ],
)
def test_values_and_gradients_match_the_same_expression(outside):
    node, inputs = traced(lambda a, b: (outside([a[1], a[0]], rate=b, at=X) ** 2).sum(), [0.3, 2.0], 0.7)
    inside, _ = traced(lambda a, b: (decay(a[::-1], b, at=X) ** 2).sum(), [0.3, 2.0], 0.7)
    ours, theirs = ([root, *gradient(root, list(inputs))] for root in (node, inside))
    for found, expected in zip(evaluate(ours, inputs), evaluate(theirs, inputs)):
        np.testing.assert_allclose(found, expected)
    assert_compiles_faithfully(ours, inputs)
    np.testing.assert_array_equal(outside([2, 1], 0.5, at=X), decay([2, 1], 0.5, at=X))


def test_without_a_gradient_the_default_sampler_needs_none():
    @ppl.model
    def target():
        ppl.factor("density", gamma_density(ppl.prior("x", ppl.Flat()), 3))

    idata = ppl.sample(target(), seed=1, draws=400, warmup=100, progress=False)
    assert "Slice" in idata.posterior.attrs["samplers"]
    found = ppl.expectation(idata, "x")
    assert abs(found.mean - 1.5) < 4 * found.mcse
    with pytest.raises((ValueError, NotImplementedError), match="gradient"):
        ppl.sample(target(), "nuts", progress=False)


@ppl.model
def curve(outside, y=None):
    size = ppl.prior("size", ppl.Normal(0, 2), shape=2)
    ppl.likelihood("y", ppl.Normal(outside(size, 0.7, at=X), 0.3), y)


def size_slopes(size, rate, *, at):
    return decay_slopes(size, rate, at=at)[0]


def test_a_forward_model_through_every_verb():
    outside = ppl.external(decay, gradient=size_slopes, shape=5)
    y = ppl.simulate(curve(outside), draws=1, seed=1).prior_predictive["y"].values[0, 0]
    idata = ppl.sample(curve(outside, y), seed=1, draws=300, progress=False)
    design = size_slopes([1, 1], 0.7, at=X)
    exact = np.linalg.solve(design.T @ design + 0.09 / 4 * np.eye(2), design.T @ y)
    found = ppl.expectation(ppl.predict(curve(outside), idata, seed=1), "y", group="posterior_predictive")
    np.testing.assert_array_less(abs(found.mean - design @ exact), 4 * found.mcse)
    logs = ppl.log_likelihood(curve(outside, y), idata).log_likelihood["y"].values
    np.testing.assert_allclose(logs, ppl.Normal(idata.posterior["size"].values @ design.T, 0.3).logp(y))
    np.testing.assert_allclose(ppl.optimize(curve(outside, y), seed=1).values["size"], exact, atol=1e-5)


def test_models_pickle_and_loops_inherit_its_traits():
    node, inputs = traced(
        lambda x: ppl.scan(lambda c, x: (c + gamma_density(x, 3), None), 0, x)[0], [1.0, 2.0]
    )
    assert_compiles_faithfully([node], inputs)
    loop = node.args[0].op
    assert (loop.python, loop.differentiable) == (True, False)
    assert evaluate([pickle.loads(pickle.dumps(node))], inputs)[0] == pytest.approx(2 * np.log(2) - 6)


@pytest.mark.parametrize("calls", [0, 700])
def test_its_exception_reaches_the_user_with_its_traceback(calls):
    budget = iter(range(calls))

    def fragile(x):
        if next(budget, None) is None:
            raise ZeroDivisionError("the simulator broke")
        return -(x**2)

    model = ppl.model(lambda: ppl.factor("f", ppl.external(fragile)(ppl.prior("x", ppl.Flat()))))()
    with pytest.raises(ZeroDivisionError, match="simulator broke") as caught:
        ppl.sample(model, seed=1, progress=False)
    assert "fragile" in [frame.name for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("outside", "message"),
    [
        (ppl.external(lambda x: x), r"shape \(\), but has shape \(2,\). Give external the result's shape="),
        (ppl.external(lambda x: None), "but is None"),
        (ppl.external(np.sum, gradient=True), r"must return \(value, gradient\)"),
        (ppl.external(np.sum, gradient=np.sum), r"gradient of the external function sum.*shape \(2,\)"),
    ],
)
def test_mistakes_are_named(outside, message):
    model = ppl.model(lambda: ppl.factor("f", outside(ppl.prior("x", ppl.Normal(), shape=2))))()
    with pytest.raises((TypeError, ValueError), match=message):
        ppl.sample(model, seed=1, progress=False)
