"""The verbs around a fit: simulating, predicting, scoring and optimising."""

from ppl.workflow.enumeration import Enumeration, enumerate_states
from ppl.workflow.prediction import log_likelihood, predict, simulate

__all__ = ["Enumeration", "enumerate_states", "log_likelihood", "predict", "simulate"]
