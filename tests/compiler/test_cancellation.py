"""Rewritten sums keep the digits that the rows have."""

import math

import numpy as np
import pytest

import ppl
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of

STAMPS = 1.7e9 + 0.01 * np.random.default_rng(0).gumbel(size=20_000)
ZEROS = np.tile([0.0, -0.0, -0.0], 100)


@pytest.mark.parametrize(
    "rows",
    [
        lambda a, s: -(STAMPS - a) / s - np.exp(-(STAMPS - a) / s),
        lambda a, s: (1 / s) * (a - STAMPS),
        lambda a, s: np.arctan2(ZEROS, -s) + (a > 0),
    ],
)
def test_a_compiled_sum_is_that_of_its_rows(rows):
    model = ppl.model(lambda: ppl.factor("f", rows(ppl.prior("a", ppl.Flat()), ppl.prior("s", ppl.Flat()))))()
    density = density_of(space_of(model))
    replica = Replica(density)
    replica["a"][...], replica["s"][...] = point = 1.7e9 + 1e-4, 0.0101
    assert replica.bind(density.total())() == pytest.approx(math.fsum(rows(*point)), rel=1e-11)


def test_group_means_of_large_data_are_right_to_rounding():
    rng = np.random.default_rng(0)
    group, y = rng.integers(0, 2, 200_000), 1e11 + rng.normal(size=200_000)
    model = ppl.model(
        lambda: ppl.likelihood("y", ppl.Normal(ppl.prior("a", ppl.Flat(), shape=2)[group]), y)
    )()
    density = density_of(space_of(model))
    replica = Replica(density)
    replica["a"][...] = a = 1e11 + 0.01  # Three standard errors from the means.
    # The tolerance is what one unit in the last place of each mean would change.
    slack = np.spacing(a) * abs(np.bincount(group, y - a)).sum()
    assert replica.bind(density.total())() == pytest.approx(math.fsum(ppl.Normal(a).logp(y)), abs=slack)
