"""Where a chain starts: at the user's `init`, else at a random point of finite density."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ppl.engine.chain import Chain
from ppl.engine.dispersal import disperse
from ppl.engine.explain import invalid_parameter
from ppl.engine.sampler import Assigned
from ppl.engine.sweep import Sweep
from ppl.expressions.graph.data import first
from ppl.expressions.graph.movement import Accumulate, Matrix, Read
from ppl.expressions.graph.node import Input, Node, const, value_of, walk
from ppl.expressions.graph.ops import Elementwise
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.lowering.copies import count_copies, totals
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.space import Sites, kind_of, space_of
from ppl.modeling.joint import Model
from ppl.native.memory import Array, address_of
from ppl.native.random import child, generators

ATTEMPTS = 200
RADII = (2.0, 2.0, 0.5, 5.0, 0.1, 12.0, 1e-3, 1e-6, 1e-10)
"""Unconstrained values are uniform within these of zero, in turn. The tiny ones suit unscaled predictors."""
PRIOR_DRAWS = 64


def start_chain(
    density: Density,
    assigned: Sequence[Assigned],
    seed: np.random.SeedSequence,
    given: Mapping[str, Array],
    threads: int = 1,
    turn: int | None = None,
    sites: Sites | None = None,
) -> Chain:
    """A chain at its first point. `threads` is how many cores one of its steps may use.

    Fields start as noise, unless the chain has a `turn` among those of a run whose starts are dispersed.
    """
    (rng, stream), sweep = generators(seed), Sweep(density, assigned, threads=threads)
    if sites:
        sweep.replica.set_sites(sites)

    def random_start() -> Replica:
        find_start(sweep.replica, given, rng, lambda: current_log_density(sweep))
        return sweep.replica

    if turn is None or not density.space.model.latent_fields:
        random_start()
    else:
        disperse(random_start, given, turn, child(seed, 2))
    return Chain(sweep.start(rng), stream)


def current_log_density(sweep: Sweep) -> float:
    """By the sampler's own function if that is the whole density, so that nothing more is compiled."""
    replica, target = sweep.replica, sweep.targets[0]
    needs = target.sampler.needs
    if not target.is_whole or replica.codes.size or needs.isdisjoint({"log_density", "gradient"}):
        return replica.bind(replica.density.total())()
    if "gradient" not in needs:
        return target.log_density(target.position)
    value, gradient = target.log_density_and_gradient(target.position)
    return value if np.isfinite(gradient).all() else -np.inf


def find_start(
    replica: Replica, given: Mapping[str, Array], rng: np.random.Generator, log_density: Callable[[], float]
) -> None:
    """Set every value of a replica so that `log_density()` is finite. Only what is at fault is redrawn."""
    model, replica.given = replica.space.model, frozenset(given)
    redraw: dict[str, Array | bool] = dict.fromkeys(model.latents, True)
    for attempt in range(ATTEMPTS):
        for name in replica.space.raw:
            if name in given:
                _set_given(replica, name, given[name])
            elif name in redraw:
                np.copyto(replica[name], random_raw(replica, name, rng, attempt), "unsafe", redraw[name])
        if np.isfinite(log_density()):
            return
        faults = _faults(replica)
        redraw = _suspects(replica, faults, given)
        if not redraw:
            break
        if (count := count_copies(replica.density, list(replica.space.raw))) > 1:
            redraw = _copies_at_fault(replica, count, redraw) or redraw
    tries = f"in {ATTEMPTS} tries" if redraw else "with this init" if given else "at any value"
    advice = "Check its parameters and data, or give init= values where it is finite."
    raise ValueError(
        f"No starting point of finite log-density was found {tries}. {_blame(replica, faults)} {advice}"
    )


def _copies_at_fault(replica: Replica, count: int, names: Iterable[str]) -> dict[str, Array | bool]:
    """Where some variables hold those of their independent copies whose log-density is not finite, if any."""
    found = np.zeros(count)
    replica.bind(totals(replica.density))(0, address_of(found))
    bad = ~np.isfinite(found)
    masks = {name: bad.repeat(replica[name].size // count).reshape(replica[name].shape) for name in names}
    return {**masks} if bad.any() else {}


def random_raw(replica: Replica, name: str, rng: np.random.Generator, attempt: int = 0) -> Array:
    """A raw value to start from. Later attempts try other ranges."""
    space, raw = replica.space, replica.space.raw[name]
    kind, radius = kind_of(space.model.variables[name]), RADII[attempt % len(RADII)]
    assert isinstance(raw.op, Input)
    low, high = raw.op.bounds
    if kind == "field":
        # A hard constraint is more often met by one value on all sites than by noise.
        return rng.integers(0, int(high) + 1, () if attempt % 8 == 7 else raw.shape, np.uint8)
    field = space.model.continuous_fields.get(name)
    if field and field.has_directions and name not in space.untransformed:
        # As for discrete fields, some attempts have one value on all sites.
        free = rng.normal(size=raw.shape[-1:] if attempt % 8 == 7 else raw.shape)
        return np.asarray(free / np.linalg.norm(free, axis=-1, keepdims=True))
    if kind == "continuous":
        transformed = space_of(space.model)
        narrow = attempt < 2 and not transformed.is_rewritten(name)
        box = narrow and space.model.cached(("start box of", name), lambda: _box(space.model, name))
        start, end = box or (-radius, radius)
        free = rng.uniform(start, end, transformed.raw[name].shape)
        if name in space.coordinates:  # Whatever was learnt, starts stay spread out, to find other modes.
            return space.start(name, free, replica.arrays)
        if name not in space.untransformed:
            return free
        support = space.model.priors[name].dist.support
        return replica.evaluate(space.express([support.constrain(Tensor(const(free)))[0].node]))[0]
    if np.isfinite(high - low) and (kind == "finite" or attempt % 2 == 0):
        return rng.integers(int(low), int(high) + 1, raw.shape)
    distance = np.floor(np.exp(rng.uniform(0, 2 + attempt / 10, raw.shape))) - 1
    side = 1 if np.isfinite(low) else -1 if np.isfinite(high) else rng.choice([-1, 1], raw.shape)
    return np.asarray(np.clip(next(filter(np.isfinite, (low, high, 0))) + side * distance, low, high))


def _box(model: Model, name: str) -> tuple[Array, Array] | None:
    """The part of a narrow prior's range, on the unconstrained scale, that is nearest to the usual starts.

    Far outside such a prior lie the poor local modes of nonlinear models, and the points where solvers fail.
    """
    dist = model.priors[name].dist
    nodes = dist.parameter_nodes()
    if dist.event_ndim or not all(node.constant for node in nodes):
        return None

    def measure() -> tuple[Array, Array] | None:
        try:
            draws = dist.sample(np.random.default_rng(0), (PRIOR_DRAWS, *dist.shape))
        except ValueError:  # It is improper, or cannot be drawn from.
            return None
        free = np.nan_to_num(
            value_of(dist.support.unconstrain(Tensor(const(draws))).node), posinf=1e3, neginf=-1e3
        )
        low, high, radius = free.min(0), free.max(0), RADII[0]
        narrow = high - low < 4 * radius
        half = np.where(narrow, np.minimum((high - low) / 2, radius), radius)
        centre = np.where(narrow, np.clip(0, low + half, high - half), 0)
        return centre - half, centre + half

    return model.cached(("start box", *map(type, dist.family()), *nodes), measure)


def _set_given(replica: Replica, name: str, value: Array) -> None:
    space = replica.space
    if name in space.levels:
        replica[name][...] = space.model.discrete_fields[name].support.encode(value)
        return
    declared, working = space.model.priors[name], space.working.priors[name]
    support = (working if working.node is declared.node else declared).dist.support  # The data may narrow it.
    if (bad := support.violations(value)).any():
        raise ValueError(f"init gives {name!r} the value {first(bad, value)}, but it must be {support}.")
    inside = support.contains(Tensor(const(value))).node
    raw = space.raw_value(name, value, replica.arrays)
    (allowed,) = replica.evaluate(space.express([inside]))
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
    """What to draw again: only the elements of priors that a faulty element of a term depends on."""
    space = replica.space
    if not faults:
        return {name: True for name in space.raw if name not in given}
    terms = {space.user_terms[name]: ~np.isfinite(values) for name, values in faults.items()}
    masks = _traced(replica, terms)
    return {
        name: masks[raw] if replica[name].dtype == float else True
        for name, raw in space.raw.items()
        if name not in given and raw in masks
    }


def _traced(replica: Replica, marked: Mapping[Node, Array]) -> dict[Node, Array]:
    """For each node that some marked elements depend on, which of its own elements they do."""
    masks = dict(marked)
    for node in reversed(walk(marked)):
        if node not in masks or node.constant:
            continue
        exact = dict(_sources(replica, node, masks[node])) if len(set(node.args)) == len(node.args) else {}
        for arg in (arg for arg in node.args if not arg.constant):
            same = isinstance(node.op, Elementwise) and arg.shape == node.shape
            mask = masks[node] if same else exact.get(arg, np.broadcast_to(True, arg.shape))
            if mask.any():
                masks[arg] = masks[arg] | mask if arg in masks else mask
    return masks


def _sources(replica: Replica, node: Node, mask: Array) -> Iterator[tuple[Node, Array]]:
    """Follow marks back through indexing, broadcasting, stacking and sums, as a gradient would go."""
    if isinstance(node.op, Read) and not isinstance(node.op.placement, Matrix):
        source, *key = node.args
        counts = np.zeros((1, source.size))
        node.op.placement.add(counts, mask[None].astype(float), *(k[None] for k in replica.evaluate(key)))
        yield source, counts.reshape(source.shape) > 0
        yield from ((index, mask) for index in key if index.shape == node.shape)
    elif isinstance(node.op, Accumulate):
        flat = mask.astype(float).reshape(1, -1)
        for placement, values, keys in node.op.split(node.args):
            if not isinstance(placement, Matrix):
                found = placement.read(flat, values.shape, *(k[None] for k in replica.evaluate(keys)))
                yield values, found[0] > 0


def _blame(replica: Replica, faults: Mapping[str, Array]) -> str:
    model = replica.space.model
    if found := invalid_parameter(replica):
        return f"At the last point tried, {found}."
    for name, values in faults.items():
        uses = ", ".join(map(repr, model.depends_on([model.terms[name]])[:6])) or "the data alone"
        value = first(~np.isfinite(values), values)
        return f"The log-density of {model.variables[name].noun} {name!r} is {value}; it depends on {uses}."
    return "Each term is finite, but their sum is not."
