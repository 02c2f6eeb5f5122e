"""The installed plugin, reached by its entry points alone."""

import subprocess
import sys

import numpy as np
import pytest

import ppl

NUTPIE = pytest.param(
    "nutpie", marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
)
NAMES = ["barker", "compiled-barker", "emcee", NUTPIE]
COUNTS = np.array([3, 7, 4, 6, 2])
MEAN = (2 + COUNTS.sum()) / (1 + len(COUNTS))


@ppl.model
def poisson():
    rate = ppl.prior("rate", ppl.Gamma(2, 1))
    ppl.prior("share", ppl.Beta(2, 6))
    ppl.likelihood("counts", ppl.Poisson(rate), COUNTS)


def assert_exact(result):
    for name, exact in {"rate": MEAN, "share": 0.25}.items():
        draws = result.posterior[name].values
        error = ppl.diagnostics.mcse(draws)
        assert abs(draws.mean() - exact) < 4.5 * error < 0.1 * exact


def test_listing_finds_the_samplers_and_imports_none():
    code = (
        "import sys, ppl\n"
        "assert {'barker', 'compiled-barker', 'emcee', 'nutpie'} <= set(ppl.list_samplers())\n"
        "assert not {'ppl_example', 'emcee', 'nutpie'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_default_is_unchanged():
    assert "NUTS(" in ppl.sample(poisson(), seed=1).posterior.attrs["samplers"]


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_conjugate_posterior(name):
    assert_exact(ppl.sample(poisson(), name, draws=10_000, seed=1))


@pytest.mark.parametrize("name", NAMES)
def test_conformance(name):
    outcomes = ppl.testing.check_sampler(name)
    declined = [check for check, outcome in outcomes.items() if outcome != "passed"]
    assert declined == (["shapes on the two-block skewed target"] if name in ("emcee", "nutpie") else [])


@pytest.mark.parametrize("name", ["emcee", NUTPIE])
@pytest.mark.parametrize("within", [lambda name: {"rate": name}, ppl.samplers.Tempering, ppl.samplers.SMC])
def test_a_changing_density_is_refused(name, within):
    with pytest.raises(ValueError, match="must move all the variables"):
        ppl.sample(poisson(), within(name), seed=1)


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_wall_is_never_crossed(name):
    @ppl.model
    def walled():
        x = ppl.prior("x", ppl.Normal(0, 1))
        ppl.factor("wall", np.log(x))  # NaN below 0, which the target reports as -inf. The law is Rayleigh's.

    x = ppl.sample(walled(), name, draws=3000, seed=1).posterior["x"].values
    assert x.min() > 0
    assert abs(x.mean() - np.sqrt(np.pi / 2)) < 4.5 * ppl.diagnostics.mcse(x) < 0.2
