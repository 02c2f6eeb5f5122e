"""Which sampler moves which variables."""

from collections.abc import Mapping, Sequence

from ppl.distributions.mixture import Mixture, ZeroInflated
from ppl.engine.registry import builtin, find_sampler
from ppl.engine.sampler import KINDS, NEEDS, PROVIDES, Assigned, Sampler, SamplerSpec
from ppl.lowering.density import density_of
from ppl.lowering.jumps import jumping
from ppl.lowering.space import Space, kind_of, space_of
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.summing.marginal import worth_summing

DEFAULTS = {"continuous": "nuts", "finite": "gibbs", "integer": "slice", "field": "field", "spin": "spins"}
MOST_SLICED = 8
"""Where the density jumps in some variables, up to this many other coordinates join them in the slice sampler's
block, so that it can follow the correlations between the two."""
_NOUNS = {
    "continuous": "continuous",
    "finite": "discrete, with few values",
    "integer": "an integer with many values",
    "composition": "a discrete vector whose elements depend on each other",
    "field": "a field",
    "spin": "a continuous field",
}
_ADVICE = {
    "field": " For Metropolis updates of one site at a time, use 'single-site'.",
    "spin": " Use 'spins', which has local moves, over-relaxation and clusters, or a sampler such as 'nuts'.",
}


def assign(model: Model, spec: SamplerSpec, among: Sequence[str] | None = None) -> list[Assigned]:
    """Blocks that cover some latent variables (by default, all). Those that `spec` leaves out get the default.

    A default can be two blocks on one variable, which then take turns.
    """
    names = dict.fromkeys(model.latents if among is None else among)
    kinds = {name: closest_kind(model, name) for name in names}
    blocks: list[Assigned] = []
    if isinstance(spec, Mapping):
        for key, choice in spec.items():
            block = tuple(key) if isinstance(key, tuple) and key else (key,)
            known = [model.lookup(name, names, "sampler").name for name in block]
            blocks += _blocks(model, known, find_sampler(choice))
    elif spec is not None:
        sampler = find_sampler(spec)
        handled = [name for name in names if can_move(sampler, kinds[name])]
        blocks += _blocks(model, handled or list(names), sampler)
    rest = dict(kinds)
    for block, sampler in blocks:
        _check_declarations(sampler)
        for name in block:
            if rest.pop(name, None) is None:
                raise ValueError(f"sampler names {name!r} twice. A variable belongs to one block.")
            if not can_move(sampler, kinds[name]):
                advice = _ADVICE.get(kinds[name], "")
                raise ValueError(
                    f"{type(sampler).__name__} cannot move {name!r}, which is {_NOUNS[kinds[name]]}.{advice}"
                )
    blocks += _defaults(space_of(model), rest)
    space = space_for(model, blocks)
    for block, sampler in blocks if any(group.latents for group in model.normalisers) else ():
        if "normaliser" not in sampler.needs:
            model.require_constant_normaliser(type(sampler).__name__, space.moved_by(block))
    return blocks


def without_summed(model: Model, spec: SamplerSpec, blocks: Sequence[Assigned]) -> list[Assigned]:
    """The blocks that `assign` gave, less the discrete variables that are better summed out.

    That needs each sampler that the user chose to follow the gradient of continuous variables. Any other may be
    meant to move the discrete ones, or may be a conjugate step that reads them.
    """
    chosen = spec.values() if isinstance(spec, Mapping) else [] if spec is None else [spec]
    samplers = [find_sampler(choice) for choice in chosen]
    plain = all("gradient" in s.needs and set(s.handles) == {"continuous"} for s in samplers)
    discrete = {name for name, prior in model.priors.items() if prior.dist.support.discrete}
    summed = set(worth_summing(model, discrete)) if plain else set()
    left = (
        Assigned(tuple(name for name in names if name not in summed), sampler) for names, sampler in blocks
    )
    return [block for block in left if block.names]


def closest_kind(model: Model, name: str) -> str:
    """As `kind_of`, but "spin" for a continuous field."""
    return "spin" if name in model.continuous_fields else kind_of(model.variables[name])


def can_move(sampler: Sampler, kind: str) -> bool:
    return kind in sampler.handles or (kind == "spin" and "continuous" in sampler.handles)


def space_for(model: Model, blocks: Sequence[Assigned]) -> Space:
    return space_of(model, [name for names, sampler in blocks for name in sampler.untransformed(names)])


def _blocks(model: Model, names: Sequence[str], sampler: Sampler) -> list[Assigned]:
    apart = [] if sampler.joint else [name for name in names if name in model.fields]
    together = tuple(name for name in names if name not in apart)
    return [Assigned(block, sampler) for block in (together, *((name,) for name in apart)) if block]


def _check_declarations(sampler: Sampler) -> None:
    for attribute, known in (("handles", KINDS), ("needs", NEEDS), ("provides", PROVIDES)):
        if unknown := set(getattr(sampler, attribute)) - known:
            raise ValueError(
                f"{type(sampler).__name__}.{attribute} has {sorted(unknown)}; it takes {sorted(known)}."
            )


def _defaults(space: Space, kinds: Mapping[str, str]) -> list[Assigned]:
    inside = {name for group in space.model.normalisers for name in group.latents}
    groups: dict[tuple[str, str], list[str]] = {}
    for name, kind in kinds.items():
        if kind not in DEFAULTS:
            raise ValueError(
                f"No default sampler can move {name!r}, which is {_NOUNS[kind]}. Declare its elements one by one, "
                "each given the earlier ones: a Multinomial is a sequence of Binomial shares. Or give it an init "
                "and a sampler such as Metropolis(lambda k: ppl.Multinomial(n, (k + 1) / (k + 1).sum()))."
            )
        if kind == "spin" and not _suits_local_moves(space, name):
            kind = "continuous"
        in_normaliser = inside and not inside.isdisjoint(space.moved_by([name]))
        groups.setdefault(("exchange", "") if in_normaliser else (DEFAULTS[kind], kind), []).append(name)
    blocks, mixtures = [], []
    for (choice, _), names in groups.items():
        mixtures += [name for name in names if choice in ("nuts", "slice") and _has_modes(space, name)]
        rough = _without_gradient(space, names) if choice == "nuts" else []
        blocks += _blocks(space.model, [name for name in names if name not in rough], builtin(choice))
        blocks += _blocks(space.model, rough, builtin("slice")) if rough else []
    return blocks + [Assigned((name,), builtin("independence")) for name in mixtures]


def _suits_local_moves(space: Space, name: str) -> bool:
    """False if a term in all sites would be evaluated anew for each site, and a gradient can move them all at once."""
    from ppl.lowering.spins.form import spin_form  # It imports scipy.sparse, which would delay every script.

    density = density_of(space)
    return (
        spin_form(density, name).remainder.is_local
        or not density.differentiable([name])
        or name in jumping(space)
    )


def _has_modes(space: Space, name: str) -> bool:
    """Whether a prior is a mixture that can be drawn from. Local moves might never cross between its parts."""
    dist = space.model.priors[name].dist
    members = [dist] if dist.event_ndim else dist.family()
    is_mixture = any(isinstance(member, Mixture | ZeroInflated) for member in members)
    try:
        return is_mixture and bool(space.prior_draw(name))
    except ValueError:
        return False


def _without_gradient(space: Space, names: list[str]) -> list[str]:
    """The continuous variables for the slice sampler: those at which the density jumps, and a few others with them."""
    if not density_of(space).differentiable(names):
        return names
    rough = [name for name in names if name in jumping(space)]
    few = sum(space.raw[name].size for name in names if name not in rough) <= MOST_SLICED
    return names if rough and few else rough
