"""Pathfinder beside NUTS on large data: seconds from the model function to the result, and the approximation's error.

    python benchmarks/pathfinder.py [rows] [words that select cases]

The errors are the largest over the elements: of a mean, in NUTS's standard deviations, and of a standard deviation.
"""

import sys
import time
import warnings

import cases
import numpy as np
from scipy.special import expit

import ppl


def logistic(rng, rows):
    X = cases.predictors(rng, rows, 10, 0.5)
    return cases.wells, cases.design(rng.binomial(1, expit(X @ rng.normal(0, 0.5, 10))), X)


def heavy_tailed(rng, rows):
    x = rng.uniform(0, 5, rows)
    return cases.decay, {"x": x, "y": 1 + 4 * np.exp(-0.8 * x) + 0.3 * rng.standard_t(3, rows)}


def timed(build, data, sampler):
    started = time.perf_counter()
    idata = ppl.sample(build(data), sampler, seed=1, progress=False)
    seconds = time.perf_counter() - started
    return seconds, idata.attrs, np.hstack([x.values.reshape(4000, -1) for x in idata["posterior"].values()])


def main(rows="1000000", *words):
    warnings.simplefilter("ignore")
    print(
        "| Model | Pathfinder | NUTS | Share | Pareto k | Error of a mean | Of an sd |\n" + "| --- " * 7 + "|"
    )
    for case in (logistic, heavy_tailed):
        if words and not any(word in case.__name__ for word in words):
            continue
        for sampler in ("pathfinder", "nuts"):  # This compiles the samplers.
            timed(*case(np.random.default_rng(0), 100), sampler)
        build, data = case(np.random.default_rng(0), int(rows))
        (quick, attrs, rough), (slow, _, exact) = (
            timed(build, data, name) for name in ("pathfinder", "nuts")
        )
        mean = np.abs((rough.mean(0) - exact.mean(0)) / exact.std(0)).max()
        spread = np.abs(rough.std(0) / exact.std(0) - 1).max()
        times = f"{quick:.2f} s | {slow:.1f} s | {quick / slow:.3f}"
        print(
            f"| {case.__name__} | {times} | {attrs['pareto_k']:.2f} | {mean:.2f} | {spread:.0%} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
