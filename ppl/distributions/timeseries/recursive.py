"""A series that the user defines one step at a time, such as GARCH."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import Integers, Interval
from ppl.distributions.timeseries.series import Series
from ppl.distributions.whitening import padded
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.node import Node, Shape, substitute
from ppl.expressions.loops.bodies import Body, tracer
from ppl.expressions.loops.scan import Nested, filled, leaves, outline, scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.random import Random


class Recursive(Series):
    """A series whose next value has the distribution `law(state)`, and then makes the state `update(state, y)`.

    The state starts as `init`: an array, or a tuple or dict of them. Time is the first axis. With `xs`, both
    functions take its current row as a further argument. They are traced once, as in `ppl.scan`.
    """

    def __init__(
        self, law: Callable[..., Distribution], update: Callable[..., Nested], init: Nested, xs: Nested = None
    ) -> None:
        self.firsts, self.arrays = leaves(init, "init of Recursive"), leaves(xs, "xs of Recursive")
        if len({array.shape[:1] for array in self.arrays}) > 1 or not all(
            array.shape for array in self.arrays
        ):
            raise ValueError(
                f"Recursive's xs must have one length along the first axis, but have {outline(xs)}."
            )
        states = [tracer(first.shape) for first in self.firsts]
        rows = [tracer(array.shape[1:], array.dtype, bounds(array)) for array in self.arrays]
        state, row = filled(init, iter(states)), [] if xs is None else [filled(xs, iter(rows))]
        self.law = law(state, *row)
        if not isinstance(self.law, Distribution):
            raise TypeError(f"Recursive's law must return a distribution, not {self.law!r}.")
        support = self.support = self.law.support
        self.value = tracer(self.law.shape, "int" if support.discrete else "float", support.bounds())
        following = update(state, Tensor(self.value), *row)
        if outline(following) != outline(init):
            raise ValueError(
                f"Recursive's update returns shape {outline(following)}, but init has {outline(init)}."
            )
        self.tracers, self.followings = [*states, *rows, self.value], leaves(following, "state of Recursive")
        self.step_term = self.law.term(Tensor(self.value)).sum().node
        outside = Body.closing(self.tracers, [self.step_term, *self.followings])[1]
        for k, node in enumerate([*self.firsts, *self.arrays, *outside]):
            self.parameter(f"input {k}", Tensor(node), event_ndim=len(node.shape))
        self.event_shape = (*(self.arrays[0].shape[:1] if self.arrays else ()), *self.law.shape)
        self.time_axis = -1 - len(self.law.shape)
        if isinstance(support, Interval) and not all(bound.node.constant for _, bound in support.sides()):
            self.support = (Integers if support.discrete else Interval)(*support.bounds())

    def check(self) -> None:
        super().check()
        self.law.check()

    def _run(self, emit: Callable[[Callable[[Node], Tensor], Any], tuple[Tensor, Tensor]], xs: Any) -> Tensor:
        """Scan. `emit` gives a step's value and its output, from `xs` and a way to put the law in that step."""

        def step(state: tuple[Tensor, ...], x: Any) -> tuple[tuple[Tensor, ...], Tensor]:
            known = dict(zip(self.tracers, [leaf.node for leaf in (*state, *x[0])]))
            value, output = emit(lambda node: Tensor(substitute([node], known)[0]), x[1])
            results = substitute([*self.followings, output.node], {**known, self.value: value.node})
            return tuple(map(Tensor, results[:-1])), Tensor(results[-1])

        return as_tensor(scan(step, tuple(self.firsts), (tuple(self.arrays), xs))[1])

    def _require_one(self, shape: Shape) -> int:
        if len(shape) > self.event_ndim:
            raise ValueError(
                f"Recursive's law has shape {self.law.shape}, so the series needs that after its time axis, "
                f"but has shape {shape}. For several series, give the state an element for each."
            )
        return self.length(shape)

    def step_log_densities(self, x: Tensor) -> Tensor:
        self._require_one(x.shape)
        return self._run(lambda _, value: (value, Tensor(self.step_term)), x)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self._drawn(rng, broadcast_to(0, shape), as_tensor(np.zeros(self._require_one(shape), bool)))

    def continued(self, rng: Random, past: Tensor, shape: Shape) -> Tensor:
        whole, known = padded(past, shape, self.time_axis)
        return self._drawn(rng, whole, known.ravel())

    def _drawn(self, rng: Random, whole: Tensor, known: Tensor) -> Tensor:
        def emit(here: Callable[[Node], Tensor], x: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            value = fn.where(x[1], x[0], here(self.law.draw(rng, self.law.shape).node))
            return value, value + self.law.guarded(as_tensor(0), math.nan).sum()

        return self._run(emit, (whole, known))

    def __repr__(self) -> str:
        return f"Recursive({type(self.law).__name__})"
