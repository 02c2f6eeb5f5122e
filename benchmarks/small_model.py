"""The straight line: the random walk against emcee, and the wait for a first result against PyMC with nutpie."""

import inspect
import logging
import statistics
import subprocess
import sys
import time
import warnings

import cases
import numpy as np

import ppl
from ppl.diagnostics import ess

DATA = cases.load("line", None)
EDITS = ["Normal", "Laplace", "Cauchy", "Logistic"]
"""Priors for the slope. Each makes a model that neither engine has met in this process."""


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def walk(seed):
    idata = ppl.sample(cases.line(DATA), "random-walk", draws=50_000, cores=1, seed=seed, progress=False)
    return np.stack([draws.values for draws in idata["posterior"].values()], axis=-1)


def ensemble(seed):
    import emcee

    def log_density(points):
        a, b, log_sigma = points.T
        variance = np.exp(2 * log_sigma)
        squares = ((DATA["y"] - a[:, None] * DATA["x"] - b[:, None]) ** 2).sum(axis=1)
        return -(a * a + b * b) / 200 - variance / 50 - 49 * log_sigma - squares / (2 * variance)

    start = np.random.default_rng(seed).normal([1, 0, 0], 0.1, (32, 3))
    sampler = emcee.EnsembleSampler(32, 3, log_density, vectorize=True)
    sampler.run_mcmc(start, 5000)
    return sampler.get_chain(discard=500).swapaxes(0, 1)


def ess_rate(function):
    runs = [timed(function, seed) for seed in range(3)]
    return statistics.median(ess(draws).min() / seconds for seconds, draws in runs)


def fit_ppl(x, y, family):
    import ppl

    @ppl.model
    def line():
        mean = ppl.prior("a", getattr(ppl, family)(0, 10)) * x + ppl.prior("b", ppl.Normal(0, 10))
        ppl.likelihood("y", ppl.Normal(mean, ppl.prior("sigma", ppl.HalfNormal(5))), y)

    return ppl.sample(line(), progress=False)


def fit_pymc(x, y, family):
    import pymc as pm

    with pm.Model():
        mean = getattr(pm, family)("a", 0, 10) * x + pm.Normal("b", 0, 10)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
        return pm.sample(chains=4, nuts_sampler="nutpie", progressbar=False)


def edit_seconds(fit):
    return statistics.median([timed(fit, DATA["x"], DATA["y"], family)[0] for family in EDITS][1:])


def script_seconds(fit):
    """The better of two runs, so that each engine's disk cache is warm."""
    call = f"{fit.__name__}(np.array({DATA['x'].tolist()}), np.array({DATA['y'].tolist()}), 'Normal')"
    command = [sys.executable, "-c", f"import numpy as np\n{inspect.getsource(fit)}\n{call}"]
    return min(timed(lambda: subprocess.run(command, check=True, capture_output=True))[0] for _ in range(2))


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Work | ppl | Peer | Ratio |\n| --- | --- | --- | --- |")
    ours, theirs = ess_rate(walk), ess_rate(ensemble)
    print(
        f"| Random walk, worst ESS a second on one core | {ours:,.0f} | emcee {theirs:,.0f} | {ours / theirs:.0f} |"
    )
    for work, seconds in (
        ("An edited model to its result", edit_seconds),
        ("A whole script", script_seconds),
    ):
        ours, theirs = seconds(fit_ppl), seconds(fit_pymc)
        print(f"| {work} | {ours:.2f} s | PyMC {theirs:.2f} s | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
