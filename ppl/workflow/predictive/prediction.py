"""`simulate` and `predict`: what a model says of data, before a fit and after it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.node import Node, evaluate
from ppl.modeling.joint import Model
from ppl.modeling.variables import Derived, DiscreteField, Energy, RandomVariable, Variable
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.inputs import data_groups
from ppl.runner.job import checked_count, checked_seed, require_model
from ppl.workflow.predictive.comparable import comparable
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.forward import Forward, computed
from ppl.workflow.predictive.groups import (
    as_group,
    by_chain,
    draw_count,
    extended_result,
    groups_of,
    in_agreement,
)
from ppl.workflow.predictive.reuse import (
    downstream,
    named_in,
    require_not_renamed,
    require_reusable,
    require_same_gaps,
    require_unchanged,
)

COMPUTED = Derived | Energy


def simulate(
    model: Model,
    idata: Any = None,
    *,
    draws: int,
    given: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """Independent draws of everything in a `model`, ignoring the data, as the groups `prior` and `prior_predictive`.

    `given` fixes variables. What comes after them in the model follows; what comes before is not conditioned.
    With a fit as `idata`, the result has its groups too, as ArviZ's comparisons of prior and posterior need.
    `draws` is their number, and `seed` decides them.
    """
    require_model(model, "simulate")
    variables, root = model.variables, np.random.SeedSequence(checked_seed(seed))
    draws, fit_groups = checked_count(draws, "draws"), None if idata is None else groups_of(idata, model)
    fixed = model.given({} if given is None else given, "given", model.names_of(RandomVariable))
    for name, value in fixed.items():
        _require_in_support(variables[name], value)
    names = model.names_of(RandomVariable | COMPUTED)
    values = {name: value[None] for name, value in fixed.items()}
    arrays = Forward(model, "simulate", names, fixed).run(values, draws, root)
    arrays |= {name: value.astype(variables[name].dtype).repeat(draws, 0) for name, value in values.items()}
    observable = set(_observable(model))
    predictive = observable | {name for name in model.names_of(COMPUTED) if _uses(model, name) & observable}
    leading, attrs = {"chain": np.arange(1), "draw": np.arange(draws)}, {"seed": str(root.entropy)}
    groups = {
        group: as_group(model, {n: arrays[n] for n in names if (n in predictive) == wanted}, leading, attrs)
        for group, wanted in (("prior", False), ("prior_predictive", True))
    }
    groups = comparable(model, groups, "prior_predictive", arrays, (), root)
    if fit_groups is None:
        return results.inference_data(in_agreement(groups | data_groups(model), model), attrs)
    return extended_result(idata, fit_groups, model, groups)


def predict(
    model: Model,
    idata: Any,
    *,
    given: Mapping[str, Any] | None = None,
    redraw: Iterable[str] = (),
    reuse: Iterable[str] = (),
    seed: int | None = None,
) -> Any:
    """The groups of `idata`, and `posterior_predictive`: new data for each draw, from a model that may differ.

    That group also has each latent variable that was set, drawn or extended, and each derived quantity that the
    posterior does not already hold. A fitted variable whose inputs have changed is an error unless it is named below.

    Args:
        model: It may have other data, other labels and more variables than the one that was fitted.
        idata: A result, a Dataset of posterior draws, the output of `az.extract`, or a `Mode`.
        given: Sets variables, to one value or to one for each draw. All that is downstream is drawn again.
        redraw: Other variables to draw again, with all that is downstream. Children of a likelihood that is named
            here read its replicates and not its data.
        reuse: Variables to hold at their fitted values, or their data, although their inputs have changed.
        seed: Decides the draws.
    """
    variables, root = require_model(model, "predict").variables, np.random.SeedSequence(checked_seed(seed))
    random, given = model.names_of(RandomVariable), {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"given must be a dict from names to values, not {type(given).__name__}.")
    fixed, redraw, reuse = named_in(model, given=given, redraw=redraw, reuse=reuse)
    fit = Fit(model, idata, "predict", [*fixed, *redraw])
    require_reusable(fit, reuse)
    replaced = downstream(model, [*fixed, *redraw], reuse)
    require_not_renamed(fit, replaced)
    require_same_gaps(fit, [*replaced, *reuse])
    held = [name for name in fit.fitted if name not in replaced]
    series = [n for n in _observable(model) if n not in (*fixed, *redraw) and fit.continues(variables[n])]
    extended = {n: found for n in (*filter(fit.kept, held), *series) if (found := fit.alignment(n).extension)}
    require_unchanged(fit, [name for name in held if name not in reuse], replaced)

    unchanged, at_data = set(held) - extended.keys(), model.observed.keys() - replaced
    known = unchanged.union(fixed)
    wanted = [name for name in random if name not in known]
    at_hand = {*wanted, *fixed, *Forward(model, "predict", wanted, known, extended, at_data).needed}
    at_hand.update(fit.posterior.data_vars)
    for name in model.names_of(COMPUTED):
        node = computed(model, name, at_data)
        if at_hand.issuperset(model.depends_on([node])) and _is_new(fit, name, node, unchanged):
            wanted.append(name)
    if not wanted:
        raise ValueError(
            "predict has nothing to draw: the model has no likelihood, and nothing in it is new."
        )
    forward = Forward(model, "predict", wanted, known, extended, at_data)
    leading, values = fit.values(name for name in forward.needed if name not in fixed)
    count = draw_count(leading)
    set_values = {name: _per_draw(model, name, given[name], leading) for name in fixed}
    arrays = forward.run(values | set_values, count, root)
    arrays |= {n: x.astype(variables[n].dtype).repeat(count // len(x), 0) for n, x in set_values.items()}
    group = as_group(model, arrays, leading, {"seed": str(root.entropy)})
    added = comparable(
        model, {"posterior_predictive": group}, "posterior_predictive", values | arrays, at_data, root
    )
    return extended_result(idata, fit.groups, model, added)


def _require_in_support(variable: Variable, value: Array) -> None:
    support = variable.support if isinstance(variable, DiscreteField) else variable.dist.support  # type: ignore[attr-defined]
    if (bad := support.violations(value) | ~np.isfinite(value)).any():
        raise ValueError(
            f"given gives {variable.name!r} the value {first(bad, value)}, but it must be {support}."
        )


def _per_draw(model: Model, name: str, value: Any, leading: Mapping[str, Array]) -> Array:
    """A given value on a first axis of length 1, or one for each draw."""
    variable, sizes = model.variables[name], tuple(map(len, leading.values()))
    if {"sample", "draw"}.intersection(getattr(value, "dims", ())):
        value = value.unstack() if sizes[0] > 1 else by_chain(value)
        value = value.transpose(*leading, ..., missing_dims="ignore")
        model.given({name: value.isel(dict.fromkeys(leading, 0), missing_dims="ignore")}, "given", [name])
        if value.sizes["draw"] > sizes[1]:  # Other variables were thinned further.
            value = value.sel(draw=leading["draw"])
    elif np.shape(value) in ((), variable.shape):
        value = model.given({name: value}, "given", [name])[name]
        _require_in_support(variable, value)
        return np.asarray(value[None], float)
    array = as_array(value, f"value of {name!r} in given")
    if array.shape not in ((*sizes, *variable.shape), (draw_count(leading), *variable.shape)):
        raise ValueError(
            f"given gives {name!r} shape {array.shape}. One value has shape {variable.shape}, and one for each "
            f"draw has {(*sizes, *variable.shape)}."
        )
    _require_in_support(variable, array)
    return array.reshape(-1, *variable.shape).astype(float)


def _is_new(fit: Fit, name: str, node: Node, unchanged: Collection[str]) -> bool:
    """Whether a derived quantity differs from the one in the posterior, as a mean does at new inputs."""
    variables, uses = fit.model.variables, fit.model.depends_on([node])
    if not all(used in unchanged for used in uses):
        return True
    if name in fit.model.energies:
        return False
    if name not in fit.posterior:  # In a check against the data, it is one that `keep` left out.
        observable = _observable(fit.model)
        return not observable or any(other not in fit.model.observed for other in observable)
    if fit.posterior[name].shape[2:] != variables[name].shape:
        return True
    leading, values = fit.values(uses)
    ends = {variables[used].node: array[[0, -1]].astype(float) for used, array in values.items()}
    places = (fit.posterior["draw"].values == leading["draw"][[0, -1], None]).argmax(1)  # Labels may repeat.
    stored = fit.posterior[name].values[[0, -1], places]
    return not np.allclose(evaluate([node], ends, batched=True)[0], stored, 1e-9, 0, True)


def _observable(model: Model) -> list[str]:
    return [name for name in model.variables if name in model.likelihoods or name in model.observed]


def _uses(model: Model, name: str) -> set[str]:
    return set(model.depends_on([model.variables[name].node]))
