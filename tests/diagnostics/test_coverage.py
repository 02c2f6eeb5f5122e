"""Over many seeded runs, 95% intervals cover the truth about 95% of the time."""

import numpy as np
import pytest
from scipy import stats

import ppl

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")

LAW = stats.gamma(3, scale=1 / 2)
TRUTH = {"x": LAW.mean(), "square": LAW.moment(2), "tail": 0.02}
STEPS = {"well-mixing": 2.0, "slowly-mixing": 0.3}


@ppl.model
def skewed():
    x = ppl.prior("x", ppl.Gamma(3, 2))
    ppl.derived("square", x**2)
    ppl.derived("tail", x > LAW.isf(TRUTH["tail"]))


def coverage(step, rule, repeats):
    model, sampler = skewed(), ppl.samplers.Metropolis(ppl.Normal(0, step))
    # A precision that a short run can seem to reach, by seeing too little of the tail.
    options = {"until": ppl.Precision(mcse={"tail": 0.005})} if rule == "until" else {"draws": 2000}
    hits = []
    for seed in range(repeats):
        idata = ppl.sample(model, sampler, seed=seed, cores=1, progress=False, **options)
        intervals = (ppl.expectation(idata, name).interval() for name in TRUTH)
        hits.append([low <= truth <= high for truth, (low, high) in zip(TRUTH.values(), intervals)])
    return np.mean(hits, axis=0)


@pytest.mark.parametrize("repeats", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", ["fixed", "until"])
@pytest.mark.parametrize("chain", STEPS)
def test_intervals_cover(chain, rule, repeats):
    mean, square, tail = found = coverage(STEPS[chain], rule, repeats)
    print(chain, rule, found)
    slack = 0 if repeats >= 2000 else 2 * np.sqrt(0.95 * 0.05 / repeats)
    assert 0.92 - slack <= mean <= 0.98 + slack
    assert 0.92 - slack <= square <= 0.98 + slack
    assert tail >= 0.89 - slack
