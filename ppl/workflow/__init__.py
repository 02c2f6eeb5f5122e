"""The verbs around a fit: simulating, predicting, scoring, checking and optimising."""

from ppl.workflow.checking.calibration import Calibration, calibrate
from ppl.workflow.enumeration import Enumeration, enumerate_states
from ppl.workflow.optimization.annealing import anneal
from ppl.workflow.optimization.modes import Mode, optimize
from ppl.workflow.predictive.prediction import log_likelihood, predict, simulate

__all__ = [
    "Calibration",
    "Enumeration",
    "Mode",
    "anneal",
    "calibrate",
    "enumerate_states",
    "log_likelihood",
    "optimize",
    "predict",
    "simulate",
]
