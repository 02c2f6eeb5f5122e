"""Random loop bodies: whatever is moved out of a scan, it must equal the same steps written one after another."""

import numpy as np
import pytest
from graphs import compiled, traced

import ppl
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate

MOVES = [
    lambda a, b: a + b,
    lambda a, b: np.tanh(a * b),
    lambda a, b: np.where(a > b, a, np.sin(b)),
    lambda a, b: np.sum(a) / 9 * b,
    lambda a, b: np.ravel(a)[-1],
    lambda a, b: np.flip(np.ravel(a)) - b,
    lambda a, b: np.ravel(a)[np.where(np.ravel(b)[0] > 0, 0, np.size(a) - 1)],
    lambda a, b: np.cumsum(a).reshape(a.shape) / 9,
    lambda a, b: (a > 0) * b,
    lambda a, b: np.max(a) + 0.5,
]


def check_random_loop(seed):
    rng = np.random.default_rng(seed)
    n, length, reverse = rng.choice([1, 3, 40]), rng.choice([1, 2, 5]), rng.random() < 0.5
    plan = rng.integers(1000, size=(8, 3))
    chosen = rng.integers(14, size=5)
    arrays = [rng.normal(size=shape) for shape in [(), (n,), (), (n,), (length,), (length, n)]]

    def run(first, firsts, fixed, fixeds, xs, rows, loop):
        def step(carry, row):
            pool = [*carry, *row, fixed, fixeds]
            for move, a, b in plan:
                pool.append(MOVES[move % len(MOVES)](pool[a % len(pool)], pool[b % len(pool)]))
            a, b, *outputs = (pool[k] for k in chosen)
            return (np.ravel(a)[0], np.broadcast_to(b, (n,))), tuple(outputs)

        if loop:
            carry, outputs = ppl.scan(step, (first, firsts), (xs, rows), reverse=reverse)
        else:
            carry, found = (first, firsts), {}
            for t in range(length)[:: -1 if reverse else 1]:
                carry, found[t] = step(carry, (xs[t], rows[t]))
            outputs = [np.stack([found[t][k] for t in range(length)]) for k in range(3)]
        flat = np.concatenate([np.ravel(x) for x in (*carry, *outputs)])
        return (flat * np.cos(np.arange(flat.size))).sum()

    (looped, inputs), (written, _) = (traced(lambda *x, k=k: run(*x, k), *arrays) for k in (True, False))
    ours, theirs = ([root, *gradient(root, list(inputs))] for root in (looped, written))
    for found in (compiled(ours, inputs), evaluate(ours, inputs)):
        for value, expected in zip(found, evaluate(theirs, inputs)):
            np.testing.assert_allclose(value, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_some(seed):
    check_random_loop(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 400))
def test_many(seed):
    check_random_loop(seed)
