"""The Ising model on a torus, with its exact density of states."""

import functools
import math

import mpmath
import numpy as np
from scipy import special

import ppl


@ppl.model
def ising(side, beta):
    x = ppl.field("x", ppl.Lattice((side, side), periodic=True))
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.derived("m", x.mean())


@functools.cache
def density_of_states(side):
    """The energies and the logs of their numbers of states, for an even side (Beale, Phys. Rev. Lett. 76, 78, 1996).

    Kaufman's partition function is a polynomial in x = exp(-2 beta) with whole coefficients, each below 2**sites.
    So its value at x**2 = 2**-(sites + 1) holds them all, as digits.
    """
    sites, bits = side**2, side**2 + 1
    with mpmath.workprec(bits * (sites + 2) + 200):
        beta = bits * mpmath.log(2) / 4
        base = mpmath.cosh(2 * beta) / mpmath.tanh(2 * beta)
        gammas = [mpmath.acosh(base - mpmath.cospi(mpmath.mpf(k) / side)) for k in range(2 * side)]
        gammas[0] = 2 * beta + mpmath.log(mpmath.tanh(beta))
        products = [
            mpmath.fprod(2 * f(side * gamma / 2) for gamma in gammas[parity::2])
            for f in (mpmath.cosh, mpmath.sinh)
            for parity in (0, 1)
        ]
        z = (2 * mpmath.sinh(2 * beta)) ** (sites // 2) * sum(products) / 2
        digits = int(mpmath.nint(z * mpmath.exp(2 * sites * beta)))
    counts = {2 * sites - 4 * k: digits >> bits * k & (2**bits - 1) for k in range(sites + 1)}
    assert sum(counts.values()) == 2**sites
    return np.array([(energy, math.log(count)) for energy, count in sorted(counts.items()) if count]).T


def exact(side, betas):
    """Log Z, and the mean and variance of the energy."""
    energies, log_counts = density_of_states(side)
    logs = log_counts - np.multiply.outer(betas, energies)
    weights = special.softmax(logs, axis=-1)
    mean = weights @ energies
    return special.logsumexp(logs, axis=-1), mean, weights @ energies**2 - mean**2
