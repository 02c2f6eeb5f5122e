"""The linear Gaussian state-space model, by Kalman's filter. The notation is Durbin and Koopman's (2012)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.base import Distribution, numbers_if_known
from ppl.distributions.multivariate.correlated import MvNormal
from ppl.distributions.multivariate.supports import Semidefinite
from ppl.distributions.supports import real
from ppl.distributions.timeseries.series import Series
from ppl.expressions.graph.node import Shape
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.functions import times
from ppl.expressions.linalg.matrix_ops import transposed
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes
from ppl.expressions.numpy_api.contractions import kron
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import LOG_SQRT_2PI

MOST_STATIONARY = 40
"""States for which the stationary covariance is solved, by a linear system in all its elements."""
_AXES = {
    "transition": "mm",
    "state_intercept": "m",
    "state_cov": "mm",
    "design": "pm",
    "obs_intercept": "p",
    "obs_cov": "pp",
}
"""Each part of the system, in terms of its m states and p values a step. Each may have time as a first axis."""


class Smoothed(NamedTuple):
    """The states given the whole series: `mean` (..., time, state) and `cov` (..., time, state, state)."""

    mean: Any
    cov: Any


class _Filtered(NamedTuple):
    """One step, or all of them on a first axis. An absent value has no design, unit variance and no residual."""

    mean: Tensor  # Of the state, given the earlier steps.
    cov: Tensor
    design: Tensor
    factor: Tensor  # Cholesky's, of the covariance of the residual.
    residual: Tensor
    log_density: Tensor


class StateSpace(Series):
    """A series seen through Gaussian states, which are integrated out. The names are those of statsmodels:

        y[t] = obs_intercept + design @ state[t] + MvNormal(0, obs_cov)
        state[t + 1] = state_intercept + transition @ state[t] + MvNormal(0, state_cov)

    If `obs_cov` is a number or varies along one axis, so does y, and `design` is a vector. Otherwise y has a
    vector at each step. Any of the six may have time as a further, first axis. A number for a square matrix
    multiplies the identity, and covariances may be singular. The first state has `initial_mean`, by default 0,
    and `initial_cov`; or, with `initial_cov="stationary"`, the law that the transitions keep.
    """

    def __init__(
        self,
        *,
        transition: Operand,
        design: Operand,
        state_cov: Operand,
        obs_cov: Operand,
        initial_cov: Operand,
        initial_mean: Operand = None,
        state_intercept: Operand = 0.0,
        obs_intercept: Operand = 0.0,
    ) -> None:
        loadings = as_tensor(design, "design of StateSpace")
        self.scalar = as_tensor(obs_cov, "obs_cov of StateSpace").ndim < 2
        if self.scalar and loadings.shape[:-1] == (1,):  # statsmodels writes one value's design as a row.
            loadings = loadings[0]
        self.sizes = {"m": (1, *loadings.shape)[-1], "p": 1 if self.scalar else np.shape(obs_cov)[-1]}
        self.time_axis, self.event_shape = (-1, ()) if self.scalar else (-2, (self.sizes["p"],))
        given = transition, state_intercept, state_cov, loadings, obs_intercept, obs_cov
        self.system = {name: self._declared(name, value, _AXES[name]) for name, value in zip(_AXES, given)}
        self.varying = {name: part for name, part in self.system.items() if part.ndim > len(_AXES[name])}
        if len({len(part) for part in self.varying.values()}) > 1:
            lengths = ", ".join(f"{name} {len(part)}" for name, part in self.varying.items())
            raise ValueError(f"The parts of StateSpace that vary in time must have one length: {lengths}.")
        self.stable: Tensor | None = None
        if isinstance(initial_cov, str):
            self.initial_mean, self.initial_cov = self._stationary(initial_cov)
        else:
            self.initial_mean = broadcast_to(0.0, (self.sizes["m"],))
            self.initial_cov = self._declared("initial_cov", initial_cov, "mm")
        if initial_mean is not None:
            self.initial_mean = self._declared("initial_mean", initial_mean, "m")

    def _declared(self, name: str, value: Operand, axes: str) -> Tensor:
        """A parameter with all of these axes, after time if it has that."""
        part = as_tensor(value, f"{name} of StateSpace")
        full = tuple(self.sizes[axis] for axis in axes)
        written = tuple(self.sizes[axis] for axis in axes if axis == "m" or not self.scalar)
        timed = part.ndim == len(written) + 1 and name in _AXES
        if not part.ndim:
            whole = part * np.eye(full[0]) if axes in ("mm", "pp") else broadcast_to(part, full)
        elif part.shape[timed:] == written:
            whole = part.reshape(*part.shape[:timed], *full)
        else:
            raise ValueError(
                f"StateSpace has {self.sizes['m']} states, from design, and {self.sizes['p']} values a step, from "
                f"obs_cov. So {name} must have shape {written}{', or time before that' * (name in _AXES)}, "
                f"not {part.shape}."
                + " For a diagonal matrix, use np.diag."
                * (part.ndim == 1 < len(written))
            )
        if timed:  # Only its time axis lines up with the data.
            time = ((None,) * part.ndim + part.labelled_axes)[-part.ndim]
            whole = Tensor(whole.node, (time, *[None] * len(axes)))
        domain = Semidefinite() if name.endswith("cov") else real
        return self.parameter(name, whole if timed else Tensor(whole.node), domain, event_ndim=whole.ndim)

    def _stationary(self, word: str) -> tuple[Tensor, Tensor]:
        """The solutions of a = c + T a and P = T P T' + Q."""
        if word != "stationary":
            raise ValueError(f"StateSpace's initial_cov is a matrix, a number or 'stationary', not {word!r}.")
        m, names = self.sizes["m"], ("transition", "state_intercept", "state_cov")
        if m > MOST_STATIONARY or not self.varying.keys().isdisjoint(names):
            raise ValueError(
                f"A stationary StateSpace has up to {MOST_STATIONARY} states, and the same {', '.join(names)} at "
                "every step. Give initial_cov as a matrix."
            )
        transition, intercept, noise = (self.system[name] for name in names)
        sides = stack([noise.ravel(), np.eye(m).ravel()], -1)
        cov, test = (
            x.reshape(m, m) for x in linalg.solve(np.eye(m * m) - kron(transition, transition), sides).T
        )
        self.stable = linalg.factor_of(test)[-1, -1] > 0  # Lyapunov's criterion.
        return linalg.solve(np.eye(m) - transition, intercept), (cov + cov.T) / 2

    def check(self) -> None:
        super().check()
        if self.stable is not None and self.stable.node.constant and not self.stable:
            raise ValueError(
                "StateSpace's transition has an eigenvalue of size 1 or more, so it is not stationary."
            )

    def conditions(self) -> Iterator[Tensor]:
        yield from super().conditions()
        if self.stable is not None and not self.stable.node.constant:
            yield self.stable

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        for name in self.varying:
            yield name, (self.parameters[name].axes[0], *[None] * len(self.event_shape))

    @property
    def shape(self) -> Shape:
        return next((part.shape[:1] for part in self.varying.values()), ()) + self.event_shape

    def length(self, shape: Shape) -> int:
        steps = super().length(shape)
        for name, part in self.varying.items():
            # Several values a step with one number as obs_cov would pass for many short series.
            if len(part) != steps or (self.scalar and name == "design" and len(shape) > 1):
                raise ValueError(
                    f"StateSpace's {name} has a first axis of {len(part)} steps, but the series has shape {shape}."
                    + " For several values a step, give obs_cov as a matrix."
                    * (self.scalar and len(shape) > 1)
                )
        return steps

    def _by_time(self, y: Tensor) -> Tensor:
        """A series as (time, ..., value)."""
        self.length(y.shape)
        return moveaxis(y[..., None] if self.scalar else y, -2, 0)

    def _as_given(self, rows: Tensor) -> Tensor:
        y = moveaxis(rows, 0, -2)
        return y[..., 0] if self.scalar else y

    def _filter(self, rows: Tensor, present: Tensor | None, centred: bool = False) -> _Filtered:
        """If `centred`, the intercepts and the first mean count as zero."""

        def step(state: tuple[Tensor, Tensor], row: tuple[Any, ...]) -> tuple[Any, _Filtered]:
            (mean, cov), (y, seen, varying) = state, row
            now = self.system | varying | ({"obs_intercept": 0.0, "state_intercept": 0.0} if centred else {})
            design, noise, count = now["design"], now["obs_cov"], y.shape[-1]
            residual = y - now["obs_intercept"] - times(design, mean)
            if seen is not None:
                design, residual = fn.where(seen[..., None], design, 0.0), fn.where(seen, residual, 0.0)
                noise = fn.where(seen[..., None] & seen[..., None, :], noise, np.eye(count))
                count = seen.sum(-1)
            cross = cov @ transposed(design)
            factor = linalg.factor_of(design @ cross + noise)
            whitened = linalg.solve_lower(factor, residual)
            gain = linalg.solve_lower(factor[..., None, :, :], cross)
            density = (
                -(0.5 * fn.square(whitened) + fn.log(linalg.diagonal(factor))).sum(-1) - count * LOG_SQRT_2PI
            )
            move = now["transition"]
            spread = move @ (cov - gain @ transposed(gain)) @ transposed(move) + now["state_cov"]
            following = now["state_intercept"] + times(move, mean + times(gain, whitened))
            found = _Filtered(mean, cov, design, factor, residual, density)
            return (following, (spread + transposed(spread)) / 2), found

        series, m = rows.shape[1:-1], self.sizes["m"]
        mean = broadcast_to(0.0 if centred else self.initial_mean, (*series, m))
        # Series that have no gaps share their covariances.
        cov = self.initial_cov if present is None else broadcast_to(self.initial_cov, (*series, m, m))
        rows = rows if present is None else fn.where(present, rows, 0.0)
        result: _Filtered = scan(step, (mean, cov), (rows, present, self.varying))[1]
        return result

    def _smooth(self, filtered: _Filtered) -> tuple[Tensor, Tensor, Tensor]:
        """The states' means and covariances given all steps, and the u whose product with obs_cov is the mean noise."""

        def step(later: tuple[Tensor, Tensor], row: tuple[Any, ...]) -> tuple[Any, Any]:
            (score, information), ((mean, cov, design, factor, residual, _), varying) = later, row
            move = (self.system | varying)["transition"]
            score, information = times(transposed(move), score), transposed(move) @ information @ move
            u = linalg.solve_lower(factor, residual - times(design, times(cov, score)))
            u = linalg.solve_lower(factor, u, transpose=True)
            whitened = linalg.solve_lower(factor[..., None, :, :], transposed(design))
            own = whitened @ transposed(whitened)
            passed = np.eye(own.shape[-1]) - own @ cov
            score = score + times(transposed(design), u)
            information = own + passed @ information @ transposed(passed)
            return (score, information), (mean + times(cov, score), cov - cov @ information @ cov, u)

        last = np.zeros(filtered.mean.shape[1:]), np.zeros(filtered.cov.shape[1:])
        means, covs, u = scan(step, last, (filtered, self.varying), reverse=True)[1]
        return means, covs, u

    def step_log_densities(self, x: Tensor) -> Tensor:
        return self._densities(self._filter(self._by_time(x), None))

    def steps_with_gaps(self, x: Tensor) -> Tensor:
        return self._densities(self._filter(rows := self._by_time(x), rows == rows))

    def _densities(self, filtered: _Filtered) -> Tensor:
        """A step whose variance is not positive has no density."""
        return moveaxis(fn.where(filtered.log_density < np.inf, filtered.log_density, -np.inf), 0, -1)

    def term_with_gaps(self, x: Tensor) -> Tensor:
        """Each series' log-density, with its NaN values integrated out."""
        return self.guarded(self.steps_with_gaps(x).sum(-1))

    def _simulated(self, rng: Random, shape: Shape) -> tuple[Tensor, Tensor]:
        """States and observations, time first, where the observations have this shape."""

        def noise(cov: Tensor, stack: Shape) -> Tensor:
            return times(Semidefinite.root(cov), rng.normal((*stack, cov.shape[-1])))

        def step(state: Tensor, varying: dict[str, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            now = self.system | varying
            y = now["obs_intercept"] + times(now["design"], state) + noise(now["obs_cov"], shape[1:-1])
            mean = now["state_intercept"] + times(now["transition"], state)
            return mean + noise(now["state_cov"], shape[1:-1]), (state, y)

        first = self.initial_mean + noise(self.initial_cov, shape[1:-1])
        states, rows = scan(step, first, self.varying, length=shape[0])[1]
        return states, rows

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self._as_given(self._simulated(rng, self._by_time(broadcast_to(0.0, shape)).shape)[1])

    def _conditioned(self, rng: Random, y: Tensor) -> tuple[Tensor, Tensor]:
        """States and a whole series given what is present of y, both time last but one.

        Durbin and Koopman's simulation smoother (2002): a free draw, corrected by smoothing its misfit.
        """
        rows = self._by_time(y)
        states, free = self._simulated(rng, rows.shape)
        means, _, u = self._smooth(self._filter(rows - free, rows == rows, centred=True))
        means, u = moveaxis(means, 0, -2), moveaxis(u, 0, -2)
        moves = times(self.system["design"], means) + times(self.system["obs_cov"], u)
        return moveaxis(states, 0, -2) + means, moveaxis(free, 0, -2) + moves

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        whole = self._conditioned(rng, x)[1]
        return fn.where(x == x, x, whole[..., 0] if self.scalar else whole)

    def smoothed_states(self, y: Operand) -> Smoothed:
        """The `mean` and `cov` of the state at each step, given all of `y`, which may have masked gaps."""
        rows = self._by_time(self.with_gaps(y))
        means, covs, _ = self._smooth(self._filter(rows, rows == rows))
        return Smoothed(numbers_if_known(moveaxis(means, 0, -2)), numbers_if_known(moveaxis(covs, 0, -3)))

    def states(self, y: Operand) -> "GaussianStates":
        """The distribution of the path of states (..., time, state) given `y`. `ppl.predict` draws from it."""
        return GaussianStates(self, self.with_gaps(y))


class GaussianStates(Distribution):
    """The states of a `StateSpace` given a series. They have a density only if no covariance is singular."""

    def __init__(self, process: StateSpace, y: Tensor) -> None:
        self.process, self.y = process, y
        self.event_shape = (process.length(y.shape), process.sizes["m"])

    def components(self) -> list[Distribution]:
        return [self.process]

    def conditions(self) -> Iterator[Tensor]:
        return self.process.conditions()

    @property
    def batch_shape(self) -> Shape:
        return self.y.shape[: self.process.time_axis]

    def log_density(self, x: Tensor) -> Tensor:
        process, now = self.process, self.process.system
        means = now["state_intercept"] + times(now["transition"], x)
        following = concatenate([x[..., 1:, :], x[..., :1, :]], -2)  # The last move is not counted.
        moves = MvNormal(means, now["state_cov"]).term(following)[..., :-1].sum(-1)
        emission = MvNormal(now["obs_intercept"] + times(now["design"], x), now["obs_cov"])
        seen = emission.term_with_gaps(self.y[..., None] if process.scalar else self.y).sum(-1)
        first = MvNormal(process.initial_mean, process.initial_cov).term(x[..., 0, :])
        return first + moves + seen - process.term_with_gaps(self.y)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        y = broadcast_to(self.y, (*shape[:-2], *self.y.shape[self.process.time_axis :]))
        return self.process._conditioned(rng, y)[0]
