"""Multilevel regression and poststratification (Gelman and Little, 1997) of a poll that reached too many old people.

The model is fitted to the poll, and predicts each cell of the census. Two regions had no respondents.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import ppl
from ppl.models.figures import save
from ppl.models.recovery import print_recovery

REGIONS, UNPOLLED, RESPONDENTS = list("ABCDEFGHIJKLMNOP"), ["O", "P"], 1500
AGES = {"18-29": 1.0, "30-44": 0.5, "45-64": -0.2, "65+": -0.9}
"""Each age's effect on the log-odds of support."""


@ppl.model
def opinion(rows: pd.DataFrame, answers: Any = None) -> None:
    age = ppl.prior("by_age", ppl.Normal(0, 1.5), dims={"age": list(AGES)})
    spread = ppl.prior("spread", ppl.HalfNormal(1))
    region = ppl.prior("by_region", ppl.Normal(0, spread), dims={"region": np.unique(rows.region)})
    log_odds = age.sel(age=rows.age) + region.sel(region=rows.region)
    ppl.likelihood("answer", ppl.Bernoulli(logit_p=log_odds), answers)
    if answers is None:  # The rows are the cells of the census.
        people, supporters = rows.people.to_numpy(), rows.people.to_numpy() * expit(log_odds)
        within = (rows.region.to_numpy() == np.unique(rows.region)[:, None]).astype(float)
        ppl.derived("national", supporters.sum() / people.sum())
        ppl.derived("regional", (within @ supporters) / (within @ people), dims="region")


def main() -> None:
    rng = np.random.default_rng(1)
    census = pd.MultiIndex.from_product([REGIONS, AGES], names=["region", "age"]).to_frame(index=False)
    census["people"] = rng.integers(5_000, 40_000, len(census))
    effect = census.age.map(AGES).to_numpy()
    support = expit(effect + np.repeat(rng.normal(0, 0.5, len(REGIONS)), len(AGES)))
    reach = (census.people * np.exp(-effect) * ~census.region.isin(UNPOLLED)).to_numpy()
    cells = rng.choice(len(census), RESPONDENTS, p=reach / reach.sum())
    poll, answers = census.iloc[cells].reset_index(drop=True), rng.random(RESPONDENTS) < support[cells]

    fit = ppl.sample(opinion(poll, answers), seed=1)
    predicted = ppl.predict(opinion(census), fit, seed=1)
    national = float(np.average(support, weights=census.people))
    print_recovery(predicted, {"national": national}, "posterior_predictive")
    print(f"The poll's own mean is {answers.mean():.2f}")

    truth = (census.people * support).groupby(census.region).sum() / census.groupby("region").people.sum()
    order, places = truth.sort_values().index, np.arange(len(REGIONS))
    regional = predicted.posterior_predictive["regional"].sel(region=list(order))
    low, middle, high = regional.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
    raw = pd.Series(answers).groupby(poll.region).mean().reindex(order)
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    axes.errorbar(
        places, middle, [middle - low, high - middle], fmt="o", label="poststratified, median and 90%"
    )
    axes.plot(places, raw, "x", color="C1", label="mean of the poll")
    axes.plot(places, truth[order], "k_", markersize=14, label="true")
    axes.set_xticks(places, [name + "*" * (name in UNPOLLED) for name in order])
    axes.set(xlabel="region (* had no respondents)", ylabel="share in support")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    save(figure, "poststratification")


if __name__ == "__main__":
    main()
