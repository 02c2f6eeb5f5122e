"""The loop bodies of the solver: an attempted step with its choice of length and method, and a step back.

Error control covers the state and also its sensitivity to one fixed perturbation of all parameters. That
device is ours. At an equilibrium the state alone allows steps of any length, while its derivatives still
move; and any one generic solution of the variational equation shows the time scales of all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node
from ppl.expressions.loops.bodies import Body, Unrolled, is_short, is_worth_unrolling, packed, part_of, tracer
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.ode.methods import DormandPrince, Method, Radau, Span, Step
from ppl.expressions.ode.switches import Switches
from ppl.expressions.ode.system import System, finite_or_zero

# A row of the tape, which holds one for each accepted step.
TIME = 0
STEP = 1  # The length of the step that led here.
OUTPUTS = 2  # How many output times are behind.
CROSSED = 3  # Whether that step crossed a switch.
STIFFNESS = 4  # A count of steps that stability limited. From STIFF on, the method is the implicit one.
NEXT_STEP = 5  # The length that error control asks for.
BRACKET = 6  # A time before which a switch is known to lie, or infinity.
VERDICT = 7  # Whether the last attempt was accepted (1), rejected (0) or hopeless (-1).
LATE = 8  # Whether half of the allowed attempts are spent. The loop writes it.
STATE = 9  # Then y, its sensitivity, the slopes of both, and each component's absolute tolerance.

FEEDBACK = (NEXT_STEP, BRACKET, VERDICT)
"""What a rejected attempt changes in the row that it started from."""

STIFF = 40
SMALL = 1e-9
"""The default absolute tolerance, for a component of size 1 or more."""
SMALLEST = 1e-100
"""That of a component which can grow back follows it down as far as this."""
SENSITIVITY_SLACK = 10.0
"""The sensitivity's tolerance over the state's. Its error estimate is that of the lower order, so this is safe."""
LARGEST_DEFECT = 1000.0
"""In units of rtol. At the foot of a steep ramp the true error of a step is many times its estimate."""
ROUNDING = 2.0**-46
"""The relative resolution of a time: 64 units in the last place."""


class Settings(NamedTuple):
    outputs: int
    rtol: float
    atol: float | None
    max_steps: int


def _absolute_tolerance(settings: Settings, y: Tensor, least: Tensor | float = SMALL**2) -> Tensor:
    """By default it is relative to each component that is below 1, but no lower than `least`."""
    if settings.atol is not None:
        return as_tensor(np.full(y.size, settings.atol))
    return fn.clip(SMALL * abs(y), least, SMALL)


def first_row(system: System, settings: Settings, t: Tensor, y: Tensor, v: Tensor, end: Tensor) -> Node:
    atol = fn.stop_gradient(_absolute_tolerance(settings, y))
    header = [t, as_tensor(np.zeros(4)), (end - t) / 100, as_tensor([np.inf, 1, 0])]
    slope, variation = map(fn.stop_gradient, system.slopes(t, y, v))
    return packed([part.node for part in (*header, y, v, slope, finite_or_zero(variation), atol)])


def _vectors(row: Tensor) -> list[Tensor]:
    return list(row[STATE:].reshape(5, -1))


def _body(inputs: Sequence[Node], fixed: Sequence[Node], results: Sequence[Tensor]) -> Body:
    """A body of these inputs and then the fixed ones, whose result is the given ones end to end."""
    parts = [result.node for result in results]
    if is_worth_unrolling(parts, inputs):
        graph = Unrolled(parts, inputs, {})
        parts = [
            x for part in parts for x in (graph.elements(part) if is_short(part) else [graph.whole(part)])
        ]
    return Body.closing([*inputs, *fixed], [packed(parts)])[0]


def attempt(slope: Body, settings: Settings, stiff: bool) -> Body:
    """From a row, the output times, the parameters and their directions to the next row."""
    system, method = System(slope), Radau() if stiff else DormandPrince()
    switches = Switches(system)
    row, times = Tensor(tracer((STATE + 5 * system.size,))), Tensor(tracer((settings.outputs,)))
    t, wish, (y, v, *slopes, tight) = row[TIME], row[NEXT_STEP], _vectors(row)
    target = Tensor(movement.take(times.node, row[OUTPUTS].node))
    resolution = ROUNDING * abs(t) + 1e-30 * wish
    crossing = fn.maximum(0.1 * settings.rtol * wish, 4 * resolution)  # The longest step across a switch.

    # Two equal steps to an output time are rejected less often than a long one and a short one.
    halved = fn.where((wish < target - t) & (target - t < 2 * wish), 0.5 * (target - t), wish)
    h = _length(switches, row, halved, resolution, crossing)
    arrives = target - t <= h
    h = fn.where(arrives, target - t, h)
    span = Span(t, h, fn.where(arrives, target, t + h))
    step = method.step(system, span, [y, v], slopes)
    # A tolerance below SMALL must not fail a solve: no step can meet it where a component of zero crosses an unseen
    # jump, or holds nothing but rounding error.
    atol = settings.atol or fn.where((h > 4 * resolution) & (row[LATE] == 0), tight, SMALL)
    error = _error(settings.rtol, atol, span, [y, v], step)

    crossed = switches.crossed(t, y, span.end, step.values[0]) & (error < np.inf)
    # A state that rests on a threshold crosses it by rounding alone, at no time that could be found.
    rests = fn.square((step.values[0] - y) / (atol + settings.rtol * abs(y))).sum() < 1e-4
    overshot = crossed & (h > crossing) & ~rests
    # An empty step is always good. So is the shortest one across a switch, whose error cannot be made smaller.
    good = ~overshot & ((error <= 1) | (target == t) | (crossed & (h <= 4 * resolution)))
    # The squared error grows as h^10. This Pade approximant of root^-0.8 also limits the change, to 1/9 and 9.
    root = fn.sqrt(fn.sqrt(fn.sqrt(fn.where(error < 1e12, error, 1e12))))
    proposed = 0.9 * h * (root + 9) / (9 * root + 1)
    # A step that was cut very short says little about the next one.
    following = fn.where(overshot | (good & (h < 0.25 * wish) & (proposed < wish)), wish, proposed)
    bracket = as_tensor(np.inf)
    if switches.branches:
        passed = good & (crossed | (span.end >= row[BRACKET]))
        bracket = fn.where(overshot, span.end, fn.where(passed, np.inf, row[BRACKET]))
    hopeless = ~(h >= 0) | (~good & (t + following == t))

    if stiff:
        stiffness = fn.where(fn.square(following) * step.fastest_rate < 0.25, 0, STIFF)
    else:
        # An implicit step costs as much as many explicit ones, and more so in a large system.
        break_even = min(300 + 10 * system.size**2, settings.max_steps / 10)
        limited = (fn.square(h) * step.fastest_rate > 1) & (times[-1] - t > break_even * h)
        stiffness = fn.where(limited, row[STIFFNESS] + 1, fn.maximum(row[STIFFNESS] - 1, 0))

    verdict = fn.where(hopeless, -1.0, fn.where(good, 1.0, 0.0))
    header = [span.end, h, row[OUTPUTS] + arrives, crossed, stiffness, following, bracket, verdict]
    header.append(as_tensor(0.0))  # LATE
    # A sensitivity that overflows, as in a chaotic system, starts again from zero.
    vectors = [x for state, moved in (step.values, step.slopes) for x in (state, finite_or_zero(moved))]
    least = fn.where(system.regrowing, SMALLEST, tight) if system.regrowing.any() else tight
    vectors.append(_absolute_tolerance(settings, step.values[0], least))
    return _body([row.node, times.node], [*system.parameters, *system.directions], [*header, *vectors])


def _length(switches: Switches, row: Tensor, h: Tensor, resolution: Tensor, crossing: Tensor) -> Tensor:
    """The step h, cut short to end just before the next switch, or just after it."""
    t, y = row[TIME], _vectors(row)[0]
    if not (landmark := switches.time_to_next("landmark", t, y, resolution)).node.constant:
        h = fn.minimum(h, landmark)
    if not switches.branches:
        return h

    def aimed(wait: Tensor, share: float) -> Tensor:
        short_of_it = share * wait - resolution
        return fn.where(wait > 2 * resolution, short_of_it, fn.maximum(2 * wait, resolution))

    h = fn.minimum(h, aimed(switches.time_to_next("timed", t, y, 0.0), 1 - ROUNDING))
    # A switch that an attempt has overshot is found by Newton's method, safeguarded by bisection.
    gap, wait = row[BRACKET] - t, switches.time_to_next("any", t, y, -resolution)
    newton = fn.where(2 * wait <= crossing, fn.maximum(2 * wait, resolution), 0.99 * wait)
    stalled = (row[STEP] <= crossing) & (2 * wait <= crossing) & (row[CROSSED] == 0) & (row[STEP] > 0)
    whole = (gap <= crossing) | ((wait >= gap) & (row[VERDICT] > 0))
    search = fn.where((wait < gap) & ~stalled, newton, fn.where(whole, gap, gap / 2))
    return fn.where(gap < np.inf, fn.minimum(h, search), h)


def _error(rtol: float, atol: Tensor | float, span: Span, starts: list[Tensor], step: Step) -> Tensor:
    """The squared error over its tolerance: a sum, not a mean, so that a quiet part cannot hide an error."""
    state, sensitivity = (
        fn.square(error * (1 / (atol + rtol * fn.maximum(abs(start), abs(end))))).sum()
        for start, end, error in zip(starts, step.values, step.errors)
    )
    # A sensitivity that is singular, as where a square root reaches zero, must not stop the solution.
    counts = (sensitivity < np.inf) & (span.length > 1e-10 * abs(span.start))
    return state + fn.where(counts, sensitivity * SENSITIVITY_SLACK**-2, 0.0)


def step_back(slope: Body, settings: Settings, stiff: bool) -> Body:
    """The adjoints of the state and the parameters, end to end, before an accepted step.

    Its inputs are those adjoints after it, the rows before and after, the solution's adjoint and the parameters.
    """
    system = System(slope)
    method: Method = Radau() if stiff else DormandPrince()
    n, row = system.size, (STATE + 5 * system.size,)
    inputs = [tracer((n + sum(x.size for x in system.parameters),)), tracer(row), tracer(row)]
    inputs.append(tracer((settings.outputs, n)))
    totals, old, new, seeds = map(Tensor, inputs)
    direct = Tensor(movement.take(seeds.node, (old[OUTPUTS] * n + np.arange(n)).node))
    seed = totals[:n] + fn.where(new[OUTPUTS] > old[OUTPUTS], direct, 0.0)
    (y, _, before, _, atol), (state, _, after, _, _) = _vectors(old), _vectors(new)
    span = Span(old[TIME], new[STEP], new[TIME])
    by_time, *parts = method.adjoint(system, span, y, seed)
    defect = (seed * after - parts[0] * before).sum() - by_time
    parts[0] += _phase_correction(settings.rtol, atol, span, y, before, parts[0], defect)

    # A switch that comes later leaves the state longer on the slope before it, and shorter on the one after.
    delay = (seed * (before - after)).sum()
    if jumps := Switches(system).crossing_adjoint(span, y, state, seed, delay):
        parts = [part + fn.where(new[CROSSED], jump, 0.0) for part, jump in zip(parts, jumps)]
    start = n
    for k, term in enumerate(parts[1:], 1):
        parts[k] = Tensor(part_of(totals.node, start, term.shape)) + term
        start += term.size
    return _body(inputs, system.parameters, parts)


def _phase_correction(
    rtol: float, atol: Tensor, span: Span, y: Tensor, slope: Tensor, adjoint: Tensor, defect: Tensor
) -> Tensor:
    """What to add to the adjoint so that a step carries a pure shift in time without error. This is ours.

    Where a parameter moves a sharp transition, the sensitivity swells along the slope and then shrinks again, and
    errors relative to its peak would swamp what is left. The exact adjoint of a shift is the same on both sides of
    a step, and `defect` is by how much it is not. It is removed only where it is small, and where the state moves
    by far more than its tolerance, so that its slope is more than noise.
    """
    weights = slope / fn.square(atol + rtol * abs(y))
    norm = (weights * slope).sum()
    small = abs(defect) < LARGEST_DEFECT * rtol * abs(adjoint * slope).sum()
    return fn.where(small & (fn.square(span.length) * norm > 1e6), defect / norm * weights, 0.0)
