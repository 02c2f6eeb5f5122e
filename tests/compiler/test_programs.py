"""Compiled code against the NumPy evaluator, on random expressions and awkward lengths."""

import gc
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest
import scipy.special as sp
from graphs import assert_compiles_faithfully, compiled, traced

from ppl.compiler.machine import machine_code
from ppl.compiler.program import Program
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import Input, Node, evaluate
from ppl.expressions.graph.sums import total, weighted_terms
from ppl.expressions.numpy_api.tensor import Tensor

LENGTHS = (1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 33, 70, 257)


def random_expression(rng, leaves, steps):
    """Each step applies a random operation to earlier results, and keeps the values moderate."""

    def pick(like=None):
        def fits(x):
            return like is None or all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], like.shape[::-1]))

        candidates = [x for x in pool if fits(x)]
        return candidates[rng.integers(len(candidates))]

    def axis(x):
        return int(rng.integers(x.ndim))

    anywhere = [
        lambda x: x + pick(x),
        lambda x: x - 0.3 * pick(x),
        lambda x: np.tanh(x * pick(x)),
        lambda x: x / (1 + pick(x) ** 2),
        lambda x: np.where(x > 0.1234, np.log(x), pick(x)),
        lambda x: np.exp(-abs(x + 0.01)) + rng.normal(size=x.shape),
        lambda x: sp.gammaln(1.5 + np.cos(x)),
        lambda x: np.logaddexp(x, pick(x)),
    ]
    on_arrays = [
        lambda x: x.mean(axis(x)),
        lambda x: x.mean(axis(x), keepdims=True),
        lambda x: x.max(axis(x)),
        lambda x: x.T,
        lambda x: x[::-1][:: rng.integers(1, 3)],
        lambda x: x.ravel()[rng.integers(x.size, size=rng.choice(LENGTHS))],
        lambda x: x[rng.integers(len(x), size=len(x))],
        lambda x: np.cumsum(x, axis(x)) / x.size,
        lambda x: np.stack([x, np.sin(x)], axis(x)).mean(0),
        lambda x: np.concatenate([x[1:], 2 * x[:1]]),
        lambda x: rng.normal(size=(rng.choice(LENGTHS), len(x))) @ x.reshape(len(x), -1)[:, 0] / len(x),
    ]
    pool = list(leaves)
    for _ in range(steps):
        x = pick()
        choices = anywhere + on_arrays * (x.ndim > 0)
        pool.append(choices[rng.integers(len(choices))](x))
    return sum(x.mean() * rng.normal() for x in pool[len(leaves) :])


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(s, marks=pytest.mark.slow) for s in range(30, 400))]
)
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    m, n = map(int, rng.choice(LENGTHS, 2))
    arrays = [rng.normal(size=shape) for shape in ((), (n,), (m, n), (m, 1), (2, 1, n))]
    value, inputs = traced(lambda *leaves: random_expression(rng, leaves, 14), *arrays)
    rearranged = total(weighted_terms([value]))
    results = [[node, *gradient(node, list(inputs))] for node in (value, rearranged)]
    assert_compiles_faithfully(results[seed % 2], inputs, rtol=1e-9, atol=1e-10)
    for plain, other in zip(*(evaluate(nodes, inputs) for nodes in results)):
        assert np.isfinite(plain).all()
        np.testing.assert_allclose(other, plain, rtol=1e-9, atol=1e-10)


def test_the_same_code_runs_on_narrower_vectors():
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("The settings name an x86 processor.")
    limited = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "+sse4.2"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "accuracy or lengths",
    ]
    result = subprocess.run(command, env={**os.environ, **limited}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:]


WIDE = np.concatenate([np.logspace(-320, 308, 400), np.linspace(1e-3, 40, 300), [700.0, 709.7, 720, 744]])
EXACT = {
    np.exp: mpmath.exp,
    np.expm1: mpmath.expm1,
    np.log: mpmath.log,
    np.log1p: mpmath.log1p,
    np.tanh: mpmath.tanh,
    sp.expit: lambda x: 1 / (1 + mpmath.exp(-x)),
    sp.log_expit: lambda x: -mpmath.log1p(mpmath.exp(-x)),
}


@pytest.mark.parametrize("function", EXACT, ids=lambda f: f.__name__)
def test_accuracy_to_the_last_places(function):
    x = np.concatenate([WIDE, -WIDE, 1 + np.logspace(-16, -1, 30)])
    x = x[x > {np.log: 0, np.log1p: -1}.get(function, -np.inf)]
    node, inputs = traced(function, x)
    with mpmath.workdps(40):
        limit = np.inf if function in (np.log, np.log1p) else 800
        exact = [float(EXACT[function](mpmath.mpf(v))) if abs(v) < limit else None for v in x]
    with np.errstate(all="ignore"):
        expected = np.array([function(v) if e is None else e for v, e in zip(x, exact)])
    np.testing.assert_allclose(compiled([node], inputs)[0], expected, rtol=1e-15, atol=1e-323)


@pytest.mark.parametrize("function", [sp.gammaln, sp.digamma], ids=lambda f: f.__name__)
def test_accuracy_of_gamma_functions(function):
    x = np.concatenate([np.logspace(-300, 300, 300), np.linspace(-30.03, 30, 500)])
    node, inputs = traced(function, x)
    with mpmath.workdps(40):
        exact = [mpmath.re(mpmath.loggamma(v)) if function is sp.gammaln else mpmath.digamma(v) for v in x]
    np.testing.assert_allclose(compiled([node], inputs)[0], np.array(exact, float), rtol=1e-13, atol=2e-14)


@pytest.mark.parametrize(
    "function", [*EXACT, np.sqrt, np.sign, lambda x: np.maximum(x, 0), lambda x: np.minimum(0, x)]
)
def test_special_values(function):
    x = np.array([0.0, -0.0, 1.0, -1.0, -2.0, np.inf, -np.inf, np.nan, 5e-324])
    node, inputs = traced(function, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(compiled([node], inputs)[0], function(x), rtol=1e-15)


def regression(n, k, rng):
    design, y, group = rng.normal(size=(n, k)), rng.normal(size=n), rng.permutation(n) % 9
    function = lambda b, s: np.sum(np.log1p((y - design @ b - b[group % k]) ** 2) / s) * rng.normal()  # noqa: E731
    value, inputs = traced(function, rng.normal(size=k), rng.uniform(1, 2))
    return [value, *gradient(value, list(inputs))], inputs


@pytest.mark.parametrize("n", [1, 7, 31, 32, 33, 1001])
def test_awkward_lengths(n):
    assert_compiles_faithfully(*regression(n, 11, np.random.default_rng(n)))


def test_new_data_reuse_the_code():
    rng = np.random.default_rng(0)
    programs = [Program(outputs=regression(n, k, rng)[0]) for n, k in ((300, 9), (1000, 25), (777, 13))]
    assert len({program.code.address for program in programs}) == 1


def test_code_outlives_the_cache():
    nodes, inputs = regression(40, 9, np.random.default_rng(0))
    context = Program(outputs=nodes).bind(inputs)
    machine_code.cache_clear()
    gc.collect()
    context()
    np.testing.assert_allclose(context.outputs[0], evaluate(nodes, inputs)[0])


def test_threads_share_a_program():
    nodes, inputs = regression(20_000, 9, np.random.default_rng(0))
    program, points = (
        Program(outputs=nodes),
        [{k: np.array(v + i) for k, v in inputs.items()} for i in range(4)],
    )

    def run(point):
        context = program.bind(point)
        return {(context(), float(context.outputs[1].sum())) for _ in range(30)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, points)) == list(map(run, points))


def test_a_long_chain_of_terms():
    x = np.linspace(0.1, 2, 1200)
    value, inputs = traced(lambda v: sum(v[i] ** 2 * (i + 2) for i in range(len(x))), x)
    result, slope = compiled([value, *gradient(value, list(inputs))], inputs)
    np.testing.assert_allclose(result, x**2 @ np.arange(2, 1202))
    np.testing.assert_allclose(slope, 2 * x * np.arange(2, 1202))


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [-4.0, 4.0], [0, 0.25]),
        (lambda x: np.where(x[1] < 0, np.sqrt(x[0]) * np.ones(9), x[1]).sum(), [-4.0, 4.0], [0, 9]),
        (lambda x: np.log(x)[1] + np.maximum(np.log(x), 0).sum(), [0.0, 4.0], [0, 0.5]),
        (lambda x: sp.xlogy([0, 2], x).sum(), [0.0, 4.0], [0, 0.5]),
        (lambda x: ((np.array([0, 2.0]) / x) ** 0.5).sum(), [2.0, 2.0], [0, -0.25]),
        (lambda x: np.sqrt(x * [0, 4]).sum(), [3.0, 4.0], [0, 0.5]),
        (lambda x: (1 / (1 + np.sqrt(x / [0, 1]))).sum(), [3.0, 1.0], [0, -0.125]),
        (lambda x: (1 / (1 + (x[0] / np.array([0, 3.0])) ** x[1])).sum(), [3.0, 1.5], [-0.125, 0]),
        (lambda x: x[[1, 1, 1, 0]].sum(), [5.0, 6.0], [1, 3]),
    ],
)
def test_what_is_not_used_has_no_gradient(function, x, slope):
    value, inputs = traced(function, x)
    nodes = gradient(value, list(inputs))
    assert compiled(nodes, inputs)[0].tolist() == evaluate(nodes, inputs)[0].tolist() == slope


def test_bytes_reach_loops_and_routines_as_numbers():
    codes = Node(Input("x", (0, 2), codes=True), (), (21,), "int")
    x, values = Tensor(codes), np.arange(21, dtype=np.uint8) % 3
    nodes = [np.cumsum(x).node, x[::2].node, x[[5, 4, 4, 20]].node, np.sort(x[1:]).node]
    nodes.append((np.arange(40.0).reshape(4, 10) @ x[3:13]).node)
    assert_compiles_faithfully(nodes, {codes: values})
