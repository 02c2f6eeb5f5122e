"""Functions with a Gaussian-process prior: exact, approximated by a basis, or integrated out of a regression."""

import dataclasses
from typing import Any, cast

import numpy as np

from ppl.distributions.continuous import Normal
from ppl.distributions.multivariate.correlated import MvNormal
from ppl.distributions.supports import nonnegative
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.node import value_of
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to, diag
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.gp.kernels import Kernel, Region, as_inputs
from ppl.modeling.declarations import prior
from ppl.modeling.draft import declaring
from ppl.modeling.variables import Prior
from ppl.native.memory import Array

JITTER = 1e-6
"""The share that is added to each variance, so that close inputs leave the matrix positive definite."""
MOST_INPUTS = 10_000
"""Of an exact process, whose memory is the square of its inputs and whose time is their cube."""


def _checked(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a kernel such as ppl.gp.Matern52(length), not {kernel!r}.")
    return kernel


def _matrix(kernel: Kernel, x: Tensor) -> Tensor:
    if len(x) > MOST_INPUTS:
        raise ValueError(
            f"An exact process takes {MOST_INPUTS:,} inputs, not {len(x):,}. Use ppl.gp.hilbert."
        )
    return as_tensor(_checked(kernel)(x))


def _jitter(matrix: Tensor) -> Tensor:
    variances = linalg.diagonal(matrix)
    return diag(fn.where(variances == 0, JITTER**3, JITTER * variances))


def exact(name: str, kernel: Kernel, x: Operand) -> Tensor:
    """Declare a function with mean zero and this `kernel`, and return its value at each of the inputs `x`.

    `x` is a vector, or has a row for each input. The variable `name` holds the values at the distinct inputs,
    which label its dimension `<name>_input`. To predict at new inputs, list them after the fitted ones.
    """
    with declaring("gp.exact", name):
        inputs, rows, labels = _distinct(as_inputs(x))
        matrix = _matrix(kernel, inputs)
    law = MvNormal(0.0, matrix + _jitter(matrix))
    law.prefers_noncentred = True
    return Tensor(prior(name, law, dims={f"{name}_input": labels}).node)[rows]


def _distinct(x: Tensor) -> tuple[Tensor, Array, Any]:
    """The distinct inputs in order of appearance, which of them each row has, and their labels."""
    if not x.node.constant:
        return x, np.arange(len(x)), len(x)
    values = value_of(x.node)
    rounded = np.strings.mod("%.13g", values).astype(float)  # So that 0.1 + 0.2 is 0.3, but time stamps stay.
    values = np.where(abs(rounded - values) < 1e-3 * (abs(values) < 1e9), rounded, values) + 0.0
    _, firsts, rows = np.unique(values, axis=0, return_index=True, return_inverse=True)
    distinct = values[np.sort(firsts)]
    labels = distinct[:, 0] if x.shape[1] == 1 else list(map(tuple, distinct.tolist()))
    return as_tensor(distinct), np.argsort(np.argsort(firsts))[rows.ravel()], labels


def hilbert(name: str, kernel: Kernel, x: Operand, *, domain: Any = None, lengths: Any = None) -> Tensor:
    """As `exact`, but with the `kernel` approximated by basis functions, at a cost linear in the inputs `x`.

    `domain` is (least, greatest) of the inputs of the fit and of any prediction. `lengths` is (shortest,
    longest) of the length scales that the prior allows. Either may have a pair for each column. They fix the
    basis, whose standard normal weights are the variable `name`. Within the domain, predict at any inputs.
    A kernel that is only periodic or linear needs neither. `sample` warns if the draws leave the `lengths`.
    """
    with declaring("gp.hilbert", name) as draft:
        inputs = as_inputs(x)
        scales = None if lengths is None else _ranges("lengths", lengths, inputs, 0.0)
        region = Region(None if domain is None else _ranges("domain", domain, inputs, -np.inf), scales)
        if inputs.node.constant and region.domain is not None:
            values, (low, high) = value_of(inputs.node), region.domain.T
            if (outside := (values < low) | (values > high)).any():
                raise ValueError(
                    f"The inputs have {first(outside, values)}, outside the domain {region.domain.tolist()}. Give "
                    "a domain that holds the inputs of the fit and of every prediction."
                )
        basis, log_variances = _checked(kernel).features(inputs, region)
        valid_ranges = tuple(kernel.valid_ranges(inputs, region))
        for valid in valid_ranges:
            if valid.value.constant and valid.excludes(value := value_of(valid.value)):
                raise ValueError(f"It does not hold where {valid.noun} is {value:g}. {valid.advice}")
        dimension = f"{name}_basis"
        where = ", ".join(f"{k} {v.tolist()}" for k, v in region._asdict().items() if v is not None)
        draft.dimensions.closed[dimension] = (
            "A fit and its predictions need the same domain, lengths and kernel."
        )
    labels = [
        f"basis {k} of {len(log_variances)} for {where or 'any input'}" for k in range(len(log_variances))
    ]
    weights = prior(name, Normal(), dims={dimension: labels})
    draft.variables[name] = dataclasses.replace(cast(Prior, draft.variables[name]), valid_ranges=valid_ranges)
    return basis @ (fn.exp(0.5 * log_variances) * Tensor(weights.node))


def _ranges(what: str, given: Any, inputs: Tensor, above: float) -> Array:
    pairs = as_array(given, what).astype(float)
    shaped = pairs.shape in ((2,), (inputs.shape[1], 2))
    if not shaped or not (np.isfinite(pairs) & (pairs > above)).all() or (np.diff(pairs) < 0).any():
        raise ValueError(
            f"{what} must be (least, greatest){', both positive' * (above == 0)}, or one such pair for each of "
            f"the {inputs.shape[1]} columns of the inputs, not {given!r}."
        )
    return np.broadcast_to(pairs, (inputs.shape[1], 2))


class Marginal(MvNormal):
    """Observations at the inputs `x` of a function with this `kernel`, plus `mean` and Normal(0, `sigma`) noise.

    The function is integrated out. Inputs may be tied. `sigma` and `mean` may differ between rows.
    """

    def __init__(self, kernel: Kernel, x: Operand, sigma: Operand, mean: Operand = 0.0) -> None:
        self.kernel, self.x, self.offset = kernel, as_inputs(x), as_tensor(mean, "mean of Marginal")
        noise = as_tensor(sigma, "sigma of Marginal")
        if noise.shape not in ((), (len(self.x),)):
            raise ValueError(f"Marginal's sigma has shape {noise.shape}, but there are {len(self.x)} inputs.")
        noise = self.parameter("sigma", noise, nonnegative, event_ndim=noise.ndim)
        super().__init__(mean, _matrix(kernel, self.x) + diag(broadcast_to(fn.square(noise), (len(self.x),))))

    def conditional(
        self,
        y: Operand,
        x: Operand,
        sigma: Operand = None,
        kernel: Kernel | None = None,
        mean: Operand = None,
    ) -> MvNormal:
        """The law of the function at new inputs `x`, given the observations `y`.

        With `sigma`, it is the law of new observations with that noise. `kernel` picks one term of a sum.
        `mean` is the mean at `x`. By default it is the process's own, if that is one number, and 0 for one term.
        """
        own, new = kernel or self.kernel, as_inputs(x)
        if mean is None and kernel is None and self.offset.ndim:
            raise ValueError(
                "Marginal's mean differs between rows, so give conditional the mean= at its inputs."
            )
        offset = as_tensor((0.0 if kernel else self.offset) if mean is None else mean, "mean of conditional")
        if offset.shape not in ((), (len(new),)):
            raise ValueError(f"conditional's mean has shape {offset.shape}, but there are {len(new)} inputs.")
        present, matrix, residuals = self._present(self.with_gaps(y))
        factor = linalg.factor_of(matrix)
        whitened = linalg.solve_lower(factor, fn.where(present, own(new, self.x), 0.0))
        before = _matrix(own, new)
        noise = broadcast_to(fn.square(0.0 if sigma is None else sigma), (len(new),))
        cov = before - whitened @ whitened.T + _jitter(before) + diag(noise)
        return MvNormal(offset + whitened @ linalg.solve_lower(factor, residuals), (cov + cov.T) / 2)
