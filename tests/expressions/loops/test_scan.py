"""`scan` against a Python loop: by NumPy, compiled, in batches, differentiated and pickled."""

import pickle

import numpy as np
import pytest
from graphs import assert_compiles_faithfully, central_differences, compiled, traced

import ppl
from ppl.compiler.program import Program
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate, walk
from ppl.expressions.loops.recurrence import Scan
from ppl.expressions.random import STREAM, Random, evaluate_draws
from ppl.native.random import new_stream

RNG = np.random.default_rng(3)
GROUPS = np.array([2, 0, 1, 1, 2, 0, 0])


def python_scan(step, init, xs=None, *, length=None, reverse=False):
    rows = [None] * length if xs is None else list(zip(*xs)) if isinstance(xs, tuple) else list(xs)
    ys = []
    for x in rows[::-1] if reverse else rows:
        init, y = step(init, x)
        ys.append(y)
    return init, None if y is None else np.array(ys[::-1] if reverse else ys)


def garch(scan, p, y):
    return scan(lambda v, y: (p[0] ** 2 + p[1] ** 2 * (y - p[2]) ** 2 + 0.3 * v, np.log(v)), 2, y)[1]


def backwards(scan, a, x):
    last, ys = scan(lambda c, x: (np.tanh(c * a[0] + x),) * 2, a[1], x, reverse=True)
    return ys * last


def pair(scan, a, x):
    (u, v), ys = scan(lambda c, x: ((c[1], a[0] * c[0] + np.sin(c[1]) * x), c[0]), (a[1], 0.5), x)
    return ys + u * v


def network(scan, w, x):
    return scan(lambda h, x: (np.tanh(w @ h / 4 + x), h * x.sum()), x[0], x)[1]


def data_matrix(scan, x):
    matrix = np.cos(np.arange(x.shape[1] ** 2.0)).reshape(x.shape[1], -1) / 5
    return scan(lambda h, x: (matrix @ h + x, None), np.zeros(x.shape[1]), x)[0]


def look_up(scan, table, x):
    return scan(lambda c, row: (np.sin(c) + table[row[0]] * row[1],) * 2, table[0], (GROUPS, x))[1]


def nested(scan, a, x):
    def outer(c, row):
        return scan(lambda d, x: (np.tanh(d * a[0] + x * c), d), c * a[1], row)

    return scan(outer, 0.3, x)[1]


def no_carry(scan, a, x):
    return scan(lambda _, x: (None, np.cumsum(x * a[0]) * a[1]), None, x)[1]


def unchanging(scan, a):
    (u, v, w), ys = scan(lambda c, _: ((c[0], a[1], c[2] * c[1]), a[0]), (a[0], 2.0, 1.5), length=4)
    return ys * u * v * w


def branches(scan, x):
    def step(c, x):
        return np.where(x > 0, c + np.sqrt(np.where(x > 0, x, 1.0)), c * x), np.maximum(c, x)

    return scan(step, 0.2, x)[1]


def whole_carry(scan, table, x):
    table = ppl.constant(table) if scan is ppl.scan else table
    return scan(lambda k, x: (np.where(x > 0, 2, np.minimum(k, 1)), table[k] * x), 0, x)[1]


def counter(scan, table, x):
    table = ppl.constant(table) if scan is ppl.scan else table

    def step(c, x):
        return (np.minimum(c[0] + 1, 5), np.sin(c[1]) * table[np.clip(c[0], 0, 5)].sum() + x), c[1]

    return scan(step, (0, 0.3), x)[1]


CASES = [
    (counter, [(6,), (9,)]),
    (counter, [(6, 40), (9,)]),
    (garch, [(3,), (20,)]),
    (garch, [(3,), (1,)]),
    (backwards, [(2,), (9,)]),
    (pair, [(2,), (9,)]),
    (network, [(3, 3), (5, 3)]),
    (network, [(8, 8), (3, 8)]),
    (data_matrix, [(3, 40)]),
    (look_up, [(3,), (7,)]),
    (look_up, [(3, 40), (7,)]),
    (nested, [(2,), (4, 3)]),
    (no_carry, [(2,), (3, 8)]),
    (unchanging, [(2,)]),
    (branches, [(11,)]),
    (whole_carry, [(3,), (11,)]),
]


@pytest.mark.parametrize(("function", "shapes"), CASES)
def test_values_and_gradients_match_a_python_loop(function, shapes):
    arrays = [RNG.normal(size=shape) for shape in shapes]
    node, inputs = traced(lambda *args: function(ppl.scan, *args), *arrays)
    expected = function(python_scan, *arrays)
    np.testing.assert_allclose(evaluate([node], inputs)[0], expected, atol=1e-12)
    weights = RNG.normal(size=node.shape)
    slopes = gradient((ppl.Tensor(node) * weights).sum().node, list(inputs))
    assert_compiles_faithfully([node, *slopes], inputs)
    for k, slope in enumerate(evaluate(slopes, inputs)):

        def total(x, k=k):
            return (function(python_scan, *arrays[:k], x, *arrays[k + 1 :]) * weights).sum()

        np.testing.assert_allclose(slope, central_differences(total, arrays[k]), atol=1e-6, rtol=1e-6)
    batch = {x: np.stack([v, v / 2]) if k == 0 else v[None] for k, (x, v) in enumerate(inputs.items())}
    both = evaluate([node], batch, batched=True)[0]
    np.testing.assert_allclose(
        both, [expected, function(python_scan, arrays[0] / 2, *arrays[1:])], atol=1e-12
    )
    assert pickle.loads(pickle.dumps(node)) is node


@pytest.mark.parametrize("shapes", [[(2, 2), (4, 2)], [(7, 7), (3, 7)]])
def test_second_derivatives(shapes):
    node, inputs = traced(lambda w, x: network(ppl.scan, w, x).sum(), *map(RNG.standard_normal, shapes))
    w = next(iter(inputs))
    size = (ppl.Tensor(gradient(node, [w])[0]) ** 2).sum().node
    expected = central_differences(lambda v: evaluate([size], {**inputs, w: v})[0], inputs[w])
    np.testing.assert_allclose(compiled(gradient(size, [w]), inputs)[0], expected, rtol=1e-5, atol=1e-6)


def test_the_code_is_the_same_for_any_length_and_the_loops_are_bare():
    def program(length):
        node, inputs = traced(lambda p, y: garch(ppl.scan, p, y).sum(), np.ones(3), np.ones(length))
        return Program(value=node, outputs=gradient(node, list(inputs)))

    short, long = program(100), program(100_000)
    assert short.code is long.code
    loops = [node.op for node in walk(long.outputs) if isinstance(node.op, Scan)]
    assert len(loops) == 2
    assert all(len(walk(op.body.results)) <= 6 for op in loops)


def test_unused_steps_do_not_poison_the_gradient():
    node, inputs = traced(lambda x: ppl.scan(lambda c, x: (np.sqrt(c + x),) * 2, 0.0, x)[1][0], [4.0, -9.0])
    np.testing.assert_array_equal(compiled(gradient(node, list(inputs)), inputs)[0], [0.25, 0])


def test_draws_inside_the_step_are_new_and_those_outside_are_not():
    rng = Random()
    drift = rng.normal()
    walked = ppl.scan(lambda c, _: (c + drift + rng.normal(), None), 0.0, length=5)[0].node
    context = Program(outputs=[walked]).bind({STREAM: new_stream(np.random.SeedSequence(1))})
    by_code = [(context(), float(context.outputs[0]))[1] for _ in range(4000)]
    for draws in (by_code, evaluate_draws([walked], {}, np.random.default_rng(1), 4000)[0]):
        assert abs(np.var(draws) - 30) < 4 * 30 * np.sqrt(2 / 4000)


def test_a_carry_may_start_at_infinity():
    @ppl.model
    def largest():
        x = ppl.prior("x", ppl.Flat(), shape=3)
        ppl.factor("f", ppl.scan(lambda c, x: (np.maximum(c, x), None), -np.inf, x)[0])

    assert largest().log_density({"x": [-3, -1, -2]}) == -1


def test_dicts_and_data_alone():
    last, ys = ppl.scan(
        lambda c, x: ({"n": c["n"] + 1, "s": c["s"] + x}, c["s"]), {"s": 0, "n": 0}, [1, 2.5, 3]
    )
    assert (int(last["n"]), float(last["s"])) == (3, 6.5)
    np.testing.assert_array_equal(ys, [0, 1, 3.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.scan(lambda c, x: c + x, 0.0, [1, 2]), "must return a pair"),
        (lambda: ppl.scan(lambda c, x: (c + x, c), 0.0, np.ones((3, 2))), r"shape \(2,\), but init has \(\)"),
        (lambda: ppl.scan(lambda c, x: (c, c), 0.0), "needs xs or length"),
        (lambda: ppl.scan(lambda c, x: (c, c), 0.0, ([1, 2], [1, 2, 3])), r"one length, but have \[2, 3\]"),
        (lambda: ppl.scan(lambda c, x: (c, c), 0.0, length=0), "at least one step"),
        (lambda: ppl.scan(lambda k, x: (k + 1, ppl.constant([1, 2])[k]), 0, length=5), "latent index"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
