"""Does a clinic's funding help to predict its patients' recovery? Only leaving whole clinics out can tell.

When rows are left out, the other patients of a clinic reveal its effect, and funding adds almost nothing.
"""

from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

CLINICS, PATIENTS = 16, 30


@ppl.model
def recovery(clinic: Any, funding: Any, score: Any, use_funding: bool) -> None:
    mean = ppl.prior("mean", ppl.Normal(0, 3))
    expected = mean + ppl.prior("slope", ppl.Normal(0, 2)) * funding if use_funding else mean
    effect = ppl.prior("effect", ppl.Normal(expected, ppl.prior("spread", ppl.HalfNormal(2))), shape=CLINICS)
    ppl.likelihood("score", ppl.Normal(effect[clinic], ppl.prior("sigma", ppl.HalfNormal(2))), score)


def main() -> None:
    rng = np.random.default_rng(1)
    clinic, funding = np.repeat(np.arange(CLINICS), PATIENTS), np.linspace(-2, 2, CLINICS)
    score = rng.normal(rng.normal(1.2 * funding, 0.5)[clinic], 1)
    models = {
        "funding": recovery(clinic, funding, score, True),
        "none": recovery(clinic, funding, score, False),
    }

    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    axes.axhline(0, color="0.7", linewidth=0.8)
    for left_out, groups, marker in (("rows", None, "x"), ("clinics", clinic, "o")):
        results = {name: ppl.cross_validate(model, groups=groups, seed=1) for name, model in models.items()}
        print(f"Leaving out {left_out}\n{az.compare(results).iloc[:, :7].to_string()}")
        gains = results["funding"]["elpd_i"].values - results["none"]["elpd_i"].values
        print(f"Funding gains {gains.sum():.1f} ± {gains.std() * len(gains) ** 0.5:.1f} nats\n")
        by_clinic = np.bincount(clinic, gains) if groups is None else gains
        axes.plot(funding, by_clinic, marker, label=f"{left_out} left out: {gains.sum():.1f} in all")
    axes.set(xlabel="clinic's funding", ylabel="gain in log score from using funding")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    save(figure, "leave_groups_out")


if __name__ == "__main__":
    main()
