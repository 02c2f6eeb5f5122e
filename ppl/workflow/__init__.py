"""The verbs around a fit: simulating, predicting, scoring and optimising."""

from ppl.workflow.enumeration import Enumeration, enumerate_states
from ppl.workflow.optimization.annealing import anneal
from ppl.workflow.optimization.modes import Mode, optimize
from ppl.workflow.predictive.prediction import log_likelihood, predict, simulate

__all__ = [
    "Enumeration",
    "Mode",
    "anneal",
    "enumerate_states",
    "log_likelihood",
    "optimize",
    "predict",
    "simulate",
]
