"""Lattice samplers against mcising, one chain on one core, through `ppl.sample` with the energy recorded.

Numbers on the command line pick sides, and leave out all but "gibbs" on those: `python benchmarks/ising.py 200 1001`.
"""

import resource
import subprocess
import sys
import time
import warnings

import numpy as np

import ppl

BETA, CRITICAL = 0.435, np.arcsinh(1) / 2


@ppl.model
def spins(lattice, beta, couplings=1.0):
    u, v = ppl.field("x", lattice).pairs()
    ppl.energy("H", -(couplings * u * v).sum(), beta=beta)


@ppl.model
def potts(lattice, beta, q):
    u, v = ppl.field("x", lattice, values=range(q)).pairs()
    ppl.energy("H", (u != v).sum(), beta=beta)


def torus(*shape):
    return ppl.Lattice(shape, periodic=True)


def run(model, sampler, sweeps, warmup=0, cores=1):
    """The whole call's seconds, and its energies. On one core, time spent waiting for it does not count."""
    clock = time.process_time if cores == 1 else time.perf_counter
    start = clock()
    idata = ppl.sample(
        model, sampler, draws=sweeps, warmup=warmup, chains=1, cores=cores, keep=["H"], seed=1, progress=False
    )
    return clock() - start, idata["posterior"]["H"].values[0]


def rate(model, sampler, sites, updates, cores=1):
    """Site updates a nanosecond."""
    run(model, sampler, 4)
    sweeps = int(updates / sites)
    return sites * sweeps / min(run(model, sampler, sweeps, cores=cores)[0] for _ in range(2)) / 1e9


def mcising(side, algorithm):
    from mcising._core import IsingSimulation

    return IsingSimulation(side, 1.0, 0.0, 0.0, 0.0, 1, algorithm, "square")


def mcising_rate(side, algorithm, updates):
    simulation, sweeps = mcising(side, algorithm), max(3, int(updates / side**2))
    simulation.sweep(sweeps, temperature=1 / BETA)
    start = time.process_time()
    simulation.sweep(sweeps, temperature=1 / BETA)
    return side**2 * sweeps / (time.process_time() - start) / 1e9


def ess(energies):
    import arviz

    return float(arviz.ess(np.asarray(energies)[None], method="mean"))


def mcising_ess_rate(algorithm, draws, interval):
    simulation = mcising(128, algorithm)
    simulation.sweep(2000 if algorithm == "wolff" else 200, temperature=1 / CRITICAL)
    start = time.process_time()
    result = simulation.production_sweeps(draws, interval, temperature=1 / CRITICAL, store_configs=False)
    seconds = time.process_time() - start
    return ess(result["energies"]) / seconds


def row(work, ours, theirs=None):
    peer = f"{theirs:.3g} | {ours / theirs:.1f}" if theirs else "|"
    print(f"| {work} | {ours:.3g} | {peer} |", flush=True)


def main():
    warnings.simplefilter("ignore")  # Runs this short, on lattices this large, fail the health check.
    sides = [int(word) for word in sys.argv[1:]]
    if not sides:
        subprocess.run([sys.executable, __file__, "--memory"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )

    print("| Site updates a nanosecond | ppl | mcising | Ratio |\n| --- | --- | --- | --- |")
    for side in sides or (32, 200, 256, 1001, 4096):
        ours = rate(spins(torus(side, side), BETA), "gibbs", side**2, 2e10 if side > 1024 else 4e9)
        row(f"gibbs, {side} x {side}", ours, mcising_rate(side, "metropolis", 1e8))
    if sides:
        return
    ours = rate(spins(torus(256, 256), BETA), "swendsen-wang", 256**2, 1e8)
    row("swendsen-wang, 256 x 256", ours, mcising_rate(256, "swendsen_wang", 3e7))
    cube, rng = torus(32, 32, 32), np.random.default_rng(0)
    for name, model, sites, updates in [
        ("255 x 255", spins(torus(255, 255), BETA), 255**2, 2e9),
        ("200 x 200, free edges", spins(ppl.Lattice((200, 200), periodic=False), BETA), 200**2, 2e9),
        ("32 x 32 x 32", spins(cube, 0.22), cube.n, 2e9),
        ("32 x 32 x 32, ±J glass", spins(cube, 0.9, rng.choice([-1.0, 1.0], cube.n_edges)), cube.n, 5e8),
        ("32 x 32 x 32, Gaussian glass", spins(cube, 0.9, rng.normal(size=cube.n_edges)), cube.n, 2e8),
        ("256 x 256, Potts, q = 3", potts(torus(256, 256), 1.0, 3), 256**2, 2e8),
    ]:
        row(f"gibbs, {name}", rate(model, "gibbs", sites, updates))
    large = spins(torus(4096, 4096), BETA)
    one, two = (rate(large, "gibbs", 4096**2, 2e10, cores=cores) for cores in (1, 2))
    row(f"gibbs, 4096 x 4096, two cores: {two / one:.2f} times one", two)

    print("\n| ESS a second of the energy, critical 128 x 128 | ppl | mcising's best | Ratio |")
    print("| --- | --- | --- | --- |")
    best = max(mcising_ess_rate("wolff", 10_000, 4), mcising_ess_rate("swendsen_wang", 10_000, 1))
    model = spins(torus(128, 128), CRITICAL)
    for sampler in (None, "swendsen-wang", "wolff"):
        run(model, sampler, 4)
        seconds, energies = run(model, sampler, 10_000, warmup=200)
        row(sampler or "default", ess(energies) / seconds, best)
    print(f"\nPeak memory of one gibbs chain on 4096 x 4096: {peak:.0f} MB")


if __name__ == "__main__":
    if "--memory" in sys.argv:
        warnings.simplefilter("ignore")
        run(spins(torus(4096, 4096), BETA), "gibbs", 10)
    else:
        main()
