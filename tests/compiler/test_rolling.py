"""Priors declared in a loop give the density of the array that they stand for, in as little code."""

import warnings

import numpy as np
import pytest

import ppl
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of
from ppl.plugin import Target


@ppl.model
def chain(n, looped):
    tau, shapes = ppl.prior("tau", ppl.HalfNormal(2)), np.linspace(1, 3, n)
    if looped:
        rates = [ppl.prior(f"rate{i}", ppl.Gamma(shapes[i], tau)) for i in range(n)]
        for i in range(1, n):
            ppl.likelihood(f"step{i}", ppl.Normal(rates[i] - rates[i - 1], tau), i % 3)
        rate = np.stack(rates)
    else:
        rate = ppl.prior("rate", ppl.Gamma(shapes, tau))
        ppl.likelihood("step", ppl.Normal(np.diff(rate), tau), np.arange(1, n) % 3)
    ppl.likelihood("y", ppl.Poisson(rate), np.arange(n) % 5)


def target(model):
    return Target(Replica(density_of(space_of(model))), model.latents, ppl.Sampler())


def test_a_loop_of_scalars_is_an_array():
    position = np.random.default_rng(0).normal(size=201)
    looped, whole = (target(chain(200, option)) for option in (True, False))
    for actual, expected in zip(*(t.log_density_and_gradient(position) for t in (looped, whole))):
        np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_code_stops_growing_with_the_loop():
    short, long = (target(chain(n, True)).function(True).program.ir.count("\n") for n in (300, 600))
    assert long < 1.1 * short


def test_a_long_python_loop_is_told_of_scan_before_it_compiles():
    @ppl.model
    def looped():
        decay, stock = ppl.prior("decay", ppl.Beta(2, 2)), 1.0
        for x in np.linspace(1, 2, 1000):
            stock = decay * stock + x
        ppl.likelihood("y", ppl.Normal(stock, 1), 2.0)

    with warnings.catch_warnings(), pytest.raises(UserWarning, match=r"ppl\.scan"):
        warnings.simplefilter("error")
        ppl.sample(looped())
