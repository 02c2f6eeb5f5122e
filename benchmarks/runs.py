"""What the runner costs: checkpoints, a second core, and the Python around a small run.

Usage: python benchmarks/runs.py [seconds for each checkpointed run, default 15]
"""

import sys
import tempfile
import time
import warnings

import numpy as np

import ppl
from ppl.engine import chain


@ppl.model
def line(x, y):
    a = ppl.prior("a", ppl.Normal(0, 10))
    b = ppl.prior("b", ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.HalfNormal(5))
    ppl.likelihood("y", ppl.Normal(a * x + b, sigma), y)


@ppl.model
def logistic(x, y):
    w = ppl.prior("w", ppl.Normal(0, 2), shape=x.shape[1])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=x @ w), y)


@ppl.model
def ising(n):
    s = ppl.field("s", ppl.Lattice((n, n), periodic=True))
    u, v = s.pairs()
    ppl.energy("H", -(u * v).sum(), beta=0.4)


def seconds(model, **options):
    started = time.perf_counter()
    ppl.sample(model, seed=1, progress=False, **options)
    return time.perf_counter() - started


def draws_a_second(model, options):
    seconds(model, draws=1, **options)
    fixed, draws = seconds(model, draws=1, **options), 200
    while (taken := seconds(model, draws=draws, **options) - fixed) < 0.5:
        draws *= 3
    return draws / taken


def python_around(model, repeats=200):
    """The least milliseconds of a run on one core, and of that run outside its kernels and their tuning."""
    inside = [0.0]

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            inside[0] += time.perf_counter() - started
            return result

        return call

    originals = chain._run, chain.adapt
    chain._run, chain.adapt = map(timed, originals)
    times = []
    for _ in range(repeats):
        inside[0] = 0.0
        total = seconds(model, cores=1)
        times.append((total, total - inside[0]))
    chain._run, chain.adapt = originals
    return 1e3 * np.array(min(times))


def main():
    length = float(sys.argv[1]) if len(sys.argv) > 1 and sys.argv[1][0].isdigit() else 15.0
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 25))
    y = rng.random(len(x)) < 1 / (1 + np.exp(-x @ rng.normal(0, 0.3, 25)))
    cases = {
        "Logistic regression, 10,000 x 25, NUTS": (logistic(x, y), {"warmup": 150}),
        "Ising 512 x 512, heat bath, the field kept every 1,000 sweeps": (
            ising(512),
            {"sampler": "gibbs", "warmup": 0, "keep": {"H": 1, "s": 1000}},
        ),
    }
    print("| Four chains | Seconds | With a checkpoint, against without | Speed on two cores, against one |")
    print("| --- | --- | --- | --- |")
    for name, (model, options) in cases.items():
        rate = draws_a_second(model, options)
        plain = seconds(model, draws=int(length * rate), **options)
        with tempfile.TemporaryDirectory() as folder:
            saved = seconds(model, draws=int(length * rate), checkpoint=folder, **options)
        one, two = (seconds(model, draws=int(3 * rate), cores=cores, **options) for cores in (1, 2))
        print(f"| {name} | {plain:.1f} | {saved / plain:.3f} | {one / two:.2f} |", flush=True)
    total, around = python_around(line(x[:50, 0], x[:50, 0] + rng.normal(size=50)))
    print(
        f"\nA default run of a straight line takes {total:.1f} ms, {around:.1f} of them outside the sampler."
    )


if __name__ == "__main__":
    main()
