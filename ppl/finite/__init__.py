"""Exact analysis of Markov chains on the states 0, ..., n - 1.

A transition matrix is anything dense or from scipy.sparse whose row i holds the probabilities of moving from i.
"""

from ppl.finite.convergence import asymptotic_variance, distance, spectral_gap
from ppl.finite.matrices import metropolis_matrix, transition_counts, transition_matrix
from ppl.finite.stationarity import is_reversible, stationary
from ppl.finite.structure import is_irreducible, period

__all__ = [
    "asymptotic_variance",
    "distance",
    "is_irreducible",
    "is_reversible",
    "metropolis_matrix",
    "period",
    "spectral_gap",
    "stationary",
    "transition_counts",
    "transition_matrix",
]
