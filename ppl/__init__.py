"""Probabilistic programming: declare a model, compile it to machine code, sample it."""

from ppl.diagnostics import *
from ppl.distributions import *
from ppl.expressions import *
from ppl.modeling import *
from ppl.runner import *
from ppl.workflow import *
