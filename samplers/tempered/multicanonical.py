"""Multicanonical sampling (Berg and Neuhaus, Phys. Rev. Lett. 68, 9, 1992).

A walker moves under weights that make all energies of a range about equally likely. A second replica has the model's
own density and gives the chain's draws. The two swap their values by the Metropolis rule, as in parallel tempering,
so those draws are exact whatever the weights are.
"""

import bisect
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Copies, Kernel, Record, SamplerSpec, Stream, Target, inline
from ppl.plugin.lowlevel import invoke, new_stream
from ppl.plugin.tempering import Companions, Model, PathSampler, Replica, Rung, swap_points, varied_energy
from ppl.samplers.settings import require_betas, require_count
from ppl.samplers.tempered.batches import next_iteration, standard_error
from ppl.samplers.tempered.flattening import (
    NEARLY_ZERO,
    Histogram,
    Weights,
    count,
    flatten,
    log_weight,
    spectrum_of,
    survey,
)
from ppl.samplers.tempered.ladder import (
    COOLING,
    FEWEST_TRIPS,
    PARAMETER_BYTES,
    SITE_BYTES,
    UNSEEN,
    WARMING,
)

WINDOW = 25
"""Iterations of warm-up between corrections of the weights."""
TRIP_ITERATIONS = 40
"""Warm-up gives an iteration enough sweeps for a round trip to take at most about this many."""
MOST_SWEEPS, MOST_UPDATES = 2048, 2**21
"""Limits to that, in sweeps and in updates of single values."""


class MulticanonicalState(Record):
    position: Array
    home: Rung
    walker: Rung
    beta: float
    to_chain: Copies
    from_chain: Copies
    surveyed: Array
    weights: Weights
    histogram: Histogram
    discrete: bool = False
    ends: Array
    """The energies between which a round trip goes."""
    directions: Array
    """Of the walker's values on their round trip, and of the home replica's."""
    sweeps: int = 1
    iterations: int = 0
    crossings: int = 0
    """Journeys from one end to the other, in those iterations."""
    swapped: bool = True
    log_weight: float = 0.0
    diverging: bool = False
    trips: int = 0


@dataclass(frozen=True)
class Multicanonical(PathSampler):
    """Flat-histogram sampling of one energy, which crosses first-order transitions and gives the density of states.

    The histogram is flat over the energies that are typical of the `betas`, a range (low, high) that is widened to
    hold the energy's own beta. By default it starts at 0. `energy` names that energy if there are several.
    `sampler` moves the values, and is anything that `ppl.sample` takes. An iteration has `sweeps` of its steps: by
    default, enough for a round trip in about 40 iterations.
    """

    sampler: SamplerSpec = None
    betas: Sequence[float] | Array | None = None
    energy: str | None = None
    sweeps: int | None = None

    stats = {"diverging": bool, "log_weight": float, "trips": int}
    carries = frozenset({"walker"})

    def __post_init__(self) -> None:
        if self.betas is not None:
            require_betas(self, 4096)
        if self.sweeps is not None:
            require_count(self, "sweeps")

    def bytes_per_element(self, is_field: bool) -> int:
        return 2 * (SITE_BYTES if is_field else PARAMETER_BYTES)

    def companions(self, model: Model) -> Companions:
        return Companions("multicanonical", {}, varied_energy(model, self.energy, "Multicanonical")[0])

    def companion_replicas(self, target: Target, state: MulticanonicalState) -> list[Replica]:
        return [state.walker.replica]

    def _range(self, own: float) -> tuple[float, float]:
        betas = [own, *([0.0] if self.betas is None else self.betas)]
        if min(betas) == max(betas):
            raise ValueError(
                f"Multicanonical needs a range of betas, but has only {own:g}. Give one, as in betas=(0, 1)."
            )
        return min(betas), max(betas)

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> MulticanonicalState:
        home = self.rung(target)
        scout, beta = Rung(home.path, home.assigned, target.control), home.path.own_beta
        walker, grid, lines = home.piecewise()
        for rung in (home, scout, walker):
            rung.start(target.replica, rng)
        stream = new_stream(np.random.SeedSequence(rng.integers(2**63, size=4)))
        pairs, empty = [(target.replica[name], home.replica[name]) for name in target.names], np.zeros(0)
        state = MulticanonicalState(
            position=position,
            home=home,
            walker=walker,
            beta=beta,
            to_chain=Copies(pairs),
            from_chain=Copies((inner, outer) for outer, inner in pairs),
            surveyed=survey(scout, stream, *self._range(beta)),
            weights=Weights(grid=grid, lines=lines, knots=empty, slopes=empty, evidence=empty),
            histogram=Histogram(empty),
            ends=np.zeros(2),
            directions=np.full(2, UNSEEN),
        )
        self._lay_out([state])
        return state

    def _lay_out(self, states: Sequence[MulticanonicalState]) -> None:
        """Give the chains their first weights and their bins, from all their surveys."""
        low, high = self._range(states[0].beta)
        found = spectrum_of(np.concatenate([state.surveyed for state in states]), low, high)
        # At best the energy diffuses by its canonical spread in a sweep.
        trip = 2 * ((found.ends[1] - found.ends[0]) / found.spread) ** 2
        for state in states:
            state.weights.place(found.knots, np.array([high, *found.slopes, low or NEARLY_ZERO]))
            state.weights.evidence = np.ones(len(found.slopes))
            state.histogram, state.discrete, state.ends[:] = Histogram(found.bins), found.discrete, found.ends
            state.sweeps = self._limited(state, trip / TRIP_ITERATIONS)

    def _limited(self, state: MulticanonicalState, sweeps: float) -> int:
        size = state.home.replica.codes.size + state.home.replica.reals.size
        return self.sweeps or max(1, int(min(sweeps, MOST_SWEEPS, MOST_UPDATES / size)))

    def kernel(self, target: Target, state: MulticanonicalState) -> Kernel:
        return walk

    def warmup(self, target: Target) -> int:
        return 1000

    def windows(self, target: Target, length: int) -> list[int]:
        return sorted({*range(0, length, WINDOW), *self.rung(target).sweep.windows(length)})

    def adapt(
        self, targets: Sequence[Target], states: Sequence[MulticanonicalState], done: int, length: int
    ) -> None:
        plugin.adapt([state.home.sweep for state in states], done, length)
        plugin.adapt([state.walker.sweep for state in states], done, length)
        if done == 0 and not states[0].weights.evidence.max() > 1:
            self._lay_out(states)
        elif done % WINDOW == 0 or done == length:
            flatten([state.weights for state in states], [state.histogram for state in states])
            self._pace(states)
            for state in states:
                state.histogram = Histogram(state.histogram.centres)
        for state in states:
            state.swapped = True  # The walker's density has changed.
            if done == length:
                state.iterations = state.crossings = state.trips = 0

    def _pace(self, states: Sequence[MulticanonicalState]) -> None:
        """Change the number of sweeps once the last has had time for a few round trips."""
        wanted = 2 * sum(state.iterations for state in states) / TRIP_ITERATIONS
        crossings = sum(state.crossings for state in states)
        factor = (4, 2, 1, 0.5)[bisect.bisect([wanted / 4, wanted, 4 * wanted], crossings)]
        for state in states if wanted >= 6 and factor != 1 else ():
            state.sweeps, state.iterations, state.crossings = (
                self._limited(state, state.sweeps * factor),
                0,
                0,
            )

    def report(self, targets: Sequence[Target], states: Sequence[MulticanonicalState]) -> dict[str, Any]:
        if not states[0].histogram.sums.iterations:
            return {}
        trips, (low, high) = sum(state.crossings for state in states) // 2, states[0].ends
        if trips < FEWEST_TRIPS:
            warnings.warn(
                f"Multicanonical made only {trips} round trips between the energies {low:.6g} and {high:.6g}, so "
                "neither the weights of the phases nor the density of states can be trusted. Take more draws, "
                "a longer warmup=, more sweeps=, or a narrower range of betas=.",
                SamplingWarning,
                stacklevel=2,
            )
        found = {"round_trips": trips, "round_trip_energies": [low, high], "sweeps": states[0].sweeps}
        with (
            warnings.catch_warnings()
        ):  # What the wrapped sampler says of its own mixing does not apply here.
            warnings.simplefilter("ignore", SamplingWarning)
            inner = plugin.reports([state.walker.sweep for state in states])
        if paths := [report["path"] for report in inner if "path" in report]:
            found["path"] = "; ".join(paths)
        least, most = self._range(states[0].beta)
        return found | _density_of_states(
            states, trips, _log_states(states[0].home) if least <= 0 <= most else None
        )


def _log_states(home: Rung) -> float | None:
    """Log Z at beta = 0, unless it is unknown or counts states whose energy is infinite, which no walker visits."""
    if home.path.log_z_at_zero is None:
        return None
    log_ratios = Rung(home.path, home.assigned).draw(new_stream(np.random.SeedSequence(0)), 2000)
    return home.path.log_z_at_zero if np.isfinite(log_ratios).all() else None


def _density_of_states(
    states: Sequence[MulticanonicalState], trips: int, zero: float | None
) -> dict[str, Any]:
    """Its group of the result, and log Z if its value at beta = 0 is known. If not, the model's Z is set to 1."""
    import xarray

    path, histograms = states[0].home.path, [state.histogram for state in states]
    logs = np.concatenate([histogram.sums.used for histogram in histograms])
    # Batches are joined until each holds a few round trips, and so is nearly independent of the next.
    parts = np.array_split(logs, min(len(logs), max(4, len(states), trips // 3)))
    logs = np.array([np.logaddexp.reduce(part) for part in parts])
    visits, offsets = (np.sum([own[key] for own in histograms], 0) for key in ("visits", "offsets"))
    seen = 1 + np.flatnonzero(visits[1:-1])
    norm = logs[:, -1] if zero is None else np.logaddexp.reduce(logs[:, :-1], 1) - zero
    sums = np.column_stack([logs[:, seen], logs[:, -1], norm])
    totals = np.logaddexp.reduce(sums)
    shares = np.exp(sums - totals)
    values, errors = totals[:-1] - totals[-1], standard_error(shares[:, :-1] - shares[:, -1:])
    centres = histograms[0].centres
    width = centres[1] - centres[0]
    energies = centres[seen] + offsets[seen] / visits[seen] * states[0].discrete
    # A few batches can agree by chance, so no bin claims less error than independent visits would have.
    floor = np.sqrt(1 / visits[seen] - 1 / visits.sum())
    columns = {
        "log_g": values[:-1],
        "log_g_error": np.maximum(errors[:-1], floor),
        "visits": visits[seen].astype(int),
    }
    table = xarray.Dataset(
        {name: ("energy", column) for name, column in columns.items()},
        {"energy": np.round(energies, 8 - math.floor(math.log10(width)))},
        {"bin_width": width, "discrete": int(states[0].discrete), "absolute": int(zero is not None)},
    )
    constants = {} if zero is None else path.constants(float(values[-1]), float(errors[-1]))
    return {"density_of_states": table, **constants}


@inline
def _follow_trip(state: MulticanonicalState, energy: float) -> None:
    before = state.directions[0]
    now = WARMING if energy <= state.ends[0] else COOLING if energy >= state.ends[1] else before
    state.crossings += before != UNSEEN and now != before
    state.directions[0], state.trips = now, state.crossings // 2


def walk(state: MulticanonicalState, target: Target, rng: Stream) -> int:
    walker, home, weights, energy = state.walker, state.home, state.weights, 0.0
    if target.changed:
        plugin.copy_all(state.from_chain)
    batch = next_iteration(state.histogram.sums)
    for sweep in range(state.sweeps):
        if plugin.stopped(target):
            return OK
        if plugin.advance(walker.sweep, rng, target.tune, state.swapped and sweep == 0) != OK:
            return 0
        energy = -invoke(walker.log_ratio, 0, 0)
        count(state.histogram, batch, energy, log_weight(weights, energy), state.beta)
        _follow_trip(state, energy)
    if plugin.advance(home.sweep, rng, target.tune, state.swapped or target.changed) != OK:
        return 0
    other = -invoke(home.log_ratio, 0, 0)
    change = log_weight(weights, other) - log_weight(weights, energy) - state.beta * (energy - other)
    state.swapped = plugin.metropolis(change, rng)[0]
    if state.swapped:
        swap_points(walker, home)
        state.directions[0], state.directions[1] = state.directions[1], state.directions[0]
    state.log_weight = log_weight(weights, other if state.swapped else energy)
    state.diverging = plugin.diverged(home.sweep) or plugin.diverged(walker.sweep)
    state.iterations += 1
    plugin.copy_all(state.to_chain)
    return OK
