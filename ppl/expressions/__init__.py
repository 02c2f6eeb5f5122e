"""Expressions: the graph, NumPy's spelling of it, its derivatives and its value by plain NumPy."""

from ppl.expressions.external import external
from ppl.expressions.linalg.functions import solve_triangular
from ppl.expressions.linalg.spectral import expm
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import contractions, interpolation, updates, windows  # noqa: F401  (They register spellings.)
from ppl.expressions.numpy_api.products import constant
from ppl.expressions.numpy_api.reductions import logsumexp, softmax
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.ode.solve import odeint

__all__ = [
    "Tensor",
    "constant",
    "expm",
    "external",
    "logsumexp",
    "odeint",
    "scan",
    "softmax",
    "solve_triangular",
]
