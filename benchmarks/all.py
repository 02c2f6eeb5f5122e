"""Runs each benchmark in a process of its own, and prints the tables of docs/performance.md.

`make benchmarks` installs the peers and runs this. Nothing else should run meanwhile.
"""

import os
import subprocess
import sys
from pathlib import Path

WITH_DATA = ("bayes", "annealing")
SCRIPTS = (
    "bayes",
    "small_model",
    "ising",
    "glass",
    "stencils",
    "spins",
    "annealing",
    "verbs",
    "runs",
    "scaling",
    "pathfinder",
    "spellings",
    "likelihoods",
)
PARTS = ("series", "discrete", "plugins", "distributions", "diagnostics")


def main(folder="../shared", *names):
    unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    for name in names or (*SCRIPTS, *PARTS):
        print(f"\n## {name}\n", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        subprocess.run([sys.executable, script, *[folder] * (name in WITH_DATA)], env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
