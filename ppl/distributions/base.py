"""What a distribution is: parameters, a support and a density written once, as an expression."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.inversion import search
from ppl.distributions.supports import Interval, Support, positive, real
from ppl.expressions.graph.data import first
from ppl.expressions.graph.finite import vouch_for
from ppl.expressions.graph.movement import broadcasts_to
from ppl.expressions.graph.node import Input, Node, Shape, inputs_of, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes, joined
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import STREAM, Random, evaluate_draws
from ppl.expressions.special.incomplete import Tails

TRIAL_DRAWS = 5000


class Parameter(NamedTuple):
    value: Tensor
    domain: Support
    event_ndim: int  # How many of its last axes belong to one distribution.
    infinite: bool  # Whether it may be infinite, as a bound may.
    axes: Axes  # The names and labels that the user's value had.


class Standardized(NamedTuple):
    """A location-scale family as a map from its standard member, for non-centring."""

    standard: "Distribution"
    to_value: Callable[[Tensor], Tensor]
    to_standard: Callable[[Tensor], Tensor]


class Distribution:
    """Subclasses declare their parameters in `__init__`, set `support`, and write `log_density`.

    `tails`, the log-CDF and log-survival, adds truncation and censoring. `draw`, `quantile` or `tails` adds
    forward draws. `log_density` is the bare formula; users call `logp`, which is right at any value.
    """

    support: Support = real
    event_shape: Shape = ()
    proper = True
    is_series = False
    """Whether an event is a series, whose density `term_by_step` gives one step at a time."""
    prefers_noncentred = False
    """Whether, as a prior with no form given, it is non-centred wherever its coordinates are not learnt."""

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
        if isinstance(value, str):
            kind = type(self).__name__
            raise TypeError(f"{kind} takes numbers and no name. Write ppl.prior({value!r}, ppl.{kind}(...)).")
        tensor = as_tensor(value, f"{name} of {type(self).__name__}")
        event_ndim = max(event_ndim, domain.event_ndim)
        if tensor.ndim < event_ndim:
            kind = "a vector" if event_ndim == 1 else f"an array of {event_ndim} axes"
            raise ValueError(f"{type(self).__name__}'s {name} must be {kind}, but has shape {tensor.shape}.")
        self.parameters[name] = Parameter(
            Tensor(tensor.node), domain, event_ndim, infinite, tensor.labelled_axes
        )
        return self.parameters[name].value

    def given(self, *forms: str, **values: Operand) -> str:
        """Which of some alternative sets of parameters, each written as "alpha beta", the user gave."""
        names = [name for name, value in values.items() if value is not None]
        for form in forms:
            if set(form.split()) == set(names):
                return form
        wanted = ", or ".join(" and ".join(form.split()) for form in forms if form)
        raise TypeError(f"{type(self).__name__} takes {wanted}, but got {' and '.join(names) or 'none'}.")

    def declare_scale(self, sigma: Operand, name: str, precision: Operand) -> Tensor:
        """Declare a scale that is given as `sigma`, or as a precision, or is 1."""
        if self.given("sigma", name, "", **{"sigma": sigma, name: precision}) == name:
            return 1 / fn.sqrt(self.parameter(name, precision, positive))
        return self.parameter("sigma", 1.0 if sigma is None else sigma, positive)

    def components(self) -> list["Distribution"]:
        """The distributions that this one wraps."""
        return []

    def family(self) -> Iterator["Distribution"]:
        """This distribution and all that it wraps."""
        yield self
        for component in self.components():
            yield from component.family()

    def parameter_nodes(self) -> list[Node]:
        """The expression of each parameter in its `family`."""
        return [p.value.node for member in self.family() for p in member.parameters.values()]

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        """Each parameter's name and axes, lined up with those of the value."""
        for name, (_, _, own, _, known) in self.parameters.items():
            axes = (None,) * own + known
            batch, event = axes[: len(axes) - own], axes[len(axes) - own :]
            if own and self.event_ndim == 1:  # As both axes of a covariance go with the vector's.
                yield from ((name, (*batch, axis)) for axis in event)
            else:
                yield name, batch + (event if own == self.event_ndim else (None,) * self.event_ndim)

    def shape_advice(self) -> str:
        """A sentence to add to the error for a value of another shape."""
        return ""

    def require_aligned(self, axes: Axes) -> None:
        """Refuse labelled parameters that disagree with each other, or with these axes of the value."""
        for name, own in self.parameter_axes():
            axes = joined(axes, own, f"{type(self).__name__}'s {name}")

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

    @property
    def event_ndim(self) -> int:
        """How many last axes make one event. Their lengths may be left to the variable's shape."""
        return max(len(self.event_shape), self.support.event_ndim)

    def log_density(self, x: Tensor) -> Tensor:
        """Each event's log-density, constants included. It may assume the support and valid parameters."""
        raise NotImplementedError(f"{type(self).__name__} must define `log_density(self, x)`.")

    def tails(self, x: Tensor) -> Tails:
        """The log-CDF and log-survival at x, which may be assumed in the support and below its upper end."""
        raise ValueError(
            f"{type(self).__name__} has no CDF, so it cannot be truncated or censored."
            + " To give it one, define its method `tails`." * (self.proper and not self.event_ndim)
        )

    def has_atom(self, x: Tensor) -> Tensor:
        """Whether x is a point mass among continuous values. There `log_density` is a probability."""
        return as_tensor(False)

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The inverse CDF at p, given as log(p) and log(1 - p) so that both tails keep their digits."""
        shape = np.broadcast_shapes(lower.shape, self.batch_shape)
        return search(self.tails_anywhere, self.interval(), broadcast_to(lower, shape), upper)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        """Independent draws, as an expression of this shape, which includes the event's axes."""
        kind = type(self)
        if not self.proper:
            raise ValueError(f"{kind.__name__} is improper, so it has no draws. Use a proper distribution.")
        if kind.draw_unconstrained is not Distribution.draw_unconstrained:
            return self.support.constrain(self.draw_unconstrained(rng, shape))[0]
        if kind.tails is Distribution.tails and kind.quantile is Distribution.quantile:
            raise ValueError(
                f"{kind.__name__} has no draws. Define its method `draw`, `quantile` or `tails`."
            )
        u = rng.uniform(shape)
        return self.quantile(fn.log(u), fn.log1p(-u))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        """As `draw`, on the scale that samplers move. `shape` is still that of the user's value.

        A family whose draws can round to an edge of its support, as Gamma(0.001, 1)'s do, defines this instead.
        """
        x = self.draw(rng, shape)
        free = self.support.unconstrain_draw(x, rng)
        if free.node is not x.node and inputs_of([free.node]) == [STREAM]:
            trial = evaluate_draws([free.node], {}, np.random.default_rng(0), 1 + TRIAL_DRAWS // x.size)[0]
            if not np.isfinite(trial).all() or (self.support.bounds()[0] > -np.inf and trial.min() < -700):
                raise ValueError(f"Draws of {self!r} round to an edge of its support.")
        return free

    def standardized(self) -> Standardized:
        raise ValueError(
            f"{type(self).__name__} is not a location-scale family, so it cannot be non-centred."
        )

    def free_location_and_scale(self) -> tuple[Tensor, Tensor] | None:
        """Roughly the mean and standard deviation of each element on the scale that samplers move, if they are known.

        They let samplers learn coordinates for a prior with latent parameters. Poor ones cost only speed.
        """
        return None

    def check(self) -> None:
        """Refuse parameters that are data and invalid."""
        for component in self.components():
            component.check()
        for name, (value, domain, _, infinite, _) in self.parameters.items():
            if value.node.constant:
                data = value_of(value.node)
                bad = np.isnan(data) if infinite else ~np.isfinite(data)
                rule = "finite" if bad.any() else domain
                if bad.any() or (bad := domain.violations(data)).any():
                    raise ValueError(
                        f"{type(self).__name__}'s {name} must be {rule}, but {domain.fault(bad, data)}."
                    )

    def interval(self) -> Interval:
        """The support, for an operation that needs a distribution of single numbers."""
        if self.event_ndim or not isinstance(self.support, Interval):
            raise ValueError(
                f"{type(self).__name__} is not a distribution of single numbers, so it has no CDF."
            )
        return self.support

    def conditions(self) -> Iterator[Tensor]:
        """For each event, whether each parameter that involves a latent variable is valid."""
        for value, domain, event_ndim, *_ in self.parameters.values():
            if not (valid := domain.contains(value)).node.constant:
                yield throughout(valid, event_ndim - domain.event_ndim)

    def guarded(self, result: Tensor, otherwise: float = -np.inf) -> Tensor:
        """A result for each event, and `otherwise` where a latent parameter is invalid."""
        for valid in self.conditions():
            result = fn.where(valid, result, otherwise)
        return result

    def term(self, x: Tensor) -> Tensor:
        """What x adds to a model's log-density, event by event: `logp`, for inputs that are already checked."""
        shape = np.broadcast_shapes(x.shape[: x.ndim - self.event_ndim], self.batch_shape)
        return broadcast_to(self.guarded(self.log_density_anywhere(x)), shape)

    def log_density_anywhere(self, x: Tensor) -> Tensor:
        """`log_density`, and -inf outside the support."""
        if hasattr(type(self), "density"):
            raise TypeError(f"Rename {type(self).__name__}'s method `density` to `log_density`.")
        inside = throughout(self.support.contains(x), self.event_ndim - self.support.event_ndim)
        return fn.where(inside, self.log_density(x), -np.inf)

    def tails_anywhere(self, x: Tensor) -> Tails:
        """`tails` at any x."""
        support = self.interval()
        x = fn.floor(x) if support.discrete and x.node.dtype == "float" else x
        lower, upper = support.limits()
        below, above = (x == -np.inf, x == np.inf) if x.node.constant else (False, False)
        if lower is not None:  # Only a continuous density has no mass at its lower end.
            below = x <= lower if type(support) is Interval else x < lower
        if upper is not None:
            above = x >= upper
        cdf, sf = self.tails(x)
        cdf, sf = fn.where(above, 0.0, cdf), fn.where(above, -np.inf, sf)
        return fn.where(below, -np.inf, cdf), fn.where(below, 0.0, sf)

    def logp(self, x: Operand) -> Any:
        """The log-density at x: numbers for numbers, an expression inside a model."""
        point = self._point(x)
        result = self.term(point)
        if point.node.constant:
            result = fn.where(fn.isinf(point).any(tuple(range(-self.event_ndim, 0))), -np.inf, result)
        return self._answer(result, point)

    def logcdf(self, x: Operand) -> Any:
        """log P(X <= x)."""
        return self._tail(x, 0)

    def logsf(self, x: Operand) -> Any:
        """log P(X > x)."""
        return self._tail(x, 1)

    def _tail(self, x: Operand, side: int) -> Any:
        point = self._point(x)
        shape = np.broadcast_shapes(point.shape, self.batch_shape)
        return self._answer(broadcast_to(self.guarded(self.tails_anywhere(point)[side]), shape), point)

    def _answer(self, result: Tensor, point: Tensor) -> Any:
        """Numbers if the result is known. Otherwise an expression, whose own infinities are not bad data."""
        parameters = self.parameter_nodes()
        vouch_for(result.node, [point.node, *parameters])
        return numbers_if_known(result)

    def _point(self, x: Operand, gaps: bool = False) -> Tensor:
        self.check()
        point = as_tensor(x, "value")
        self.require_aligned(point.labelled_axes)
        if not gaps and point.node.constant and (bad := np.isnan(data := value_of(point.node))).any():
            raise ValueError(f"The value for {type(self).__name__} has {first(bad, data)}.")
        if (
            point.ndim < self.event_ndim
            or point.shape[point.ndim - len(self.event_shape) :] != self.event_shape
        ):
            raise ValueError(
                f"The value has shape {point.shape}, but {type(self).__name__} has {self.shape}."
            )
        return Tensor(point.node)

    def with_gaps(self, x: Operand) -> Tensor:
        """A user's value, checked, with NaN where it is masked or missing."""
        return self._point(np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else x, gaps=True)

    def sample(self, rng: np.random.Generator | int | None = None, size: int | Shape | None = None) -> Any:
        """Draws as numbers. As in NumPy, `size` counts events, and the parameters must broadcast to it."""
        self.check()
        if not all(node.constant for node in self.parameter_nodes()):
            raise ValueError(f"{self!r} depends on a model's variables. Use ppl.simulate to draw from it.")
        shape = self.shape if size is None else (*np.broadcast_shapes(size), *self.event_shape)
        if not broadcasts_to(self.shape, shape):
            raise ValueError(f"size is {size}, but must end with the parameters' shape {self.batch_shape}.")
        # A first axis that no parameter has is the evaluator's batch, and the graph stays small.
        batched = len(shape) > max(len(self.shape), self.event_ndim)
        node = self.draw(Random(), shape[batched:]).node
        values = evaluate_draws([node], {}, np.random.default_rng(rng), shape[0] if batched else 1)[0]
        if np.isnan(values).any():
            raise ValueError(
                f"Draws of {self!r} could not be computed, since its parameters are too extreme."
            )
        whole = self.support.discrete and (abs(values) < 2.0**63).all()
        return values.reshape(shape).astype(np.int64 if whole else float)[()]

    def __repr__(self) -> str:
        shown = [
            *map(repr, self.components()),
            *(f"{k}={describe(p.value)}" for k, p in self.parameters.items()),
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def throughout(condition: Tensor, axes: int) -> Tensor:
    """Whether a condition holds all along some last axes, over which it may be broadcast."""
    axes = min(axes, condition.ndim)
    return condition.all(tuple(range(-axes, 0))) if axes else condition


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
