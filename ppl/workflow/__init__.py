"""The verbs around a fit: simulating, predicting, scoring, checking and optimising."""

from ppl.workflow.checking.calibration import Calibration, calibrate
from ppl.workflow.checking.cross_validation import cross_validate
from ppl.workflow.enumeration import Enumeration, enumerate_states
from ppl.workflow.optimization.annealing import anneal
from ppl.workflow.optimization.modes import Mode, optimize
from ppl.workflow.predictive.prediction import predict, simulate
from ppl.workflow.predictive.scoring import log_likelihood

__all__ = [
    "Calibration",
    "Enumeration",
    "Mode",
    "anneal",
    "calibrate",
    "cross_validate",
    "enumerate_states",
    "log_likelihood",
    "optimize",
    "predict",
    "simulate",
]
