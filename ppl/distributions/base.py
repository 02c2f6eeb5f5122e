"""What a distribution is: parameters, a support and a density written once, as an expression."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.supports import Support, real
from ppl.expressions import functions as fn
from ppl.expressions.data import first
from ppl.expressions.node import Input, Shape, value_of
from ppl.expressions.shaping import broadcast_to
from ppl.expressions.tensor import Operand, Tensor, as_tensor


class Parameter(NamedTuple):
    value: Tensor
    domain: Support
    event_ndim: int  # How many of its last axes belong to one distribution.
    infinite: bool  # Whether it may be infinite, as a bound may.


class Standardized(NamedTuple):
    """A location-scale family as a map from its standard member, for non-centring."""

    standard: "Distribution"
    to_value: Callable[[Tensor], Tensor]
    to_standard: Callable[[Tensor], Tensor]


class Distribution:
    """Subclasses declare their parameters in `__init__`, set `support`, and write `density`."""

    support: Support = real
    event_shape: Shape = ()
    proper = True

    @property
    def parameters(self) -> dict[str, Parameter]:
        found: dict[str, Parameter] = vars(self).setdefault("_parameters", {})
        return found

    def parameter(
        self,
        name: str,
        value: Operand,
        domain: Support = real,
        *,
        event_ndim: int = 0,
        infinite: bool = False,
    ) -> Tensor:
        """Declare a parameter. Data outside `domain` are an error; a latent value there has no density."""
        tensor = as_tensor(value, f"{name} of {type(self).__name__}")
        self.parameters[name] = Parameter(tensor, domain, max(event_ndim, domain.event_ndim), infinite)
        return tensor

    def components(self) -> list["Distribution"]:
        """The distributions that this one wraps."""
        return []

    def family(self) -> Iterator["Distribution"]:
        """This distribution and all that it wraps."""
        yield self
        for component in self.components():
            yield from component.family()

    @property
    def batch_shape(self) -> Shape:
        shapes = {name: p.value.shape[: p.value.ndim - p.event_ndim] for name, p in self.parameters.items()}
        shapes.update(
            {f"{k + 1}: {type(c).__name__}": c.batch_shape for k, c in enumerate(self.components())}
        )
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
            raise ValueError(f"The shapes in {type(self).__name__} do not broadcast: {listed}.") from None

    @property
    def shape(self) -> Shape:
        return self.batch_shape + self.event_shape

    def density(self, x: Tensor) -> Tensor:
        """The log-density of each event, constants included. It may assume the support and valid parameters."""
        raise NotImplementedError

    def standardized(self) -> Standardized:
        raise ValueError(
            f"{type(self).__name__} is not a location-scale family, so it cannot be non-centred."
        )

    def check(self) -> None:
        """Refuse parameters that are data and invalid."""
        for member in self.family():
            for name, (value, domain, _, infinite) in member.parameters.items():
                if value.node.constant:
                    data = value_of(value.node)
                    bad = np.isnan(data) if infinite else ~np.isfinite(data)
                    rule = "finite" if bad.any() else domain
                    if bad.any() or (bad := domain.violations(data)).any():
                        kind = type(member).__name__
                        raise ValueError(f"{kind}'s {name} must be {rule}, but is {first(bad, data)}.")

    def guarded(self, result: Tensor) -> Tensor:
        """The result, and -inf where a latent parameter is invalid."""
        for value, domain, event_ndim, _ in self.parameters.values():
            if not value.node.constant:
                valid = domain.contains(value)
                if valid.ndim and (spare := event_ndim - domain.event_ndim):
                    valid = valid.all(tuple(range(-spare, 0)))
                result = fn.where(valid, result, -np.inf)
        return result

    def log_prob(self, x: Tensor) -> Tensor:
        """The log-density of each event as an expression, -inf outside the support."""
        shape = np.broadcast_shapes(x.shape[: x.ndim - len(self.event_shape)], self.batch_shape)
        inside = fn.where(self.support.contains(x), self.density(x), -np.inf)
        return broadcast_to(self.guarded(inside), shape)

    def logp(self, x: Operand) -> Any:
        """The log-density at x: numbers for numbers, an expression inside a model."""
        self.check()
        return numbers_if_known(self.log_prob(as_tensor(x)))

    def __repr__(self) -> str:
        shown = [
            *map(repr, self.components()),
            *(f"{k}={describe(p.value)}" for k, p in self.parameters.items()),
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def numbers_if_known(result: Tensor) -> Any:
    return np.array(value_of(result.node))[()] if result.node.constant else result


def describe(value: Tensor) -> str:
    """A number, a variable's name, or what an expression depends on."""
    if isinstance(value.node.op, Input):
        return value.node.op.name
    if not value.node.constant:
        return f"f({value.sources()})"
    if value.size <= 4 and value.ndim <= 1:
        text = ", ".join(f"{number:g}" for number in value_of(value.node).flat)
        return f"[{text}]" if value.ndim else text
    return f"data{list(value.shape)}"
