"""A path of densities from a reference, which is normalised and easy to draw from, to the model's own.

The log-ratio is the model's log-density less the reference's: with the prior as the reference, it is the
log-likelihood, with any energies and factors. Along the path the log-density is `reference + weight(log_ratio)`.
Tempering's weight is `beta * log_ratio`, for an inverse temperature beta. An `EnergyPath` varies the weight of one
energy alone.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ppl.compiler.program import Program
from ppl.distributions import StudentT
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, placeholder, value_of
from ppl.expressions.numpy_api.tensor import Tensor, as_node
from ppl.expressions.random import Random
from ppl.lowering.copies import by_copy, count_copies
from ppl.lowering.density import Density, draw_program
from ppl.lowering.space import Space, kind_of
from ppl.modeling.joint import Model
from ppl.modeling.variables import Prior

BETA = placeholder("/beta")
SEGMENTS = 128
GRID, LINES = placeholder("/grid", (2,)), placeholder("/lines", (2, SEGMENTS + 2))
WIDE, WIDE_IN_LOGS = 30.0, 3.0
"""A fitted reference starts this wide, so that it reaches distant modes: as a number, or on a log scale."""


def path_of(space: Space, fit_all: bool = False) -> "Path":
    return space.model.cached(("path", space, fit_all), lambda: Path(space, fit_all))


def energy_path_of(space: Space, energy: str) -> "EnergyPath":
    return space.model.cached(("energy path", space, energy), lambda: EnergyPath(space, energy))


def varied_energy(model: Model, name: str | None, sampler: str) -> tuple[str, float]:
    """The name and the beta of the energy that a sampler is to vary: the one named, or else the only one."""
    if not model.energies:
        raise ValueError(f"{sampler} varies the beta of a ppl.energy, but the model has none.")
    if name is None and len(model.energies) > 1:
        names = list(model.energies)
        raise ValueError(
            f"{sampler} varies one energy, but the model has {names}. Name it, as in energy={names[0]!r}, or "
            "add them up in one ppl.energy."
        )
    name = next(iter(model.energies)) if name is None else model.lookup(name, model.energies, "energy").name
    beta = model.energies[name].beta
    if not beta.constant:
        raise ValueError(
            f"{sampler} needs the beta of {name!r} to be a number, but it depends on a variable."
        )
    return name, float(value_of(beta))


class Path:
    """The reference is uniform on each field, and is each other variable's prior where that has draws.

    The rest, or with `fit_all` every continuous variable, are `fitted`: they get a Student t on the
    unconstrained scale, whose location and scale are parameters that a sampler may set.
    """

    own_beta = 1.0
    """Where the path meets the model."""
    log_z_at_zero: float | None = 0.0
    """Log Z at beta = 0. None if that is unknown, in which case there are no independent draws there either."""

    def __init__(self, space: Space, fit_all: bool) -> None:
        self.space, model = space, space.model
        self.fitted: dict[str, tuple[Node, Node]] = {}
        self._parameters: dict[Node, Any] = {}
        self._draws: dict[str, Node] = {}
        self._reference: list[Node] = []
        self._log_ratio: dict[str, list[Node]] = {}
        for name, variable in model.variables.items():
            own = space.terms.get(name, [])
            if name in space.levels:
                log_states = variable.node.size * math.log(len(space.levels[name]))
                self._log_ratio[name] = [const(log_states)]
            elif name not in model.priors:
                self._log_ratio[name] = own
            elif self._is_own_reference(model.priors[name], fit_all):
                self._reference += own
            else:
                self._reference.append(student := self._fit(name))
                self._log_ratio[name] = [*own, ops.negative(student)]
        self._ratio_terms = [term for terms in self._log_ratio.values() for term in terms]

    def _is_own_reference(self, prior: Prior, fit_all: bool) -> bool:
        can_fit = kind_of(prior) == "continuous"
        try:
            if not (fit_all and can_fit):
                self._draws[prior.name] = self.space.prior_draw(prior.name)
        except ValueError as error:
            if not can_fit:
                raise ValueError(f"There is no reference to start {prior.name!r} from. {error}") from None
        return prior.name in self._draws

    def _fit(self, name: str) -> Node:
        """Give a variable a Student t as its reference, and return that log-density."""
        space, raw = self.space, self.space.raw[name]
        location, scale = (placeholder(f"/{name}/{part}", raw.shape) for part in ("location", "scale"))
        width = WIDE if space.express([space.working.priors[name].node])[0] is raw else WIDE_IN_LOGS
        self.fitted[name] = location, scale
        self._parameters |= {location: np.zeros(raw.shape), scale: np.full(raw.shape, width)}
        student = StudentT(nu=4, mu=Tensor(location), sigma=Tensor(scale))
        self._draws[name] = student.draw(Random(name), raw.shape).node
        return student.log_density(Tensor(raw)).node

    def density(self, weight: Callable[[Node], Node], parameters: Mapping[Node, Any]) -> Density:
        """`reference + weight(log_ratio)`. The weight may use `parameters`, given here with their first values."""
        terms = [*self._reference, weight(_total(self._ratio_terms))]
        return Density(self.space, terms, {**parameters, **self._parameters})

    @functools.cached_property
    def tempered(self) -> Density:
        return self.density(lambda log_ratio: ops.multiply(BETA, log_ratio), {BETA: self.own_beta})

    @functools.cached_property
    def annealed(self) -> Density:
        """As `tempered` up to beta = 1. Beyond, each further unit of beta adds the log-density on the user's scale."""
        excess, priors = ops.maximum(ops.subtract(BETA, 1.0), 0.0), self.space.model.priors
        counted = [ops.negative(term) for name in self.fitted for term in self._log_ratio[name]]
        rest = _total([*(self.space.user_terms[name] for name in priors), *counted])
        return self.density(
            lambda ratio: ops.add(ops.multiply(BETA, ratio), ops.multiply(excess, rest)), {BETA: 1.0}
        )

    @functools.cached_property
    def piecewise(self) -> Density:
        """A weight that is piecewise linear in the energy E, which is minus the log-ratio.

        GRID has the first of `SEGMENTS + 1` knots, and their spacing. Where k of the knots lie at or below E, the
        weight is `LINES[0, k] - LINES[1, k] * E`.
        """

        def weight(log_ratio: Node) -> Node:
            energy, grid, lines = -Tensor(log_ratio), Tensor(GRID), Tensor(LINES)
            k = np.clip((energy - grid[0]) / grid[1] + 1, 0, SEGMENTS + 1).astype(int)
            return as_node(lines[0][k] - lines[1][k] * energy)

        lines = np.outer([0, self.own_beta], np.ones(SEGMENTS + 2))
        return self.density(weight, {BETA: self.own_beta, GRID: np.array([0.0, 1.0]), LINES: lines})

    def log_ratio_program(self) -> Program:
        def build() -> Program:
            parts = self._reference, self._ratio_terms
            reference, ratio = (self.tempered.summed(sums.weighted_terms(own)) for own in parts)
            return Program(value=_within_model(reference, ratio))

        return self.space.model.cached((self, "log-ratio"), build)

    @functools.cached_property
    def copies(self) -> int:
        """How many independent copies the model is, all along the path. It is 1 if something joins them."""
        return count_copies(Density(self.space, [*self._reference, *self._ratio_terms]), list(self.space.raw))

    def copy_log_ratios_program(self) -> Program:
        """Writes the log-ratio of each of the `copies`."""

        def build() -> Program:
            reference, ratio = (
                by_copy(self.space, list(self.space.raw), sums.weighted_terms(own), self.copies)
                for own in (self._reference, self._ratio_terms)
            )
            return Program(vector=_within_model(reference, ratio))

        return self.space.model.cached((self, "log-ratios"), build)

    def draw_program(self, order: tuple[str, ...]) -> Program:
        """Writes a draw of these priors from the reference, given the fields."""
        return self.space.model.cached((self, order), lambda: draw_program(self.space, self._draws, order))

    def constants(self, log_z: float, error: float) -> dict[str, Any]:
        """Log Z and its error for a sampler's report: also as "log_evidence", if Z is a marginal likelihood."""
        model = self.space.model
        vague = [name for name, prior in model.priors.items() if not _is_normalised(prior)]
        if vague and model.likelihoods:
            return {"no_evidence": f"The prior of {vague[0]!r} is improper or not normalised."}
        is_evidence = model.likelihoods and not (model.energies or model.factors)
        names = ["log_z", "log_evidence"] if is_evidence else ["log_z"]
        return {name + suffix: value for name in names for suffix, value in (("", log_z), ("_error", error))}


class EnergyPath(Path):
    """The log-ratio is minus one energy, so beta is in that energy's own units. All other terms are the reference."""

    def __init__(self, space: Space, energy: str) -> None:
        super().__init__(space, fit_all=False)
        self.own_beta = float(value_of(space.model.energies[energy].beta))
        rest = _total([term for name, terms in self._log_ratio.items() if name != energy for term in terms])
        self.log_z_at_zero = float(value_of(rest)) if rest.constant else None
        self.fitted, self._parameters = {}, {}
        self._reference = [term for name, terms in space.terms.items() if name != energy for term in terms]
        self._ratio_terms = [ops.negative(space.recorded(energy))]


def _within_model(reference: Node, log_ratio: Node) -> Node:
    """A draw with invalid parameters is outside the model, so it has no weight."""
    return ops.where(ops.less(ops.absolute(reference), np.inf), sums.defined(log_ratio), -np.inf)


def _total(terms: Sequence[Node]) -> Node:
    return add_all([movement.sum_over(term) for term in terms] or [const(0.0)])


def _is_normalised(prior: Prior) -> bool:
    """A built-in distribution lacks draws only if its constant is infinite or unknown. A user's may just lack them."""
    try:
        if type(prior.dist).__module__.startswith("ppl."):
            prior.dist.draw(Random(), prior.shape)
    except ValueError:
        return False
    return bool(prior.dist.proper)
