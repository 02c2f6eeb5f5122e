"""Moves of one spin at a time, colour by colour: Metropolis steps, and over-relaxation.

All sites of a colour make their proposals, the remainder is evaluated once, and then each is accepted or not.
"""

import math

import numpy as np

from ppl.plugin import Array, Stream, inline, jit, normal, random_bits
from ppl.plugin.lowlevel import address, invoke, pointer
from ppl.plugin.spins import DIRECT
from ppl.samplers.discrete.acceptance import BOND, accepts
from ppl.samplers.spins.system import System, dot, floats, local_field, neighbourhood

TARGET_ACCEPT = 0.4
WIDEST_TURN = 20.0
"""With a step this wide, a direction's proposal is as good as uniform."""


@inline
def reflect(system: System, colour: int, n: int) -> None:
    """Over-relaxation (Adler, 1981; Creutz, 1987): mirror each spin so that the quadratic form keeps its value.

    A direction is mirrored in its local field, and any other spin in its conditional mean. Neither depends on the
    spin itself, so the move is its own inverse, and preserves volume.
    """
    around, isotropic, is_unit = neighbourhood(system), system.is_isotropic, system.is_unit
    spins, field, precisions = around[-1], floats(system.field), floats(system.precisions)
    order = pointer(address(system.order), np.uint32)
    for place in range(system.colours[colour], system.colours[colour + 1]):
        i = order[place]
        local_field(around, isotropic, i, n, field)
        divisor = dot(field, 0, field, 0, n) if is_unit else precisions[i]
        if divisor > 1e-100:
            factor = (2 * dot(field, 0, spins, i * n, n) if is_unit else 2.0) / divisor
            for a in range(n):
                spins[i * n + a] = factor * field[a] - spins[i * n + a]


@inline
def displace(system: System, colour: int, n: int, steps: Array, rng: Stream) -> None:
    """Propose a Gaussian step for each spin, in units of its spread under the quadratic form, and note its change.

    Where that form is all there is and makes the spin Gaussian, this is the heat bath.
    """
    around, isotropic, is_unit = neighbourhood(system), system.is_isotropic, system.is_unit
    spins, field, precisions = around[-1], floats(system.field), floats(system.precisions)
    order, changes, has_rest = (
        pointer(address(system.order), np.uint32),
        floats(system.changes),
        system.rest.current.size,
    )
    for place in range(system.colours[colour], system.colours[colour + 1]):
        i = order[place]
        local_field(around, isotropic, i, n, field)
        precision = 0.0 if is_unit else precisions[i]
        if precision > 0 and not has_rest:
            for a in range(n):
                spins[i * n + a] = field[a] / precision + normal(rng) / math.sqrt(precision)
            changes[i] = math.inf
            continue
        before = dot(field, 0, spins, i * n, n) - precision / 2 * dot(spins, i * n, spins, i * n, n)
        stiffness = (
            math.sqrt(1 + dot(field, 0, field, 0, n)) if is_unit else precision if precision > 0 else 1.0
        )
        width = floats(steps)[i] / math.sqrt(stiffness)
        for a in range(n):
            spins[i * n + a] += width * normal(rng)
        square = dot(spins, i * n, spins, i * n, n)
        inverse = 1 / math.sqrt(square) if is_unit else 1.0
        for a in range(n):
            spins[i * n + a] *= inverse
        changes[i] = dot(field, 0, spins, i * n, n) - precision / 2 * square - before


@inline
def save(system: System, colour: int, n: int) -> None:
    """Remember the spins of one colour, and clear their changes."""
    spins, saved, changes = floats(system.density.spins), floats(system.saved), floats(system.changes)
    order = pointer(address(system.order), np.uint32)
    for place in range(system.colours[colour], system.colours[colour + 1]):
        i = order[place]
        changes[i] = 0.0
        for a in range(n):
            saved[i * n + a] = spins[i * n + a]


@inline
def decide(system: System, colour: int, n: int, steps: Array, learning_rate: float, rng: Stream) -> None:
    """Accept each proposal of a colour, or restore its spin. A `learning_rate` makes a Robbins-Monro step."""
    spins, saved, changes = floats(system.density.spins), floats(system.saved), floats(system.changes)
    order, rest, density = pointer(address(system.order), np.uint32), system.rest, system.density
    first, elements = pointer(address(rest.first), np.int64), pointer(address(rest.elements), np.uint32)
    current, trial, has_rest, has_totals = (
        floats(rest.current),
        floats(rest.trial),
        rest.current.size,
        density.outer,
    )
    if has_rest:
        invoke(density.write_elements, 0, rest.trial)
    start, noise = system.colours[colour], np.uint64(0)
    for place in range(start, system.colours[colour + 1]):
        i = order[place]
        noise = noise >> np.uint64(8) if (place - start) & 7 else random_bits(rng)
        change, byte = changes[i], int(np.uint8(noise))
        if has_totals:
            accepted = _accepts_with_totals(system, i, byte, rng)
        else:
            for entry in range(first[i], first[i + 1] if has_rest else 0):
                change += trial[elements[entry]] - current[elements[entry]]
            accepted = _accepts(change, byte, rng)
        for entry in range(first[i], first[i + 1] if has_rest else 0):
            current[elements[entry]] = (trial if accepted else current)[elements[entry]]
        source = spins if accepted else saved
        for a in range(n):
            spins[i * n + a] = source[i * n + a]
        if learning_rate:
            step = steps[i] * (1 + learning_rate * (accepted - TARGET_ACCEPT))
            steps[i] = min(step, WIDEST_TURN if system.is_unit else 1e100)


@inline
def _accepts(change: float, byte: int, rng: Stream) -> bool:
    """True with probability min(1, exp(change)): unless a bond of that cost forms. False for NaN."""
    return (change == change) & (not accepts(BOND, -change, byte, rng))


@jit
def _accepts_with_totals(system: System, i: int, byte: int, rng: Stream) -> bool:
    """Totals tie all sites together, so each proposal meets them as the earlier ones have left them."""
    rest, change = system.rest, system.changes[i]
    for k in range(rest.totals.size):
        rest.trial_totals[k] = rest.totals[k]
    for entry in range(rest.first[i], rest.first[i + 1]):
        element = rest.elements[entry]
        difference = rest.trial[element] - rest.current[element]
        if rest.adds_to[element] == DIRECT:
            change += difference
        else:
            rest.trial_totals[rest.adds_to[element]] += difference
    outer = invoke(system.density.outer, rest.trial_totals, 0)
    if not _accepts(change + outer - rest.outer, byte, rng):
        return False
    rest.outer = outer
    for k in range(rest.totals.size):
        rest.totals[k] = rest.trial_totals[k]
    return True
