"""A tempered 8 x 8 x 8 spin glass, with two replicas of many samples of disorder, beside peapods.

Both use two cores and 16 temperatures. ppl goes through `ppl.sample`, records the energy and the overlap at every
temperature after every iteration, and checks their convergence. peapods and "gibbs" offer swaps after each sweep. The
default sampler makes several sweeps in an iteration, and other moves besides, which are not counted.

Usage: glass.py [words], where the words pick cases, such as `gaussian` or `default`. With `cpu` among them, two
cores' worth of CPU time stands for the time on the clock, for a machine that is busy.
"""

import importlib.util
import sys
import time
import warnings

import numpy as np

import ppl
from ppl.samplers import Tempering
from ppl.samplers.discrete.field import GLASS_SWEEPS

SIDE, SAMPLES, CORES = 8, 32, 2
TEMPERATURES = np.linspace(0.9, 2.0, 16)
SWEEPS = {"bimodal": 8000, "gaussian": 4000}
UPDATES = SIDE**3 * len(TEMPERATURES) * 2 * SAMPLES  # In one sweep of everything.
TARGETS = {"bimodal": 30, "gaussian": 10}
WORDS = [word for word in sys.argv[1:] if word != "cpu"]


def clock():
    return time.process_time() / CORES if "cpu" in sys.argv else time.perf_counter()


@ppl.model
def glass(couplings):
    lattice = ppl.Lattice((SIDE,) * 3, periodic=True)
    x = ppl.field("x", lattice, copies={"disorder": len(couplings), "replica": 2})
    u, v = x.pairs()
    ppl.energy("H", -(couplings[:, None] * u * v).sum(-1), beta=1 / TEMPERATURES[0])
    ppl.derived("q", (x[:, 0] * x[:, 1]).mean((1, 2, 3)))


def with_ppl(kind, sampler, sweeps):
    """The seconds of a first, short call, and the updates a nanosecond in a call on a new model."""
    options = dict(chains=CORES, cores=CORES, warmup=100, keep=["H", "q"], seed=1, progress=False)
    sweeps_a_draw = 1 if sampler else GLASS_SWEEPS
    times, draws = [], sweeps // sweeps_a_draw
    for count in (10, draws):
        couplings = np.random.default_rng(count).normal(size=(SAMPLES, 3 * SIDE**3))
        start = clock()
        model = glass(np.sign(couplings) if kind == "bimodal" else couplings)
        ppl.sample(model, Tempering(sampler, betas=1 / TEMPERATURES), draws=count, **options)
        times.append(clock() - start)
    return times[0], CORES * (draws + 100) * sweeps_a_draw * UPDATES / times[1] / 1e9


def with_peapods(kind, sweeps=300):
    from peapods import Ising

    model = Ising((SIDE,) * 3, couplings=kind, temperatures=TEMPERATURES, n_replicas=2, n_disorder=SAMPLES)
    start = clock()
    model.sample(sweeps, pt_interval=1)
    return sweeps * UPDATES / (clock() - start) / 1e9


def main():
    warnings.simplefilter("ignore")
    print(
        f"| Couplings | Sampler | First call, s | Updates a ns | peapods | Ratio | Target |\n{'| --- ' * 7}|"
    )
    for kind, target in TARGETS.items():
        names = [name for name in ("gibbs", "default") if all(word in f"{kind} {name}" for word in WORDS)]
        peer = with_peapods(kind) if names and importlib.util.find_spec("peapods") else np.nan
        for name in names:
            first, rate = with_ppl(kind, None if name == "default" else name, SWEEPS[kind])
            print(
                f"| {kind} | {name} | {first:.1f} | {rate:.2f} | {peer:.3f} | {rate / peer:.1f} | {target} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
