"""Dispersed starts for fields (Gelman and Rubin, 1992).

Chains that all start as noise can all stay in a metastable phase, and agree on it. So chains take turns to start
annealed and as noise. A hidden discrete field is first fitted to its data, with the variables that link it to them,
since those would be lost if they were fitted to noise. Only the start is chosen here, never the answer.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ppl.engine import plan
from ppl.engine.assignment import assign
from ppl.engine.chain import Chain
from ppl.engine.registry import builtin
from ppl.engine.sampler import Assigned
from ppl.engine.sweep import Sweep
from ppl.expressions.graph import ops
from ppl.expressions.graph.node import placeholder
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.space import Space, kind_of
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import in_threads
from ppl.native.random import generators

_POWER, _COUPLING = placeholder("/power"), placeholder("/coupling")
UNCOUPLED = 1e-3  # Not zero, which would lift hard constraints too.

# A schedule has a row for each iteration: the power of the whole density, and a further factor on its energies.
ANNEALING = np.array([(power, 1.0) for power in np.geomspace(0.5, 30, 32)])
_GRADUAL = [(10.0, UNCOUPLED)] * 8 + [(2.0, coupling) for coupling in np.linspace(0.1, 0.6, 40)]
FITS = [np.array(first + [(1.0, 1.0)] * 30) for first in (_GRADUAL, [(10.0, 0.3)] * 20) * 2]
"""At a high power each site takes its best label, as in k-means, which keeps the labels' parameters apart. Like
any fit of a mixture, this can merge two labels and leave one empty. So the best of several is taken, each from
its own random start: coupling the sites early suits a small class, and coupling them late a noisy one."""
SPLIT = np.array([(10.0, 0.3)] * 12 + [(1.0, 1.0)] * 30)
"""The best fit's rarest label may be as good as empty. So it is given half of each other label's sites in turn,
and fitted again, as in split-and-merge EM (Ueda et al., 2000)."""
MOST_SPLIT = 6  # With more labels, that takes too long.
MELTING = np.array([(1.0, UNCOUPLED)] * 2)
SETTLING = np.ones((32, 2))
TRIED_SITES = 8


def disperse(
    random_start: Callable[[], Replica], given: Collection[str], turn: int, seed: np.random.SeedSequence
) -> None:
    """Give a replica the start of chain number `turn`. `random_start` sets it to noise, but for what is `given`."""
    replica = random_start()
    model = replica.space.model
    fields = [name for name in model.latent_fields if name not in given]
    discrete = {name for name in fields if name in model.discrete_fields}
    children = [model.terms[name] for name in model.distributed] if discrete else []
    hidden = not discrete.isdisjoint(model.depends_on(children))
    starts = ("data", "noise", "annealed", "data") if hidden else ("annealed", "noise")
    start = starts[turn % len(starts)]

    def move(_: int, control: Control) -> None:
        mover = _Mover(replica, fields, _free_priors(replica.space, given) if hidden else [], seed, control)
        if hidden:
            mover.fit(random_start)
        if start == "annealed":
            mover.anneal()
        if start == "noise":
            mover.run(MELTING)
        if hidden and start != "data":
            mover.run(SETTLING)
        replica.copy_from(mover.replica)

    if fields and (hidden or start != "noise"):
        in_threads(move, 1)  # The caller's thread must stay free to hear Ctrl-C.


def set_best_constant(
    replica: Replica,
    names: Sequence[str],
    log_density: Callable[[], float],
    rng: np.random.Generator | None = None,
) -> float:
    """Give all sites of each field its best single value, and return the log-density there.

    A continuous field tries the values that some of its sites have. `rng` breaks ties between discrete values.
    """
    choices = {name: _constants(replica, name, rng) for name in names}
    for name, values in choices.items():
        replica[name][...] = values[0]
    highest = log_density()
    for name, (best, *others) in choices.items():
        for value in others:
            replica[name][...] = value
            if (found := log_density()) > highest:
                best, highest = value, found
        replica[name][...] = best
    return highest


def _constants(replica: Replica, name: str, rng: np.random.Generator | None) -> Array:
    if name in replica.space.levels:
        count = len(replica.space.levels[name])
        return np.arange(count) if rng is None else rng.permutation(count)
    field = replica.space.model.fields[name]
    sites = replica[name].reshape(
        field.n_sites, *replica[name].shape[len(field.copies + field.graph.shape) :]
    )
    return sites[:: -(-field.n_sites // TRIED_SITES)].copy()


def _free_priors(space: Space, given: Collection[str]) -> list[str]:
    """Those that a default sampler can move without changing a given value, or a field's normalising constant."""
    held = {
        *given,
        *space.model.fields,
        *(name for group in space.model.normalisers for name in group.latents),
    }
    movable = [name for name, prior in space.model.priors.items() if kind_of(prior) != "composition"]
    return [name for name in movable if held.isdisjoint(space.moved_by([name]))]


def _heated(space: Space) -> Density:
    terms = [
        ops.multiply(_POWER, ops.multiply(_COUPLING, term) if name in space.model.energies else term)
        for name, terms in space.terms.items()
        for term in terms
    ]
    return Density(space, terms, {_POWER: 1.0, _COUPLING: 1.0})


class _Mover:
    """A copy of a replica, whose density can be raised to a power, and its energies weakened."""

    def __init__(
        self,
        source: Replica,
        fields: Sequence[str],
        priors: Sequence[str],
        seed: np.random.SeedSequence,
        control: Control,
    ) -> None:
        space, (self._rng, self._stream) = source.space, generators(seed)
        self._fields, self._priors = fields, assign(space.model, None, priors)
        continuous = [name for name in fields if name not in space.levels]
        self._continuous = [block for name in continuous for block in assign(space.model, None, [name])]
        density = space.model.cached(("heated", space), functools.partial(_heated, space))
        self.replica = Replica(density, [name for names, _ in self._priors for name in names], control)
        self.replica.copy_from(source)
        self._log_density = source.density.total().bind(self.replica.arrays, control)

    def run(self, schedule: Array, others: Sequence[Assigned] = (), held: bool = False) -> None:
        """Move the fields, unless they are `held`, and any other blocks along a schedule."""

        def started(sampler: str) -> Sweep:
            discrete = [name for name in self._fields if name in self.replica.space.levels]
            blocks = (
                []
                if held
                else [*(Assigned((name,), builtin(sampler)) for name in discrete), *self._continuous]
            )
            return Sweep(self.replica, [*blocks, *others]).start(self._rng)

        try:
            sweep = started("gibbs")
        except ValueError:  # Single sites cannot keep a fixed total.
            sweep = started("field")
        cells = self.replica.arrays[_POWER], self.replica.arrays[_COUPLING]
        loads = [plan.load(cell).along(column.copy()) for cell, column in zip(cells, schedule.T)]
        Chain(sweep, self._stream).warm_up(len(schedule), plan.Plan(before=loads))

    def fit(self, random_start: Callable[[], Replica]) -> None:
        fits = []
        for schedule in FITS if self._priors else FITS[:1]:
            self.replica.copy_from(random_start())
            self.run(schedule, self._priors)
            fits.append((self._log_density(), self.replica.buffer.copy()))
        best = max(fits, key=lambda fit: fit[0])[1]
        for name in self._fields if self._priors else ():
            self.replica.buffer[:] = best
            for split in self._splits(name):
                self.replica.buffer[:] = best
                self.replica[name][...] = split
                if self._log_density() > -np.inf:
                    self.run(np.ones((15, 2)), self._priors, held=True)
                    self.run(SPLIT, self._priors)
                    fits.append((self._log_density(), self.replica.buffer.copy()))
        self.replica.buffer[:] = max(fits, key=lambda fit: fit[0])[1]

    def _splits(self, name: str) -> list[Array]:
        """The field with its rarest label removed and another split at random. Labels keep their order."""
        field, labels = self.replica[name], len(self.replica.space.levels.get(name, ()))
        if not 0 < labels <= MOST_SPLIT:
            return []
        rarest = np.bincount(field.ravel(), minlength=labels).argmin()
        rest = np.minimum(field - (field > rarest), labels - 2)
        half = self._rng.random(field.shape) < 0.5
        return [rest + ((rest > label) | (rest == label) & half) for label in range(labels - 1)]

    def anneal(self) -> None:
        """Cooling can end in a glass, so one value on all sites is taken instead where that is better."""
        self.run(ANNEALING)
        for name in self._fields:
            cooled, reached = self.replica[name].copy(), self._log_density()
            if not set_best_constant(self.replica, [name], self._log_density, self._rng) > reached:
                self.replica[name][...] = cooled
