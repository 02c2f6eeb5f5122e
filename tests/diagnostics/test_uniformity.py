"""The p-values and bands for uniform values are exact."""

import numpy as np
import pytest
from scipy.special import ndtr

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


def test_the_verdict_keeps_its_level_and_finds_a_small_shift_or_stretch():
    normal = np.random.default_rng(2).normal(size=(400, 200, 3))

    def rejected(scores, level):
        return np.mean([uniformity.worst_element(ndtr(own))[1] < level for own in scores])

    assert 0.1 < rejected(normal, 0.2) < 0.2 + 4 * np.sqrt(0.2 * 0.8 / 400)
    assert rejected(normal[:50] + np.array([0.35, 0, 0]), 0.01) > 0.75
    assert rejected(normal[:50] * [1.3, 1, 1], 0.01) > 0.75
