"""One chain's spins and couplings, as the moves share them."""

import math
from typing import Any

import numpy as np

from ppl.plugin import Array, Workspace, inline, jit
from ppl.plugin.lowlevel import address, invoke, pointer, simd
from ppl.plugin.spins import DIRECT, MOST_TOTALS, SPARE, SpinDensity, SpinForm


class Remainder(Workspace):
    """Site i's elements are `elements[first[i]:first[i + 1]]`. Each `adds_to` a total, or is DIRECT."""

    first: Array
    elements: Array
    adds_to: Array
    current: Array
    trial: Array
    totals: Array
    trial_totals: Array
    outer: float = 0.0  # The terms in the totals.


class System(Workspace):
    """The fields that are not explained here are those of `SpinForm`."""

    density: SpinDensity
    rest: Remainder
    width: int
    is_unit: bool
    is_isotropic: bool
    first: Array
    others: Array
    order: Array
    colours: Array
    layers: Array
    scales: Array  # Those that made the coefficients, and room for new ones.
    coefficients: Array  # The next three arrays are its parts.
    couplings: Array
    linear: Array
    precisions: Array
    saved: Array  # The spins before a proposal.
    changes: Array  # For each site, what a proposal adds to the log-density.
    field: Array  # The local field at one site.


def _by_site(form: SpinForm) -> tuple[Array, Array]:
    sites = form.remainder.sites.tocsc()
    return sites.indptr.astype(np.int64), sites.indices.astype(np.uint32)


def system_of(density: SpinDensity) -> System:
    form, (first, elements) = density.form, density.shared(_by_site)
    coefficients, adds_to = np.zeros(form.layers.shape[1] + SPARE)[:-SPARE], form.remainder.totals
    couplings, linear, precisions = np.split(coefficients, [-form.spins.size - form.count, -form.count])
    rest = Remainder(
        first=first,
        elements=elements,
        adds_to=adds_to,
        current=np.zeros(len(adds_to)),
        trial=np.zeros(len(adds_to)),
        totals=np.zeros(MOST_TOTALS)[: adds_to.max(initial=DIRECT) + 1],
        trial_totals=np.zeros(MOST_TOTALS),
    )
    shared = ("width", "is_unit", "is_isotropic", "first", "others", "order", "colours", "layers")
    return System(
        **{name: getattr(form, name) for name in shared},
        density=density,
        rest=rest,
        scales=np.full((2, len(form.layers)), np.nan),
        coefficients=coefficients,
        couplings=couplings,
        linear=linear,
        precisions=precisions,
        saved=np.zeros(form.spins.size),
        changes=np.zeros(form.count),
        field=np.zeros(form.width + SPARE),
    )


@inline
def floats(array: Array) -> Array:
    """A pointer, which unlike an array is indexed with no test for a negative index."""
    start: Array = pointer(address(array), np.float64)
    return start


@inline
def dot(a: Array, i: int, b: Array, j: int, n: int) -> float:
    """Of the n numbers from `a[i]` and from `b[j]`."""
    total: float = a[i] * b[j]
    for k in range(1, n):
        total += a[i + k] * b[j + k]
    return total


@inline
def neighbourhood(system: System) -> Any:
    """What `local_field` reads, taken out of the record once for a whole loop."""
    graph = pointer(address(system.first), np.int64), pointer(address(system.others), np.uint32)
    return (*graph, floats(system.couplings), floats(system.linear), floats(system.density.spins))


@inline
def local_field(around: Any, isotropic: bool, i: int, n: int, field: Array) -> None:
    """Write b_i + the sum of J_ij s_j: the coefficient of site i's spin in the quadratic form."""
    first, others, couplings, linear, spins = around
    if not isotropic:
        for a in range(n):
            total = linear[i * n + a]
            for entry in range(first[i], first[i + 1]):
                total += dot(couplings, (entry * n + a) * n, spins, others[entry] * n, n)
            field[a] = total
        return
    for a in range(0, n, 4):  # Four components at a time. Those past the last are read, but never used.
        four = simd.load(address(linear) + 8 * (i * n + a), np.float64, 4)
        for entry in range(first[i], first[i + 1]):
            four += couplings[entry] * simd.load(address(spins) + 8 * (others[entry] * n + a), np.float64, 4)
        simd.store(address(field) + 8 * a, four)


@jit
def refresh(system: System) -> None:
    """Work the coefficients out again, if the temperature or another variable has changed them."""
    used, new, coefficients = system.scales[0], system.scales[1], system.coefficients
    invoke(system.density.write_scales, 0, new)
    same = True
    for layer in range(new.size):
        same &= used[layer] == new[layer]
    for layer in range(0 if same else new.size):
        scale, own = new[layer], system.layers[layer]
        used[layer] = scale
        for k in range(coefficients.size):
            coefficients[k] = (coefficients[k] if layer else 0.0) + (scale * own[k] if own[k] else 0.0)


@inline
def load(system: System, position: Array, n: int) -> None:
    spins, radii, raw, is_unit = (
        floats(system.density.spins),
        system.density.radii,
        floats(position),
        system.is_unit,
    )
    for i in range(radii.size):
        radii[i] = math.sqrt(dot(raw, i * n, raw, i * n, n)) if is_unit else 1.0
        inverse = 1 / radii[i]
        for a in range(n):
            spins[i * n + a] = raw[i * n + a] * inverse


@inline
def store(system: System, position: Array, n: int) -> None:
    spins, radii, raw = floats(system.density.spins), system.density.radii, floats(position)
    for i in range(radii.size):
        for a in range(n):
            raw[i * n + a] = spins[i * n + a] * radii[i]


@jit
def evaluate_remainder(system: System) -> None:
    """Set its current elements and totals from the spins."""
    rest, density = system.rest, system.density
    if density.write_elements:
        invoke(density.write_elements, 0, rest.current)
    if density.outer:
        rest.outer = outer_at(system, rest.current, rest.totals)


@jit
def outer_at(system: System, elements: Array, totals: Array) -> float:
    """Add these elements up into `totals`, and return the terms in those."""
    adds_to = system.rest.adds_to
    for k in range(totals.size):
        totals[k] = 0.0
    for element in range(elements.size):
        if adds_to[element] != DIRECT:
            totals[adds_to[element]] += elements[element]
    return invoke(system.density.outer, totals, 0)
