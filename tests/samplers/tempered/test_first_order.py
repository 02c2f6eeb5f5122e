"""SMC across a first-order transition, against the exact log Z of the mean-field Potts model."""

import warnings

import numpy as np
import pytest
from scipy import special

import ppl
from ppl.samplers import SMC

Q = 10


@ppl.model
def mean_field(n, beta):
    graph = ppl.Graph(n, np.transpose(np.tril_indices(n, -1)))
    u, v = ppl.field("x", graph, values=range(Q)).pairs()
    ppl.energy("H", -(u == v).sum() / n, beta=beta)


def exact_log_z(n, beta):
    """A sum over the counts of the values, as a convolution."""
    k = np.arange(n + 1)
    total = one = beta * k * (k - 1) / 2 / n - special.gammaln(k + 1)
    for _ in range(Q - 1):
        total = np.array([special.logsumexp(total[: m + 1] + one[m::-1]) for m in k])
    return total[n] + special.gammaln(n + 1)


def run(n, beta, seed):
    sampler = SMC("gibbs", particles=200)
    return ppl.sample(mean_field(n, beta), sampler, draws=200, chains=2, keep=["H"], seed=seed).attrs


@pytest.mark.slow
@pytest.mark.parametrize(("n", "beta", "seed"), [(30, 6.5, 1), (30, 6.5, 2), (60, 6.0, 1)])
def test_the_error_of_log_z_covers_the_truth(n, beta, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.SamplingWarning)
        attrs = run(n, beta, seed)
    assert abs(attrs["log_z"] - exact_log_z(n, beta)) < 4 * attrs["log_z_error"]


def test_a_phase_that_never_forms_is_reported():
    with pytest.warns(ppl.SamplingWarning, match="never reached a phase"):
        attrs = run(200, 5.5, 1)
    assert exact_log_z(200, 5.5) - attrs["log_z"] > 10 and attrs["log_z_error"] == np.inf
