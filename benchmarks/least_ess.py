"""The measure by which samplers are compared: the least effective sample size of a run.

It is the smallest, over all elements, of bulk ESS, tail ESS (5% and 95%), and the ESS of the squared centred ranks,
which stands for the spread. Bulk ESS alone rewards antithetic draws, which do nothing for an interval.
Only names that release 0.1.0 had are used, so that it can measure that release too.
"""

import numpy as np
from scipy.stats import rankdata

from ppl.diagnostics import ess


def three_ess(draws):
    """Bulk, tail and spread ESS, along a first axis, of each element of an array (chain, draw, ...)."""
    draws = np.asarray(draws, float)
    flat = draws.reshape(draws.shape[0] * draws.shape[1], -1)
    centred = rankdata(flat, axis=0).reshape(draws.shape) - (len(flat) + 1) / 2
    return np.array([ess(draws), ess(draws, "tail"), ess(centred**2, "mean")])


def least_ess(posterior, names=None):
    """Of these variables, by default all, in a mapping from names to draws. It is 0 if an element never moved.

    A figure that is undefined, such as the tail ESS of a switch, is passed over.
    """
    figures = (three_ess(posterior[name]) for name in (posterior if names is None else names))
    return float(min(np.nan_to_num(np.fmin.reduce(own)).min() for own in figures))
