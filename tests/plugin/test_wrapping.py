"""What a wrapper passes on from the sampler inside it."""

from dataclasses import dataclass

import numpy as np
import pytest

import ppl
from ppl import plugin


@dataclass(frozen=True)
class Once(plugin.Wrapper):
    sampler: object

    def init(self, target, position, rng):
        return {"position": position, "inner": target.fork(self.sampler).start(rng)}

    def kernel(self, target, state):
        return once


def once(state, target, rng):
    return plugin.advance(state.inner, rng, target.tune, target.changed)


class Quiet(Once):
    stats = {"diverging": bool}


class Counter(ppl.Sampler):
    stats = {"count": int, "diverging": bool}

    def step(self, target, state, rng, tune):
        count = state.get("count", 0) + 1
        return {"position": rng.normal(size=1), "count": count}, {"count": count, "diverging": count == 3}


NORMAL = ppl.model(lambda: ppl.prior("x", ppl.Normal(0, 1)))()


@pytest.mark.parametrize("sampler", [Once(Counter()), Once(Once(Counter()))])
def test_the_inner_statistics_are_stored_and_warned_of(sampler):
    with pytest.warns(ppl.SamplingWarning, match="diverge"):
        stats = ppl.sample(NORMAL, sampler, warmup=0, draws=300, seed=1).sample_stats
    assert (stats["count"].values == np.arange(1, 301)).all()
    assert (stats["diverging"] == (stats["count"] == 3)).all()


def test_a_wrapper_may_report_its_own():
    stats = ppl.sample(NORMAL, Quiet(Counter()), warmup=0, draws=300, seed=1).sample_stats
    assert "count" not in stats and not stats["diverging"].any()


def test_a_wrapper_accounts_for_z_if_its_sampler_does():
    assert Once("exchange").needs == {"normaliser"} and not Once("nuts").needs


@pytest.mark.parametrize("source", [np.zeros(2), np.zeros(3, np.uint8), np.zeros(6)[::2]])
def test_copies_refuses_what_it_would_garble(source):
    with pytest.raises(ValueError, match="one size and dtype"):
        plugin.Copies([(np.zeros(3), source)])
