"""Whether to trust a run: convergence, effective sample sizes, and Monte Carlo errors."""

from ppl.diagnostics.burn_in import agree, suggest_burn_in
from ppl.diagnostics.convergence import ess, mcse, rhat
from ppl.diagnostics.estimates import Estimate, estimate, expectation
from ppl.diagnostics.health import SamplingWarning, check_health

__all__ = [
    "Estimate",
    "SamplingWarning",
    "agree",
    "check_health",
    "ess",
    "estimate",
    "expectation",
    "mcse",
    "rhat",
    "suggest_burn_in",
]
