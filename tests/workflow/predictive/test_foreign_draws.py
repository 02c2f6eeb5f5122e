"""Results that were resampled, or that come from a model with other ranges."""

import numpy as np
import pytest

import ppl
from ppl.diagnostics.results import dataset
from ppl.runner.results import inference_data


@ppl.model
def classes(count, y=None):
    k = ppl.prior("k", ppl.DiscreteUniform(0, count - 1))
    ppl.likelihood("y", ppl.Normal(ppl.derived("level", ppl.constant(np.arange(count) / 2)[k]), 0.01), y)


def result(count, draws):
    prior = dataset(ppl.simulate(classes(count), draws=200, seed=1), "prior")
    return inference_data({"posterior": prior.isel(draw=draws)}, {})


@pytest.mark.parametrize("verb", [ppl.predict, ppl.log_likelihood])
def test_a_draw_outside_the_new_range_is_refused(verb):
    with pytest.raises(ValueError, match="4 as a draw of 'k', which in this model lies from 0 to 2"):
        verb(classes(3, 1.0), result(5, slice(None)))


def test_draws_may_repeat():
    fit = result(5, [5, 5, 2, 9, 2])
    predicted = dataset(ppl.predict(classes(5), fit, seed=1), "posterior_predictive")
    assert list(predicted) == ["y"]
    np.testing.assert_allclose(predicted["y"].values, fit["posterior"]["level"].values, atol=0.05)
