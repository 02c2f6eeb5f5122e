"""CPU time of a fit with weights, intervals or imputation, over that of the nearest plain spelling.

Words on the command line pick cases: python benchmarks/likelihoods.py weights
"""

import sys
import time
import warnings

import numpy as np

import ppl

rng = np.random.default_rng(0)


@ppl.model
def regression(x, y, predictor="known", upper=None, **options):
    if predictor == "impute":
        x = ppl.likelihood("x", ppl.Normal(), x, missing="impute")
    elif predictor == "by hand":
        gaps = np.isnan(x)
        latent = ppl.prior("latent", ppl.Normal(), shape=gaps.sum())
        x = np.where(gaps, latent[np.maximum(gaps.cumsum() - 1, 0)], np.nan_to_num(x))
    dist = ppl.Normal(ppl.prior("slope", ppl.Normal()) * x, ppl.prior("sigma", ppl.HalfNormal()))
    ppl.likelihood("y", dist if upper is None else ppl.Censored(dist, upper=upper), y, **options)


def cases():
    x = rng.normal(size=100_000)
    y = x + rng.normal(size=x.size)
    yield "weights", "no weights", regression(x, y, weights=rng.integers(5, size=x.size)), regression(x, y)
    x, y = x[:1000], np.minimum(y[:1000], 1)
    ends = ppl.between(y, np.where(y < 1, y, np.inf))
    yield "intervals", "Censored", regression(x, ends), regression(x, y, upper=1)
    x = np.where(rng.random(x.size) < 0.1, np.nan, x)
    yield "impute", "a prior by hand", regression(x, y, "impute"), regression(x, y, "by hand")


def seconds(model):
    started = time.process_time()
    ppl.sample(model, seed=0, cores=1, progress=False)
    return time.process_time() - started


if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    for name, against, *models in cases():
        if name in (sys.argv[1:] or [name]):
            ours, plain = np.min([[seconds(model) for model in models] for _ in range(3)], 0)
            print(f"{name:<10} {ours:.3f} s, {ours / plain:.2f} times that with {against}")
