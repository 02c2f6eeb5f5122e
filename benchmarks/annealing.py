"""`ppl.anneal` against dwave-samplers, each on one core, on three Gset graphs and a tour as a penalty QUBO.

    python benchmarks/annealing.py [data folder] [words that select cases: default, cut, tour, G1, G11, G22]

"default": both get the same dimod model and their default settings, for 8 and for 64 restarts. The time includes
turning it into ppl's model. "cut": the time to reach a given cut, each at its best number of sweeps: that of all its
runs at that number, divided by how many reached the cut.
"""

import sys
import time
from pathlib import Path

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler

import ppl

CUTS = {"G1": 11_624, "G11": 564, "G22": 13_350}
SWEEPS = {"G1": (300, 1000, 3000), "G11": (3000, 10_000, 30_000), "G22": (1000, 3000, 10_000)}
SECONDS = {"ppl": 1.5, "dwave": 7.0}  # For each number of sweeps.


def max_cut(path):
    rows = np.loadtxt(path, skiprows=1, dtype=int)
    return dimod.BQM.from_ising({}, {(i, j): weight for i, j, weight in rows.tolist()})


def tour(cities=30):
    """A 1 for each city at its place in the tour. The energy of a valid tour is its length."""
    points = np.random.default_rng(0).random((cities, 2))
    distances, same, ones = np.linalg.norm(points[:, None] - points, axis=2), np.eye(cities), np.ones(cities)
    constraints = np.kron(same, np.outer(ones, ones)) + np.kron(np.outer(ones, ones), same)
    penalty = 2 * distances.max()
    matrix = np.kron(np.roll(same, 1, 0), distances) + penalty * (constraints - 4 * np.eye(cities**2))
    return dimod.BQM(matrix, "BINARY") + 2 * cities * penalty


def with_ppl(model, sweeps, runs, seed):
    result = ppl.anneal(model, sweeps=sweeps, restarts=runs, cores=1, seed=seed)
    return np.array([restart.values["H"] for restart in result.restarts])


def with_dwave(model, sweeps, runs, seed):
    return (
        SimulatedAnnealingSampler().sample(model, num_sweeps=sweeps, num_reads=runs, seed=seed).record.energy
    )


ENGINES = {"ppl": with_ppl, "dwave": with_dwave}


def timed(engine, *arguments):
    start = time.process_time()
    energies = ENGINES[engine](*arguments)
    return time.process_time() - start, energies


def time_to_cut(engine, model, goal, sweeps):
    """Seconds for each success, and the number of successes."""
    runs = max(2, round(8 * SECONDS[engine] / timed(engine, model, sweeps, 8, 1)[0]))
    seconds, energies = timed(engine, model, sweeps, runs, 2)
    hits = int((energies <= goal).sum())
    return seconds / hits if hits else np.inf, hits


def defaults(models):
    print("| Model | Restarts | ppl: mean energy, s | dwave-samplers: mean energy, s | Times faster |")
    print("| --- | --- | --- | --- | --- |")
    for name, model in models.items():
        for runs in (8, 64):
            found = [timed(engine, model, None if engine == "ppl" else 1000, runs, 1) for engine in ENGINES]
            cells = " | ".join(
                f"{x.mean():.1f} ± {x.std() / runs**0.5:.1f}, {seconds:.3g}" for seconds, x in found
            )
            print(f"| {name} | {runs} | {cells} | {found[1][0] / found[0][0]:.1f} |", flush=True)


def cuts(models):
    print(
        "| Graph | Cut | ppl, s (sweeps; successes) | dwave-samplers, s (sweeps; successes) | Times faster |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name in (name for name in models if name in CUTS):
        goal = sum(models[name].quadratic.values()) - 2 * CUTS[name]
        best = [
            min((*time_to_cut(engine, models[name], goal, sweeps), sweeps) for sweeps in SWEEPS[name])
            for engine in ENGINES
        ]
        cells = " | ".join(f"{seconds:.3g} ({sweeps:,}; {hits})" for seconds, hits, sweeps in best)
        print(f"| {name} | {CUTS[name]:,} | {cells} | {best[1][0] / best[0][0]:.1f} |", flush=True)


def main(data="../shared", *words):
    def chosen(options):
        return [option for option in options if option in words] or options

    models = {
        name: tour() if name == "tour" else max_cut(Path(data) / "gset" / f"{name}.txt")
        for name in chosen(["tour", *CUTS])
    }
    for model in models.values():
        for sweeps in (10, 13_000):  # These compile it, for short searches and for long ones.
            with_ppl(model, sweeps, 1, 0)
    for table in chosen(["default", "cut"]):
        {"default": defaults, "cut": cuts}[table](models)


if __name__ == "__main__":
    main(*sys.argv[1:])
