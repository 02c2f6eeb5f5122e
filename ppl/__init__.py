"""Probabilistic programming: declare a model, compile it to machine code, sample it."""

# mypy: implicit-reexport
from ppl import diagnostics, finite, gp, plots, plugin, samplers, testing
from ppl.diagnostics import Estimate, SamplingWarning, estimate, expectation, suggest_burn_in
from ppl.distributions import *
from ppl.engine.registry import list_samplers, register
from ppl.expressions import *
from ppl.modeling import *
from ppl.plugin import Sampler, Target
from ppl.runner import *
from ppl.runner.results import version as _version
from ppl.workflow import *

__version__ = _version("ppl-mcmc")
