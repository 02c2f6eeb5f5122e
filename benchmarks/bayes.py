"""Least ESS (see least_ess.py) a second of NUTS, against stanli and against nutpie through PyMC.

Every engine takes 4 chains of 1,000 draws after its default warm-up, which is timed. Preparing the model
is not. ESS is over the variables that ppl records, and a figure is the median over seeds. Each setting
runs in a process of its own, which is stopped at the cap, or as soon as it cannot be the best peer.
All cases take about twenty minutes; --cases picks some.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # Before NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import logging
import multiprocessing
import statistics
import time
import warnings

import cases
import nutpie
import peer_cases
import pymc as pm
import stanli
from least_ess import least_ess

import ppl
from ppl.compiler import rows

MOST_ESS = 5000
"""No engine's least ESS of 4,000 draws exceeds this."""
MOST_SEEDS, SECONDS_OF_SEEDS = 9, 3.0


def prepare_ppl(name, data, setting, cores):
    """Like the others, returns a function from a seed and a length to a lookup of draws by name."""
    if setting == "every row":  # This process ends with the measurement.
        rows.sufficient, rows.layout.distinct_rows = lambda piece: [piece], lambda table: None
    model = cases.MODELS[name](data)

    def run(seed, short):
        lengths = {"draws": 10, "warmup": 40} if short else {}
        posterior = ppl.sample(model, seed=seed, cores=cores, progress=False, **lengths)["posterior"]
        return posterior.__getitem__

    return run


def prepare_stanli(name, data, metric, cores):
    model = stanli.Model(stan_code=peer_cases.STAN[name], data=data, fast_math=True)

    def run(seed, short):
        lengths = {"samples": 4, "warmup": 4} if short else {}
        return model.sample(seed=seed, metric=metric, parallel_chains=cores, refresh=0, **lengths).draws

    return run


def prepare_nutpie(name, data, adaptation, cores):
    with pm.Model() as model:
        peer_cases.PYMC[name](data)
    compiled = nutpie.compile_pymc_model(model)

    def run(seed, short):
        lengths = {"draws": 4, "tune": 4} if short else {}
        options = dict(chains=4, cores=cores, adaptation=adaptation, progress_bar=False, save_warmup=False)
        return nutpie.sample(compiled, seed=seed, **options, **lengths)["posterior"].__getitem__

    return run


OURS = ("by default", "every row")
"""The second does without sufficient statistics and merged rows."""
PEERS = {
    "stanli diag_e": (prepare_stanli, "diag_e", peer_cases.STAN),
    "stanli dense_e": (prepare_stanli, "dense_e", peer_cases.STAN),
    "nutpie diag": (prepare_nutpie, "diag", peer_cases.PYMC),
    "nutpie low_rank": (prepare_nutpie, "low_rank", peer_cases.PYMC),
}


def measure(pipe, prepare, name, data, setting, cores):
    """Send None when prepared, then the ESS a second of each seed."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    variables = cases.MODELS[name](data).latents
    run = prepare(name, data, setting, cores)
    run(1, short=True)
    pipe.send(None)
    spent = 0.0
    for seed in range(1, MOST_SEEDS + 1):
        start = time.perf_counter()
        draws = run(seed, short=False)
        spent += (seconds := time.perf_counter() - start)
        pipe.send(least_ess({name: draws(name) for name in variables}) / seconds)
        if spent > SECONDS_OF_SEEDS * (1 if seed >= 3 else 5):
            break


def rate(cap, *task):
    """The median ESS a second, or a word for why there is none."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=measure, args=(sender, *task))
    child.start()
    sender.close()
    rates, reason = [], f"over {cap:.0f} s"
    try:
        receiver.recv()
        while receiver.poll(cap):
            rates.append(receiver.recv())
    except EOFError:
        reason = "failed"
    finally:
        child.kill()
        child.join()
    return statistics.median(rates) if rates else reason


def compare(name, options):
    """Print one row. Returns the ratio of each of our settings to the best peer, or None."""
    data = cases.load(name, options.folder)
    ours = [rate(options.cap, prepare_ppl, name, data, setting, options.cores) for setting in OURS]
    best, cells = 0.0, []
    for label, (prepare, setting, written) in PEERS.items():
        if name not in written or not any(pattern in label for pattern in options.peers):
            cells.append("not run")
            continue
        cap = min(options.cap, 3 + MOST_ESS / best) if best else options.cap
        cells.append(theirs := rate(cap, prepare, name, data, setting, options.cores))
        best = best if isinstance(theirs, str) else max(best, theirs)
    ratios = [own / best if best and not isinstance(own, str) else None for own in ours]
    figures = [cell if isinstance(cell, str) else f"{cell:,.{int(cell < 10)}f}" for cell in (*ours, *cells)]
    print("|", " | ".join([name, *figures, f"{ratios[0]:.1f}" if ratios[0] else "none"]), "|", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="../shared", type=cases.find_folder)
    parser.add_argument("--cases", nargs="+", default=(), metavar="PATTERN")
    parser.add_argument("--peers", nargs="+", default=[""], metavar="PATTERN")
    parser.add_argument("--cap", type=float, default=30.0, help="seconds for one run")
    parser.add_argument("--cores", type=int, default=min(4, os.cpu_count()))
    options = parser.parse_args()
    print("|", " | ".join(["Model", "ppl", "ppl, every row", *PEERS, "Ratio to the best"]), "|")
    print("| --- " * (len(PEERS) + 4) + "|")
    names = cases.available(options.folder, options.cases)
    for setting, column in zip(OURS, zip(*[compare(name, options) for name in names])):
        if ratios := list(filter(None, column)):
            print(f"\nppl, {setting}, over {len(ratios)} of {len(names)} models: geometric mean ", end="")
            print(f"{statistics.geometric_mean(ratios):.1f}, lowest {min(ratios):.1f}.")


if __name__ == "__main__":
    main()
