"""The calls that made the checkpoints and netCDF files in runner/release_0_1, with ppl at commit 6493b57.

Those files are never made again, so these models and settings must not change.
"""

import numpy as np

import ppl

DAYS = np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "datetime64[ns]")
X = np.linspace(-1, 1, 12)
Y = np.array([0.1, -0.4, 0.9, 0.3, 1.2, 0.8, 1.9, 1.1, 2.4, 1.7, 2.2, 3.1])


@ppl.model
def survey(x=X, y=Y, days=DAYS, cut=1.0):
    share = ppl.prior("share", ppl.Uniform(0, 3))
    tau = ppl.prior("tau", ppl.HalfNormal(1))
    effect = ppl.prior("effect", ppl.Normal(1, tau), dims={"day": days}, noncentered=True)
    mix = ppl.prior("mix", ppl.Dirichlet([2.0, 3.0, 4.0]), dims={"kind": ["a", "b", "c"]})
    angle = ppl.prior("angle", ppl.VonMises(2.5, 2))
    mean = effect[np.arange(12) % 3] + share * np.exp(x) * mix[0] + 0.1 * np.cos(angle)
    ppl.likelihood("y", ppl.Normal(mean, 0.7), y)
    ppl.derived("large", share > cut)


@ppl.model
def line(x=X, y=Y):
    a = ppl.prior("a", ppl.Normal(0, 3))
    sigma = ppl.prior("sigma", ppl.HalfNormal(2))
    ppl.likelihood("y", ppl.Normal(1 + a * x, sigma), y)


@ppl.model
def ising(beta=0.25):
    s = ppl.field("s", ppl.Lattice((4, 6), periodic=True))
    u, v = s.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.derived("m", s.mean())


RUNS = {
    "nuts": (survey, {}),
    "warming": (survey, {"save_warmup": True}),  # Stopped in warm-up, so it has no netCDF file.
    "unkept": (survey, {"keep": ["share"], "average": ["effect"]}),
    "slice": (line, {"sampler": "slice", "thin": 2}),
    "field": (ising, {"average": ["s"]}),
    "tempering": (line, {"sampler": "tempering"}),
}
SETTINGS = {"chains": 2, "draws": 20, "warmup": 150, "seed": 1, "progress": False}
