"""Time to reach a given cut on three Gset graphs: `ppl.anneal` against dwave-samplers, each on one core.

Each gets its default schedule and its best number of sweeps. The time is that of all its runs at that
number, divided by how many reached the cut.
"""

import sys
import time
from pathlib import Path

import numpy as np
from dwave.samplers import SimulatedAnnealingSampler

import ppl

CUTS = {"G1": 11_624, "G11": 564, "G22": 13_350}
SWEEPS = {"G1": (300, 1000, 3000), "G11": (3000, 10_000, 30_000), "G22": (1000, 3000, 10_000)}
SECONDS = {"ppl": 1.5, "dwave": 7.0}  # For each number of sweeps.


@ppl.model
def max_cut(graph):
    u, v = ppl.field("x", graph).pairs()
    ppl.energy("H", (graph.weights * u * v).sum())


def read(path):
    rows = np.loadtxt(path, skiprows=1, dtype=int)
    return ppl.Graph(int(path.read_text().split(maxsplit=1)[0]), rows[:, :2] - 1, weights=rows[:, 2])


def with_ppl(graph):
    model = max_cut(graph)

    def energies(sweeps, runs, seed):
        result = ppl.anneal(model, sweeps=sweeps, restarts=runs, cores=1, seed=seed)
        return np.array([restart.values["H"] for restart in result.restarts])

    return energies


def with_dwave(graph):
    import dimod

    model = dimod.BQM.from_ising({}, dict(zip(map(tuple, graph.edges.tolist()), graph.weights)))
    sampler = SimulatedAnnealingSampler()
    return lambda sweeps, runs, seed: (
        sampler.sample(model, num_sweeps=sweeps, num_reads=runs, seed=seed).record.energy
    )


def time_to_cut(energies, goal, sweeps, seconds):
    """Seconds for each success, and the number of successes."""
    energies(10, 1, 0)
    start = time.process_time()
    energies(sweeps, 2, 1)
    runs = max(2, round(2 * seconds / (time.process_time() - start)))
    start = time.process_time()
    hits = int((energies(sweeps, runs, 2) <= goal).sum())
    return (time.process_time() - start) / hits if hits else np.inf, hits


def main(data="../shared"):
    print(
        "| Graph | Cut | ppl, s (sweeps; successes) | dwave-samplers, s (sweeps; successes) | Times faster |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name, cut in CUTS.items():
        graph = read(Path(data) / "gset" / f"{name}.txt")
        goal = graph.weights.sum() - 2 * cut
        best = [
            min((*time_to_cut(energies, goal, sweeps, SECONDS[engine]), sweeps) for sweeps in SWEEPS[name])
            for engine, energies in (("ppl", with_ppl(graph)), ("dwave", with_dwave(graph)))
        ]
        cells = " | ".join(f"{seconds:.3g} ({sweeps:,}; {hits})" for seconds, hits, sweeps in best)
        print(f"| {name} | {cut:,} | {cells} | {best[1][0] / best[0][0]:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
