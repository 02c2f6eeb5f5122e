"""Rewrites over rows keep the value and the gradient, and do lower the cost."""

import numpy as np
import pytest
import scipy.special as sp  # noqa: F401 (the spellings use it)
from graphs import compiled, traced

import ppl
from ppl.compiler.cost import operation_count
from ppl.compiler.rows import reduced
from ppl.compiler.rows.lookups import cheaper_lookups
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate
from ppl.expressions.graph.sums import total, weighted_terms
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of
from ppl.plugin import Target

rng = np.random.default_rng(0)
N = 3001
x, y, X, sd = rng.normal(size=N), rng.normal(size=N), rng.normal(size=(N, 9)), rng.uniform(1, 2, N)
g = np.minimum(rng.geometric(0.1, N), 39)  # Uneven groups; 0 and some others are empty.
h, flag, count = rng.integers(0, 5, N), rng.integers(0, 2, N), rng.poisson(2, N)
Y = rng.normal(size=(40, 30))

# With the largest share of the plain cost that each may keep.
CASES = {
    "((y - s * x - b[0]) / s) ** 2": 0.02,
    "((y - X @ b - s) / sd) ** 2": 0.02,
    "(y - X[:, :4] @ b[:4] - X[:, 4:] @ b[4:] * s) ** 2": 0.02,
    "(y - a[g] - (2 * a**2)[g] * flag * (g > 3)) ** 2": 0.03,
    "(y - a[g] - b[h] * x - X @ b) ** 2": 0.2,
    "((y - a[g] - s * x) / np.exp(a)[g]) ** 2 + np.log(np.exp(a)[g] + 1)": 0.05,
    "(x - x * s - 0 * a[g]) ** 2": 0.05,
    "(Y - a[:, None] * s) ** 2": 0.3,
    "count * (a[g] + s * x + X @ b) - np.exp(a[g] + s * x + X @ b / 9)": 1,
    "flag * (a[g] + b[h]) - np.logaddexp(0, a[g] + b[h] + s * flag)": 0.2,
    "sp.gammaln(count + np.exp(s)) + sp.xlogy(count, np.exp(s))": 0.02,
    "np.log1p((y - a[g] - a[g] ** 2 * x - b[h]) ** 2)": 1,
    "np.tanh(np.round(X / 3) @ b + s)": 0.3,
    "np.log(np.exp(b[:3])[z]) + y / np.exp(b[3:6])[z]": 1,
}


@pytest.mark.parametrize("spelling", CASES)
def test_rewritten_sum(spelling):
    arrays = rng.normal(size=40), rng.normal(size=9), 0.7, rng.integers(0, 3, N)
    value, inputs = traced(eval(f"lambda a, b, s, z: np.sum({spelling})"), *arrays)
    rewritten = cheaper_lookups(total(reduced(weighted_terms([value]))))
    plain, cheap = ([node, *gradient(node, list(inputs)[:3])] for node in (value, rewritten))
    for actual, expected in zip(compiled(cheap, inputs), evaluate(plain, inputs)):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-8)
    assert operation_count(cheap) < CASES[spelling] * operation_count(plain)


@pytest.mark.parametrize("repeats", [1, 1000])
def test_statistics_are_centred(repeats):
    data = 1e9 + np.tile([0.0, 1.0, 2.0], repeats)
    value, inputs = traced(lambda mu: np.sum((data - mu) ** 2), 1e9 + 1)
    np.testing.assert_allclose(
        compiled([total(reduced(weighted_terms([value])))], inputs)[0], 2 * repeats, rtol=1e-6
    )


def test_an_empty_group_adds_nothing_even_if_infinite():
    value, inputs = traced(lambda p: np.sum(count * np.log(p)[g] - p[g]), np.arange(40.0))
    rewritten = total(reduced(weighted_terms([value])))
    nodes = [[node, *gradient(node, list(inputs))] for node in (value, rewritten)]
    for actual, expected in zip(compiled(nodes[1], inputs), evaluate(nodes[0], inputs)):
        np.testing.assert_allclose(actual, expected, equal_nan=False)


def test_shards_add_up_whatever_the_threads():
    n = 600_001
    design, group, data = rng.normal(size=(n, 8)), rng.integers(0, 7, n), rng.normal(size=n)

    @ppl.model
    def robust():
        b, a = ppl.prior("b", ppl.Normal(0, 2), shape=8), ppl.prior("a", ppl.Normal(0, 2), shape=7)
        ppl.likelihood("y", ppl.Logistic(design @ b + a[group], 2), data)

    model, position = robust(), rng.normal(size=15)
    target = Target(Replica(density_of(space_of(model))), model.latents, ppl.Sampler())
    assert len(target.function("gradient").program.programs) > 1
    value, slope = target.log_density_and_gradient(position)
    values = {"b": position[:8], "a": position[8:]}
    assert value == pytest.approx(model.log_density(values), rel=1e-12)
    np.testing.assert_allclose(slope, np.concatenate(list(model.gradient(values).values())), rtol=1e-10)
    again = Target(target.replica, model.latents, ppl.Sampler(), threads=2).log_density_and_gradient(position)
    assert (again[0], again[1].tolist()) == (value, slope.tolist())
