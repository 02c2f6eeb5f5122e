"""A digest of the draws of every sampler and verb, to show that a change leaves them bit for bit the same.

    python benchmarks/draws.py > before.txt     # on the commit before
    python benchmarks/draws.py | diff before.txt -

Arguments select the cases whose names contain them. Digests differ between kinds of processor.
"""

import hashlib
import sys
import warnings

import numpy as np

import ppl
from ppl import samplers

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=40), np.arange(40) % 5
Y = 1.5 * X + RNG.normal(size=40)
PICTURE = np.sign(RNG.normal(size=(6, 6)) + 0.3)
EDGES = np.array([(i, j) for i in range(12) for j in range(i) if RNG.random() < 0.3])
COUPLINGS = RNG.normal(size=len(EDGES))


@ppl.model
def line(prior=None):
    a = ppl.prior("a", prior or ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.HalfNormal(5))
    ppl.likelihood("y", ppl.Normal(a * X + ppl.prior("b", ppl.Normal(0, 10)), sigma), Y)


@ppl.model
def levels():
    tau = ppl.prior("tau", ppl.HalfNormal(1))
    effect = ppl.prior("effect", ppl.Normal(0, tau), shape=5, noncentered=True)
    ppl.derived("spread", effect.std())
    ppl.likelihood("y", ppl.Normal(effect[GROUP] + 1.5 * X, 1), Y)


@ppl.model
def labels():
    z = ppl.prior("z", ppl.Categorical([0.3, 0.3, 0.4]), shape=8)
    shift = ppl.prior("shift", ppl.Normal(0, 1)) + 0.1 * ppl.prior("count", ppl.Poisson(3))
    ppl.likelihood("y", ppl.Normal(z + shift, 1.5), Y[:8])


@ppl.model
def lattice(values=(-1, 1), beta=0.4, side=16, total=0.0, plaquettes=0.0):
    x = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=values)
    u, v = x.pairs()
    energy = -(u * v).sum() if len(values) == 2 else (u != v).sum()
    if plaquettes:
        energy -= plaquettes * (x * np.roll(x, 1, 0) * np.roll(x, 1, 1) * np.roll(x, (1, 1), (0, 1))).sum()
    ppl.energy("H", energy + total * x.sum() ** 2 if total else energy, beta=beta)


@ppl.model
def glass():
    u, v = ppl.field("x", ppl.Graph(12, EDGES)).pairs()
    ppl.energy("H", -(COUPLINGS * u * v).sum())


@ppl.model
def picture(hidden=False):
    x = ppl.field("x", ppl.Lattice((6, 6), periodic=False), observed=None if hidden else PICTURE)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=0.3 if hidden else ppl.prior("beta", ppl.Gamma(2, 6)))
    if hidden:
        ppl.likelihood(
            "y", ppl.Normal(x, ppl.prior("sigma", ppl.Gamma(4, 4))), PICTURE + Y[:36].reshape(6, 6)
        )


class Walk(ppl.Sampler):
    def step(self, target, state, rng, tune):
        x = state["position"]
        new = x + 0.2 * rng.normal(size=target.dim)
        accepted = -rng.exponential() < target.log_density(new) - target.log_density(x)
        return {"position": new if accepted else x}, {}


def fit(model, sampler=None, **options):
    def run():
        result = ppl.sample(model, sampler, draws=60, chains=2, seed=1, progress=False, **options)
        return [array.values for _, array in sorted(result["posterior"].data_vars.items())]

    return run


def best(model):
    return lambda: [
        value for _, value in sorted(ppl.anneal(model, sweeps=200, restarts=3, seed=1).values.items())
    ]


def forward(model):
    return lambda: [x.values for x in ppl.simulate(model, draws=8, seed=1)["prior"].data_vars.values()]


CASES = {
    **{f"{name} line": fit(line(), name) for name in ("nuts", "slice", "random-walk", "smc", "tempering")},
    "nuts levels": fit(levels()),
    "nuts init": fit(levels(), init={"tau": 0.5, "effect": 0.1}),
    "metropolis line": fit(line(), samplers.Metropolis(ppl.Normal(0, 0.2))),
    "python line": fit(line(), {"a": Walk()}, warmup=50),
    "tempering levels": fit(levels(), "tempering", warmup=100),
    "tempering fitted": fit(line(ppl.Flat()), "tempering", warmup=100),
    "default labels": fit(labels()),
    **{
        f"{name} {label}": fit(model, name, init={"x": 1})
        for name in ("field", "gibbs", "single-site", "swendsen-wang", "wolff")
        for label, model in dict(ising=lattice(), potts=lattice((0, 1, 2), 0.9), glass=glass()).items()
    },
    "swap total": fit(lattice(total=0.01), "swap", init={"x": 1}),
    "field total": fit(lattice(total=0.01), init={"x": 1}),
    "field plaquettes": fit(lattice(side=6, plaquettes=0.2), init={"x": 1}),
    "field without init": fit(lattice()),
    "field quench": fit(lattice(), warmup=0),
    "field hidden": fit(picture(hidden=True), init={"x": 1}),
    "tempering ising": fit(lattice(side=6), "tempering", warmup=100, init={"x": 1}),
    "smc ising": fit(lattice(side=6), samplers.SMC(particles=100)),
    "exchange picture": fit(picture()),
    "exchange fixed": fit(picture(), samplers.Exchange(sweeps=10)),
    "anneal glass": best(glass()),
    "anneal ising": best(lattice()),
    "anneal levels": best(levels()),
    "simulate ising": forward(lattice(side=6)),
    "simulate levels": forward(levels()),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    for name, case in CASES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            digest = hashlib.sha256(b"".join(np.asarray(x, float).tobytes() for x in case()))
            print(f"{name:24} {digest.hexdigest()[:16]}")
