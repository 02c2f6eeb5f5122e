"""The verbs around a fit: simulating, predicting, scoring and optimising."""

from ppl.workflow.annealing import anneal
from ppl.workflow.enumeration import Enumeration, enumerate_states
from ppl.workflow.modes import Mode, optimize
from ppl.workflow.prediction import log_likelihood, predict, simulate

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
