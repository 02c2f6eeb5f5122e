"""Models that trap a chain, and the warnings that they draw."""

import numpy as np
import pytest

import ppl
from ppl.diagnostics import check_health


def test_a_wall_is_named_when_most_transitions_diverge():
    @ppl.model
    def highest(lower):
        top = ppl.prior("top", ppl.Truncated(ppl.Pareto(2, 1), lower))
        ppl.likelihood("y", ppl.Uniform(0, top), np.linspace(0, 7, 30))

    with pytest.warns(ppl.SamplingWarning) as caught:
        ppl.sample(highest(None), seed=1, progress=False)
    assert "a wall" in str(caught[0].message)
    top = ppl.expectation(ppl.sample(highest(7), seed=1, progress=False), "top")
    assert abs(top.mean - 7 * 32 / 31) < 4 * top.mcse


def test_a_switch_with_one_value_is_named_only_if_something_can_hold_it():
    draws = {"z": np.ones((4, 100, 2), int)}
    assert check_health(draws, {}, continuous=[]) == []
    assert "z has one value" in check_health(draws, {}, continuous=[], switches={"z": "x"})[0]
    draws["z"][..., 1] = np.random.default_rng(0).integers(0, 2, (4, 100))
    assert not any("one value" in message for message in check_health(draws, {}, switches={"z": "x"}))
