"""Which space a run's samplers move in, once the rewrites that need a pilot chain are added."""

from collections.abc import Sequence

from ppl.engine.assignment import assign, space_for
from ppl.engine.sampler import Assigned
from ppl.lowering.space import Space, continuous
from ppl.modeling.joint import Model
from ppl.modeling.rewrites import rewrite
from ppl.modeling.rewrites.learning import Learnable, learnable
from ppl.modeling.rewrites.walls import within_walls


def learning_space(model: Model, assigned: Sequence[Assigned]) -> Space:
    """The space for a run, with learnt coordinates wherever they apply."""
    plain, found = space_for(model, assigned), learnable_part(model, assigned)
    if found is None:
        return plain
    return model.cached(("learning space", id(found)), lambda: Space(plain.model, plain.untransformed, found))


def learnable_part(model: Model, assigned: Sequence[Assigned]) -> Learnable | None:
    """A sampler that works on the user's scale, or that tells its prior from its likelihood, sees the declared form.

    Hotter copies share the coordinates, and would lose by them where the user has non-centred a prior by hand.
    """
    plain = space_for(model, assigned)
    aware = (names for names, sampler in assigned if {"user_scale", "log_likelihood"} & set(sampler.needs))
    fixed = plain.untransformed.union(*aware)
    tempered = any(sampler.tempers for _, sampler in assigned)

    def build() -> Learnable | None:
        left_open = (
            name for name, prior in model.priors.items() if prior.noncentered is None and name not in fixed
        )
        preferring = {name for name in left_open if model.priors[name].dist.prefers_noncentred}
        declared = rewrite(plain.model, plain.untransformed | preferring)
        rewritten = declared if tempered else declared.then(within_walls(declared.model, fixed))
        forced = (
            n for prior in model.priors.values() if prior.noncentered for n in prior.dist.parameter_nodes()
        )
        found = learnable(rewritten.model, fixed, model.depends_on(forced), see_through=not tempered)
        if (found.rewritten.model is declared.model and not found.coordinates) or not _has_gradient(model):
            return None
        return found._replace(rewritten=rewritten.then(found.rewritten))

    return None if model.fields else model.cached(("learnable", plain, fixed, tempered), build)


def _has_gradient(model: Model) -> bool:
    """Whether the default samplers move all continuous variables together, by their gradient."""
    try:
        blocks = assign(model, None)
    except ValueError:  # Some variable has no default sampler.
        return False
    return any("gradient" in sampler.needs and names == continuous(model) for names, sampler in blocks)
