"""What the runner and the Target cost a plugin, beside a NumPy call and a plain Python loop.

Usage: python benchmarks/plugins.py
"""

import time
import warnings

import numpy as np

import ppl
from ppl import plugin


@ppl.model
def normal(dim):
    ppl.prior("x", ppl.Normal(0, 1), shape=dim)


class Idle(ppl.Sampler):
    stats = {"accepted": bool}

    def step(self, target, state, rng, tune):
        return state, {"accepted": True}


class Walk(Idle):
    def init(self, target, position, rng):
        self.target = target
        return {"position": position, "log_density": target.log_density(position)}

    def step(self, target, state, rng, tune):
        new = state["position"] + target.dim**-0.5 * rng.normal(size=target.dim)
        logp = target.log_density(new)
        accepted = -rng.exponential() < logp - state["log_density"]
        return {"position": new, "log_density": logp} if accepted else state, {"accepted": accepted}


def idle(state, target, rng):
    return plugin.OK


class IdleKernel(Idle):
    def kernel(self, target, state):
        return idle


def microseconds(run, count):
    """For one of `count` repeats: the best of three, less the cost of starting."""

    def seconds(repeats):
        started = time.process_time()
        run(repeats)
        return time.process_time() - started

    seconds(1)
    return 1e6 * (min(seconds(count + 1) for _ in range(3)) - min(seconds(1) for _ in range(3))) / count


def calls(function, *arguments):
    def run(count):
        for _ in range(count):
            function(*arguments)

    return microseconds(run, 20_000)


def iterations(model, sampler, count=20_000):
    options = dict(draws=1, warmup=0, chains=1, seed=1, progress=False)
    return microseconds(lambda thin: ppl.sample(model, sampler, thin=thin, **options), count)


def main():
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    print("| Dimensions | What | µs | Beside | µs | Ratio |\n| --- | --- | --- | --- | --- | --- |")
    for dim in (3, 1000):
        model, walk, x, rng = normal(dim), Walk(), np.zeros(dim), np.random.default_rng(0)
        in_runner, target = iterations(model, walk), walk.target
        numpy = ("`-0.5 * (x @ x)`", calls(lambda x: -0.5 * (x @ x), x))
        alone = calls(walk.step, target, walk.init(target, x, rng), rng, False)
        for what, own, (beside, other) in (
            ("`target.log_density`", calls(target.log_density, x), numpy),
            ("`target.log_density_and_gradient`", calls(target.log_density_and_gradient, x), numpy),
            ("An empty Python step", iterations(model, Idle()), numpy),
            ("An empty kernel", iterations(model, IdleKernel(), 1_000_000), numpy),
            ("A NumPy random walk", in_runner, ("its step in a plain loop", alone)),
        ):
            print(f"| {dim} | {what} | {own:.3g} | {beside} | {other:.3g} | {own / other:.2f} |")


if __name__ == "__main__":
    main()
