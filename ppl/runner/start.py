"""Where a chain starts: at the user's `init`, else at a random point of finite density."""

from collections.abc import Callable, Mapping

import numpy as np

from ppl.expressions.data import first
from ppl.expressions.node import Input, const
from ppl.expressions.tensor import Tensor
from ppl.native.memory import Array
from ppl.plugin.density import Replica
from ppl.plugin.space import kind_of, space_of

ATTEMPTS = 200
RADII = (2.0, 2.0, 0.5, 5.0, 0.1, 12.0)
"""Unconstrained values are uniform within these of zero, in turn."""


def find_start(
    replica: Replica, given: Mapping[str, Array], rng: np.random.Generator, log_density: Callable[[], float]
) -> None:
    """Set every value of a replica so that `log_density()` is finite. Only what is at fault is redrawn."""
    model = replica.space.model
    redraw: dict[str, Array | bool] = dict.fromkeys(model.latents, True)
    for attempt in range(ATTEMPTS):
        for name in model.latents:
            if name in given:
                _set_given(replica, name, given[name])
            elif name in redraw:
                np.copyto(replica[name], _random(replica, name, rng, attempt), "unsafe", redraw[name])
        if np.isfinite(log_density()):
            return
        faults = _faults(replica)
        redraw = _suspects(replica, faults, given)
        if not redraw:
            break
    tries = f"in {ATTEMPTS} tries" if redraw else "with this init" if given else "at any value"
    advice = "Check its parameters and data, or give init= values where it is finite."
    raise ValueError(
        f"No starting point of finite log-density was found {tries}. {_blame(replica, faults)} {advice}"
    )


def _random(replica: Replica, name: str, rng: np.random.Generator, attempt: int) -> Array:
    space, raw = replica.space, replica.space.raw[name]
    kind, radius = kind_of(space.model.variables[name]), RADII[attempt % len(RADII)]
    assert isinstance(raw.op, Input)
    low, high = raw.op.bounds
    if kind == "field":
        # A hard constraint is more often met by one value on all sites than by noise.
        return rng.integers(0, int(high) + 1, () if attempt % 8 == 7 else raw.shape, np.uint8)
    if kind == "continuous":
        transformed = space_of(space.model)
        free = rng.uniform(-radius, radius, transformed.raw[name].shape)
        if name not in space.untransformed:
            return free
        dist = space.model.variables[name].dist
        assert dist is not None
        return replica.evaluate(space.express([dist.support.constrain(Tensor(const(free)))[0].node]))[0]
    if np.isfinite(high - low) and (kind == "finite" or attempt % 2 == 0):
        return rng.integers(int(low), int(high) + 1, raw.shape)
    distance = np.floor(np.exp(rng.uniform(0, 2 + attempt / 10, raw.shape))) - 1
    side = 1 if np.isfinite(low) else -1 if np.isfinite(high) else rng.choice([-1, 1], raw.shape)
    return np.asarray(np.clip(next(filter(np.isfinite, (low, high, 0))) + side * distance, low, high))


def _set_given(replica: Replica, name: str, value: Array) -> None:
    space, variable = replica.space, replica.space.model.variables[name]
    if variable.dist is None:
        for code, level in enumerate(variable.values):
            replica[name][value == level] = code
        return
    support = variable.dist.support
    if (bad := support.violations(value)).any():
        raise ValueError(f"init gives {name!r} the value {first(bad, value)}, but it must be {support}.")
    inside = support.contains(Tensor(const(value))).node
    raw, allowed = replica.evaluate([space.unconstrain(name, const(value)), *space.express([inside])])
    if inside.constant and not np.isfinite(raw).all():
        edge = first(~np.isfinite(raw), value) if raw.shape == value.shape else "given"
        raise ValueError(
            f"init gives {name!r} the value {edge}, on the edge of its support. Start it inside."
        )
    replica[name][...] = raw if allowed.all() or name in space.untransformed or support.discrete else np.nan


def _faults(replica: Replica) -> dict[str, Array]:
    """The values of each term that is not finite."""
    terms = replica.space.user_terms
    values = dict(zip(terms, replica.evaluate(list(terms.values()))))
    return {name: value for name, value in values.items() if not np.isfinite(value.sum())}


def _suspects(
    replica: Replica, faults: Mapping[str, Array], given: Mapping[str, Array]
) -> dict[str, Array | bool]:
    """What to draw again: of a variable with a faulty term's shape, only the elements at fault."""
    space = replica.space
    suspects: dict[str, Array | bool] = {}
    for term, values in (faults or {name: np.array(np.nan) for name in space.user_terms}).items():
        for name in space.model.depends_on([space.user_terms[term]]):
            if name not in given:
                aligned = replica[name].shape == values.shape and replica[name].dtype == float
                suspects[name] = suspects.get(name, False) | (~np.isfinite(values) if aligned else True)
    return suspects


def _blame(replica: Replica, faults: Mapping[str, Array]) -> str:
    model = replica.space.model
    for name, values in faults.items():
        uses = ", ".join(map(repr, model.depends_on([model.terms[name]])[:6])) or "the data alone"
        value = first(~np.isfinite(values), values)
        return f"The log-density of {model.variables[name].kind} {name!r} is {value}; it depends on {uses}."
    return "Each term is finite, but their sum is not."
