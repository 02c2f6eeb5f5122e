"""Fit each posteriordb case with default settings, and compare means and sds with its reference.

    python benchmarks/validate.py FOLDER [--cases PATTERN ...] [--seed N]

Differences are in units of the combined Monte Carlo error. The exit status is 1 if any is beyond 4.
"""

import argparse
import json
import sys
import warnings

import cases
import numpy as np

import ppl
from ppl.diagnostics import SamplingWarning, mcse

LIMIT = 4.0


def z_scores(posterior, reference):
    """For each element of the reference, the z-scores of its mean and of its sd."""
    scores = {}
    for label, known in reference["parameters"].items():
        name, _, index = label.rstrip("]").partition("[")
        draws = posterior[name].values[(..., *(int(i) - 1 for i in index.split(",") if i))]
        sd = draws.std(ddof=1)
        sd_error = mcse((draws - draws.mean()) ** 2) / (2 * sd)
        scores[label] = (
            (draws.mean() - known["mean"]) / np.hypot(mcse(draws), known["mcse_mean"]),
            (sd - known["sd"]) / np.hypot(sd_error, known["mcse_sd"]),
        )
    return scores


def validate(name, folder, seed):
    """Print one row of the table. Whether the case passes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SamplingWarning)
        idata = ppl.sample(cases.MODELS[name](cases.load(name, folder)), seed=seed, progress=False)
    warned = any(issubclass(warning.category, SamplingWarning) for warning in caught)
    scores = z_scores(idata["posterior"], json.loads((folder / name / "reference.json").read_text()))
    sizes = np.nan_to_num(np.abs(list(scores.values())), nan=np.inf)
    worst = [f"{column.max():.1f} ({list(scores)[column.argmax()]})" for column in sizes.T]
    passed = sizes.max() <= LIMIT
    divergences = int(idata["sample_stats"]["diverging"].sum())
    cells = [name, *worst, divergences, "yes" if warned else "no", "pass" if passed else "FAIL"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", default="../shared", type=cases.find_folder)
    parser.add_argument("--cases", nargs="+", default=(), metavar="PATTERN")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = options.folder
    names = [n for n in cases.available(folder, options.cases) if (folder / n / "reference.json").exists()]
    if not names:
        parser.error(f"{folder} has no matching case with a reference.json.")
    print("| Case | Largest z of a mean | Largest z of an sd | Divergences | Warned | Result |")
    print("| --- | --- | --- | --- | --- | --- |")
    passed = [validate(name, folder, options.seed) for name in names]
    if unknown := [
        p.parent.name for p in folder.glob("*/reference.json") if p.parent.name not in cases.MODELS
    ]:
        print(f"\nNo model is written for: {', '.join(sorted(unknown))}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
