"""How time and memory grow with rows, parameters and declarations.

Each line is a fresh process. Time runs from calling the model to its result, compiling included. Memory is
the growth of the peak after the data exist, over the size of the data and the kept draws.
"""

import multiprocessing
import resource
import time
import warnings

import numpy as np

import ppl


def many_rows(n, rng):
    x = rng.normal(size=(n, 10))
    y = (rng.logistic(size=n) < x @ rng.normal(0, 0.3, 10)).astype(float)
    return lambda: ppl.likelihood(
        "y", ppl.Bernoulli(logit_p=x @ ppl.prior("b", ppl.Normal(0, 2), shape=10)), y
    ), [x, y]


def many_parameters(n, rng):
    group = rng.permutation(10 * n) % n
    y = rng.normal(size=n)[group] + rng.normal(size=10 * n)

    def declare():
        a = ppl.prior("a", ppl.Normal(0, ppl.prior("tau", ppl.HalfNormal(2))), shape=n)
        ppl.likelihood("y", ppl.Normal(a[group], ppl.prior("sigma", ppl.HalfNormal(2))), y)

    return declare, [group, y]


def many_priors(n, rng):
    y = rng.normal(0, 2, n)

    def declare():
        tau = ppl.prior("tau", ppl.HalfNormal(2))
        ppl.likelihood(
            "y", ppl.Normal(np.stack([ppl.prior(f"a{i}", ppl.Normal(0, tau)) for i in range(n)]), 0.5), y
        )

    return declare, [y]


def peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run(build, n, options):
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    ppl.sample(ppl.model(many_rows(50, np.random.default_rng(1))[0])(), progress=False)  # Loads the sampler.
    declare, data = build(n, np.random.default_rng(0))
    before, started = peak(), time.perf_counter()
    posterior = ppl.sample(ppl.model(declare)(), seed=1, progress=False, **options)["posterior"]
    seconds = time.perf_counter() - started
    held = sum(array.nbytes for array in data) + sum(array.nbytes for array in posterior.data_vars.values())
    return seconds, (peak() - before) / held


def fresh(*task):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, task)


def main():
    short = {"draws": 200, "warmup": 200, "chains": 2}
    print("| Size | Seconds | Seconds at a tenth of the size | Added memory over data and draws |")
    print("| --- | --- | --- | --- |")
    for label, build, n in (
        ("1,000,000 rows of 10 columns", many_rows, 1_000_000),
        ("100,000 parameters", many_parameters, 100_000),
        ("1,000 scalar priors", many_priors, 1000),
    ):
        (seconds, memory), (small, _) = fresh(build, n, short), fresh(build, n // 10, short)
        print(f"| {label} | {seconds:.1f} | {small:.2f} | {memory:.1f} |", flush=True)
    one, two = (fresh(many_rows, 1_000_000, {**short, "chains": 1, "cores": cores})[0] for cores in (1, 2))
    print(f"\nOne chain on a million rows: two cores give {one / two:.2f} times the speed of one.")


if __name__ == "__main__":
    main()
