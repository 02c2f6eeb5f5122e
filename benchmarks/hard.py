"""Hard posteriors in textbook form, beside an earlier checkout that is given its best form by hand.

    git worktree add /tmp/earlier COMMIT
    python benchmarks/hard.py /tmp/earlier [words that select cases] [--folder FOLDER] [--seeds N]

A rate is the least ESS for each processor second of warm-up and sampling, with default settings and the model
already compiled. It is the median over the seeds. With no words, the simulated cases run, and with --folder those
whose data it holds too, which take many minutes. With "-" for the earlier checkout, only this one runs.

With --edits, the table has the processor seconds from an edited model to its result, for models that gain nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import hard_cases
import numpy as np
from least_ess import least_ess

import ppl
from ppl.compiler.machine import machine_code


def measure(model, names, seeds):
    """The median rate, least ESS and seconds, and on how many seeds there was a divergence or a warning."""
    rows = []
    for seed in range(seeds + 1):
        compiling = {} if seed else dict(draws=1, warmup=1, chains=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            started = time.process_time()
            idata = ppl.sample(model, seed=seed, cores=1, progress=False, **compiling)
            seconds = time.process_time() - started
        if seed:
            warned = any(issubclass(w.category, ppl.diagnostics.SamplingWarning) for w in caught)
            stats = idata["sample_stats"]
            diverged = "diverging" in stats and bool(stats["diverging"].any())
            ess = least_ess(idata["posterior"], names)
            rows.append((ess / seconds, ess, seconds, warned or diverged))
    return [*np.median(rows, 0)[:3], sum(row[3] for row in rows)]


def varying(model):
    """The names of a model's priors, less any Cholesky factor of correlations, which has constant elements."""
    return [name for name, v in model.variables.items() if name in model.latents and name != "corr"]


def edit_seconds(build, seeds):
    """The median time to build a model, compile it and sample it, in a process that has sampled before."""
    times = []
    for seed in range(seeds + 1):
        machine_code.cache_clear()
        started = time.process_time()
        ppl.sample(build(), seed=seed, cores=1, progress=False)
        times.append(time.process_time() - started)
    return float(np.median(times[1:]))


def in_earlier(options, *arguments):
    """What this script prints when it runs on the earlier checkout."""
    command = [sys.executable, __file__, "-", *arguments, "--json", f"--seeds={options.seeds}"]
    command += [f"--folder={options.folder}"] if options.folder else []
    path = os.pathsep.join([options.earlier, os.environ.get("PYTHONPATH", "")])
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def compare_edits(options):
    now = {name: edit_seconds(build, 3 * options.seeds) for name, build in hard_cases.NO_GAIN.items()}
    if options.json:
        print(json.dumps(now))
        return
    then = dict.fromkeys(now, np.nan) if options.earlier == "-" else in_earlier(options, "--edits")
    print(f"| Case | Seconds now | Earlier | Ratio |\n{'| --- ' * 4}|")
    for name, seconds in now.items():
        print(f"| {name} | {seconds:.3f} | {then[name]:.3f} | {seconds / then[name]:.2f} |")


def shared_names(case):
    """The latent variables of the textbook form that every form by hand has too."""
    others = [build().variables for build in case.by_hand]
    return [name for name in varying(case.textbook()) if all(name in own for own in others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("earlier")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--edits", action="store_true")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.edits:
        compare_edits(options)
        return
    known = hard_cases.SIMULATED | (hard_cases.stored(options.folder) if options.folder else {})
    if options.json:
        case = known[options.words[0]]
        names = shared_names(case)
        print(json.dumps(max(measure(build(), names, options.seeds) for build in case.by_hand)))
        return
    columns = "least ESS a second | least ESS | seconds | seeds with trouble"
    print(f"| Case | Now: {columns} | Earlier: {columns} | Ratio |\n{'| --- ' * 10}|")
    ratios = []
    for name in (name for name in known if not options.words or any(w in name for w in options.words)):
        now = measure(known[name].textbook(), shared_names(known[name]), options.seeds)
        then = [np.nan] * 4 if options.earlier == "-" else in_earlier(options, name)
        ratios.append(now[0] / max(then[0], 1e-3))
        cells = [
            f"{rate:,.0f} | {ess:,.0f} | {seconds:.2f} | {bad}" for rate, ess, seconds, bad in (now, then)
        ]
        print(f"| {name} | {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
