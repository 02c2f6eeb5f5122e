"""The verbs around a fit, beside PyMC's where it has them, on a small and a large regression.

Each time is the best of three calls on a newly built model, after one call that fills the caches. Both
libraries get the same 4,000 posterior draws. Where PyMC has no such verb, the unit is one `ppl.sample`.
The verbs that refit are timed on multilevel models, for each fold or run, on one core.

Words on the command line pick cases, as in `python benchmarks/verbs.py multilevel 1000`.
"""

import logging
import sys
import time
import warnings

import numpy as np

import ppl


@ppl.model
def logistic(x, y):
    b = ppl.prior("b", ppl.Normal(0, 2), shape=x.shape[1])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=x @ b), y)


def logistic_in_pymc(x, y):
    import pymc as pm

    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", 0, 2, shape=x.shape[1]), observed=y)
    return model


@ppl.model
def linear(x, y):
    b = ppl.prior("b", ppl.Normal(0, 2), shape=x.shape[1])
    ppl.likelihood("y", ppl.Normal(x @ b, ppl.prior("sigma", ppl.HalfNormal(2))), y)


def linear_in_pymc(x, y):
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", 0, 2, shape=x.shape[1]), pm.HalfNormal("sigma", 2), observed=y)
    return model


@ppl.model
def multilevel(group, x, y):
    mu, b = ppl.prior("mu", ppl.Normal(0, 1)), ppl.prior("b", ppl.Normal(0, 1))
    effect = ppl.prior(
        "effect", ppl.Normal(mu, ppl.prior("tau", ppl.LogNormal(0, 0.5))), dims={"group": np.unique(group)}
    )
    mean = effect.sel(group=group) + b * x
    if y.dtype == bool:
        ppl.likelihood("y", ppl.Bernoulli(logit_p=mean), y)
    else:
        ppl.likelihood("y", ppl.Normal(mean, ppl.prior("sigma", ppl.LogNormal(0, 0.5))), y)


def seconds(verb, build, repeats=3, clock=time.perf_counter):
    times = []
    for _ in range(1 + repeats):
        model, start = build(), clock()
        verb(model)
        times.append(clock() - start)
    return min(times[1:] or times)


def compare(label, ours, theirs, slow_verbs):
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.ERROR)
    fit = ppl.sample(ours(), seed=1, progress=False)
    quiet = {"progressbar": False}
    pairs = {
        "predict": (lambda m: ppl.predict(m, fit), lambda m: pm.sample_posterior_predictive(fit, m, **quiet)),
        "log_likelihood": (
            lambda m: ppl.log_likelihood(m, fit),
            lambda m: pm.compute_log_likelihood(fit, model=m, extend_inferencedata=False, **quiet),
        ),
        "simulate": (lambda m: ppl.simulate(m, draws=4000), lambda m: pm.sample_prior_predictive(4000, m)),
        "optimize": (ppl.optimize, lambda m: pm.find_MAP(model=m, **quiet)),
    }
    for verb, (own, other) in pairs.items():
        mine, peer = seconds(own, ours), seconds(other, theirs)
        print(f"| {label} | {verb} | {mine:.3f} | PyMC {peer:.3f} | {peer / mine:.1f} |", flush=True)
    if not slow_verbs:
        return
    mine = seconds(lambda m: ppl.sample(m, "smc", chains=2, progress=False), ours, 1)
    peer = seconds(lambda m: pm.sample_smc(1000, model=m, chains=2, **quiet), theirs, 0)
    print(f"| {label} | smc | {mine:.3f} | PyMC {peer:.3f} | {peer / mine:.1f} |", flush=True)
    unit = seconds(lambda m: ppl.sample(m, progress=False), ours, 1)
    for verb, call in {
        "expectation": lambda _: ppl.expectation(fit, "b"),
        "anneal": ppl.anneal,
        "tempering": lambda m: ppl.sample(m, "tempering", progress=False),
    }.items():
        mine = seconds(call, ours, 1)
        print(f"| {label} | {verb} | {mine:.3f} | sample {unit:.3f} | {unit / mine:.2f} |", flush=True)


def refits(label, group, x, y):
    """PyMC has none of these. The time of `cross_validate` includes its further fit to all rows."""
    options, repeats = {"cores": 1, "seed": 1, "progress": False}, 3 if len(y) <= 1000 else 1

    def timed(verb):
        return seconds(verb, lambda: multilevel(group, x, y), repeats, time.process_time)

    unit, fit = timed(lambda m: ppl.sample(m, **options)), ppl.sample(multilevel(group, x, y), **options)
    unseen = multilevel(group[:100] + len(y), x[:100], y[:100])
    for verb, count, call in (
        ("cross_validate, a fold of rows", 10, lambda m: ppl.cross_validate(m, **options)),
        (
            "cross_validate, a fold of groups",
            10,
            lambda m: ppl.cross_validate(m, groups=group, folds=10, **options),
        ),
        ("calibrate, a run", 8, lambda m: ppl.calibrate(m, runs=8, **options)),
        ("log_likelihood, 100 rows of new groups", 1, lambda _: ppl.log_likelihood(unseen, fit)),
    ):
        mine = timed(call) / count
        print(f"| {label} | {verb} | {mine:.3f} | sample {unit:.3f} | {unit / mine:.2f} |", flush=True)


def chosen(label):
    return set(sys.argv[1:]) <= set(label.replace(",", "").split())


def main():
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    print("| Model | Verb | Seconds | Against | Speed ratio |\n| --- | --- | --- | --- | --- |")
    for rows, columns in ((50, 2), (10_000, 10)):
        x = rng.normal(size=(rows, columns))
        y = x @ rng.normal(size=columns) + rng.logistic(size=rows)
        for own, other, data in ((linear, linear_in_pymc, (x, y)), (logistic, logistic_in_pymc, (x, y > 0))):
            label = f"{own.__name__}, {rows} by {columns}"
            if chosen(label):
                compare(label, lambda f=own, d=data: f(*d), lambda f=other, d=data: f(*d), own is linear)
    for rows, kind in ((100, "normal"), (1000, "normal"), (1000, "binary"), (100_000, "normal")):
        count = round(1.25 * rows**0.5)
        group, x = rng.integers(count, size=rows), rng.normal(size=rows)
        y = rng.normal(size=count)[group] + x + rng.logistic(size=rows)
        if chosen(label := f"multilevel {kind}, {rows} rows"):
            refits(label, group, x, y > 0 if kind == "binary" else y)


if __name__ == "__main__":
    main()
