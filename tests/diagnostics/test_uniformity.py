"""The p-values and bands for uniform values are exact."""

import numpy as np
import pytest

from ppl.diagnostics import uniformity


@pytest.mark.parametrize("runs", [7, 200])
def test_p_values_and_bands_have_their_rates(runs):
    counts = uniformity.counts_below(np.random.default_rng(1).random((runs, 20_000)))
    statistics = uniformity.least_tail(counts, runs)
    for share in (0.005, 0.05, 0.5):
        limit = np.quantile(statistics, share, method="lower")
        p = uniformity.p_value(limit, runs)
        assert abs(np.mean(statistics <= limit) - p) < 4 * np.sqrt(p * (1 - p) / len(counts))
    low, high = uniformity.band(runs, 0.05)
    rejected = {value: uniformity.p_value(value, runs) < 0.05 for value in np.unique(statistics)}
    assert ((counts < low) | (counts > high)).any(1).tolist() == [rejected[value] for value in statistics]
