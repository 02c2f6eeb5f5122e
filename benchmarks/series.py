"""How the cost of a recursion, an ODE or a Gaussian process grows with its size.

Each row times `model.gradient`: the first call, which compiles, and then the best of later calls.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1")  # Before NumPy loads.

import time
import timeit

import numpy as np
import series_cases

import ppl

RNG = np.random.default_rng(1)


def garch(n):
    values = {"mu": 0.1, "alpha0": 0.5, "alpha1": 0.2, "beta1": 0.3}
    return series_cases.garch({"y": RNG.normal(size=n), "sigma1": 0.5}), values


def hidden_markov(n):
    values = {"theta1": [0.8, 0.2], "theta2": [0.3, 0.7], "mu": [3, 9]}
    return series_cases.hidden_markov({"y": RNG.normal(6, 3, n)}), values


def latent_autoregression(n):
    @ppl.model
    def model():
        rho, z = ppl.prior("rho", ppl.Normal()), ppl.prior("z", ppl.Normal(), shape=n)
        x = ppl.scan(lambda x, noise: (rho * x + noise, x), 0, z)[1]
        ppl.likelihood("y", ppl.Poisson(np.exp(x)), RNG.poisson(2, n))

    return model(), {"rho": 0.5, "z": RNG.normal(size=n)}


def lotka_volterra(n):
    data = {"ts": np.arange(1, n + 1), "y": RNG.uniform(5, 50, (n, 2)), "y_init": [30, 4]}
    values = {"theta": [0.55, 0.028, 0.8, 0.024], "z_init": [33, 6], "sigma": [0.25, 0.25]}
    return series_cases.lotka_volterra(data), values


def gaussian_process(n):
    data = {"x": np.linspace(0, 20, n), "y": RNG.normal(size=n)}
    return series_cases.gaussian_process(data), {"rho": 3, "alpha": 2, "sigma": 1}


CASES = {
    garch: (1000, 10_000, 100_000, 1_000_000),
    hidden_markov: (1000, 10_000, 100_000, 1_000_000),
    latent_autoregression: (1000, 10_000, 100_000, 1_000_000),
    lotka_volterra: (100, 1000),
    gaussian_process: (10, 100, 1000),
}


def main():
    print("| Model | Size | Declare and compile, s | Gradient, µs | Ratio to the row above |")
    print("| --- | --- | --- | --- | --- |")
    for case, sizes in CASES.items():
        before = None
        for n in sizes:
            start = time.process_time()
            model, values = case(n)
            if not np.isfinite(model.log_density(values)):
                raise RuntimeError(f"{case.__name__} of size {n} has no density at the point that is timed.")
            model.gradient(values)
            prepared = time.process_time() - start
            timer = timeit.Timer(lambda m=model, v=values: m.gradient(v), timer=time.process_time)
            seconds = min(timer.repeat(5, 5)) / 5
            ratio = f"{seconds / before:.1f}" if before else ""
            print(
                f"| {case.__name__} | {n:,} | {prepared:.2f} | {seconds * 1e6:,.0f} | {ratio} |", flush=True
            )
            before = seconds


if __name__ == "__main__":
    main()
