"""The working tree beside an earlier checkout, in seconds for the same calls, and for NUTS in least ESS a second.

    git worktree add /tmp/earlier COMMIT
    python benchmarks/releases.py /tmp/earlier [data folder] [words that select cases]

The two run in processes of their own, and take turns seed by seed. A figure is the median over the seeds.
On a busy machine, read the ratio of processor time, which counts all threads.
"""

import os
import subprocess
import sys
import tempfile
import time
import tomllib
import warnings
from pathlib import Path

import cases
import numpy as np
from least_ess import least_ess

import ppl

SECONDS_A_CASE, MOST_SEEDS = 1.5, 15
SCRIPT = (
    "import cases, ppl; ppl.sample(cases.MODELS['line'](cases.load('line', '.')), seed=1, progress=False)"
)


@ppl.model
def lattice(side, values=(-1, 1), beta=0.44):
    u, v = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=values).pairs()
    ppl.energy("H", -(u * v).sum() if len(values) == 2 else (u != v).sum(), beta=beta)


def calls(folder):
    """Each case's name, and a function that prepares it and returns a function of a seed."""

    def fit(build, *sampler, fresh=False, **options):
        def prepare():
            model = build()
            return lambda seed: ppl.sample(build() if fresh else model, *sampler, seed=seed, **options)

        return prepare

    def bayesian(name):
        data = cases.load(name, folder)
        return cases.MODELS[name](data)

    def script(cache):
        """A new process, with an empty compile cache unless `cache` is set."""

        def run(seed):
            with tempfile.TemporaryDirectory() as empty:
                environment = os.environ | ({} if cache else {"NUMBA_CACHE_DIR": empty})
                if cache or seed:  # Seed 0 only serves to fill the cache.
                    command = [sys.executable, "-c", SCRIPT]
                    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)

        return lambda: run

    found = {f"nuts {name}": fit(lambda name=name: bayesian(name)) for name in cases.available(folder, ())}
    found["edited line"] = fit(lambda: bayesian("line"), fresh=True)
    for sampler in ("random-walk", "slice", "tempering", "smc"):
        found[f"{sampler} line"] = fit(lambda: bayesian("line"), sampler)
    for side, draws in ((32, 100_000), (256, 2000), (1024, 200)):
        one_chain = dict(keep=["H"], chains=1, cores=1, warmup=0, draws=draws)
        found[f"gibbs {side}"] = fit(lambda side=side: lattice(side), "gibbs", **one_chain)
    found["gibbs potts 256"] = fit(lambda: lattice(256, range(3), 1.0), "gibbs", **one_chain)
    for sampler in ("field", "swendsen-wang", "wolff"):
        found[f"{sampler} 64"] = fit(lambda: lattice(64), sampler, keep=["H"], warmup=200)
    found["anneal 64"] = lambda: lambda seed: ppl.anneal(lattice(64), seed=seed)
    found["simulate 32"] = lambda: lambda seed: ppl.simulate(lattice(32), draws=100, seed=seed)
    return found | {"whole script": script(cache=True), "first compile": script(cache=False)}


def clocks():
    """Seconds on the wall, and of processor time, with that of the child processes that have ended."""
    times = os.times()
    return np.array([time.perf_counter(), time.process_time() + times.children_user + times.children_system])


def serve(folder):
    """Reads lines of "seed name", and prints the two `clocks`' seconds and the least ESS (NaN if not NUTS) of each."""
    warnings.simplefilter("ignore")
    known, prepared = calls(folder), {}
    for line in sys.stdin:
        seed, name = line.strip().split(" ", 1)
        run = prepared.get(name) or prepared.setdefault(name, known[name]())
        started = clocks()
        result = run(int(seed))
        seconds = clocks() - started
        print(*seconds, least_ess(result["posterior"]) if name.startswith("nuts") else "nan", flush=True)


def search_path(tree, scratch):
    """A checkout, and metadata with its own samplers' entry points, which hides that of the installed release."""
    project = tomllib.loads(Path(tree, "pyproject.toml").read_text())["project"]
    info = Path(tempfile.mkdtemp(dir=scratch), "ppl_mcmc-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    lines = [f"{name} = {path}" for name, path in project["entry-points"]["ppl.samplers"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[ppl.samplers]", *lines]))
    return os.pathsep.join([str(tree), str(info.parent)])


def main(earlier, folder="../shared", *words):
    folder, workers, scratch = cases.find_folder(folder), [], tempfile.TemporaryDirectory()
    for tree in (earlier, Path(__file__).parents[1]):
        environment = os.environ | {
            "PYTHONPATH": search_path(tree, scratch.name),
            "OPENBLAS_NUM_THREADS": "1",
        }
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        workers.append(
            subprocess.Popen([sys.executable, __file__, "--serve", folder], env=environment, **pipes)
        )

    def turn(name, seed):
        for worker in workers:
            print(seed, name, file=worker.stdin, flush=True)
            yield [*map(float, worker.stdout.readline().split())]

    print("| Case | Earlier | Now | Now over earlier | In processor time ", end="")
    print("| Least ESS earlier | Now | A second, now over earlier |")
    print("| --- " * 8 + "|")
    for name in (name for name in calls(folder) if not words or any(word in name for word in words)):
        list(turn(name, 0))  # This compiles it.
        runs = np.array([list(turn(name, 1))])
        while len(runs) < MOST_SEEDS and runs[..., 0].sum() < 2 * SECONDS_A_CASE:
            runs = np.array([*runs, list(turn(name, len(runs) + 1))])
        (before, old_work, old), (after, work, new) = np.median(runs, axis=0)
        sizes = "| |" if np.isnan(old) else f"{old:,.0f} | {new:,.0f} | {new / after / (old / before):.2f}"
        ratios = f"{after / before:.2f} | {work / old_work:.2f}"
        print(f"| {name} | {before:.3g} | {after:.3g} | {ratios} | {sizes} |", flush=True)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "--serve" else main(*sys.argv[1:])
