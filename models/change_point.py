"""Yearly counts whose rate changes once, with some years missing. The year's posterior has a closed form."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import gammaln, softmax

import ppl
from ppl.models.figures import save
from ppl.models.recovery import band, print_recovery

YEARS, MISSING = np.arange(100), [17, 38, 39, 80]
TRUTH = {"change": 40, "early": 3.0, "late": 1.2}
SHAPE, RATE = 2.0, 1.0


@ppl.model
def change_point(counts: Any) -> None:
    change = ppl.prior("change", ppl.DiscreteUniform(1, YEARS[-1]))
    early, late = ppl.prior("early", ppl.Gamma(SHAPE, RATE)), ppl.prior("late", ppl.Gamma(SHAPE, RATE))
    rate = ppl.derived("rate", np.where(change > YEARS, early, late))
    ppl.likelihood("counts", ppl.Poisson(rate), counts, missing="omit")


def exact_chances(counts: Any) -> Any:
    """Of each year from 1 on, with both rates integrated out."""
    events, years = np.nancumsum(counts), np.cumsum(~np.isnan(counts))
    sides = (events[:-1], years[:-1]), (events[-1] - events[:-1], years[-1] - years[:-1])
    return softmax(sum(gammaln(SHAPE + k) - (SHAPE + k) * np.log(RATE + n) for k, n in sides))


def main() -> None:
    rates = np.where(TRUTH["change"] > YEARS, TRUTH["early"], TRUTH["late"])
    counts = np.random.default_rng(1).poisson(rates).astype(float)
    counts[MISSING] = np.nan
    model, exact = change_point(counts), exact_chances(counts)
    idata = ppl.predict(model, ppl.sample(model, seed=1), seed=1)
    print_recovery(idata, TRUTH)
    print(f"Mean year of the change: {ppl.expectation(idata, 'change')}, exactly {exact @ YEARS[1:]:.2f}")
    imputed = idata.posterior_predictive["counts"].values[..., MISSING].mean((0, 1))
    print(f"Mean imputed counts in years {MISSING}: {imputed.round(2)}")

    figure, (top, bottom) = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
    top.plot(YEARS, counts, "k.", label="count")
    band(top, YEARS, idata.posterior["rate"].values, "rate")
    bottom.hist(idata.posterior["change"].values.ravel(), YEARS + 0.5, density=True, label="draws")
    bottom.plot(YEARS[1:], exact, "k.", label="exact")
    bottom.set(xlabel="year", ylabel="chance of the change")
    top.legend()
    bottom.legend()
    save(figure, "change_point")


if __name__ == "__main__":
    main()
