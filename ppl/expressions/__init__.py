"""Expressions: the graph, NumPy's spelling of it, its derivatives and its value by plain NumPy."""

from ppl.expressions import interpolation as interpolation  # It registers np.interp.
from ppl.expressions.external import external
from ppl.expressions.linalg import solve_triangular
from ppl.expressions.ode import odeint
from ppl.expressions.products import constant
from ppl.expressions.reductions import logsumexp, softmax
from ppl.expressions.scan import scan
from ppl.expressions.tensor import Tensor

__all__ = ["Tensor", "constant", "external", "logsumexp", "odeint", "scan", "softmax", "solve_triangular"]
