"""`simulate`, `predict` and `log_likelihood`: what a model says of data, before a fit and after it."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from types import UnionType
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.node import Node, const, evaluate
from ppl.expressions.graph.rowwise import weighted
from ppl.modeling.joint import Model
from ppl.modeling.variables import Derived, DiscreteField, Energy, Likelihood, RandomVariable, Variable
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.inputs import data_groups
from ppl.runner.job import checked_count, checked_seed, require_model
from ppl.workflow.predictive.batches import over_draws
from ppl.workflow.predictive.comparable import comparable
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.forward import Forward, computed
from ppl.workflow.predictive.groups import by_chain, groups_of, in_agreement, joined, present_rows
from ppl.workflow.predictive.new_groups import NewGroups
from ppl.workflow.predictive.reuse import (
    downstream,
    require_not_renamed,
    require_same_gaps,
    require_unchanged,
)
from ppl.workflow.predictive.rows import or_impossible, row_terms, row_weights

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
    fixed = model.given({} if given is None else given, "given", _instances_of(model, RandomVariable))
    for name, value in fixed.items():
        _require_in_support(variables[name], value)
    names = _instances_of(model, RandomVariable | COMPUTED)
    values = {name: value[None] for name, value in fixed.items()}
    arrays = Forward(model, "simulate", names, fixed).run(values, draws, root)
    arrays |= {name: value.astype(variables[name].dtype).repeat(draws, 0) for name, value in values.items()}
    observable = set(_observable(model))
    predictive = observable | {
        name for name in _instances_of(model, COMPUTED) if _uses(model, name) & observable
    }
    leading, attrs = {"chain": np.arange(1), "draw": np.arange(draws)}, {"seed": str(root.entropy)}
    groups = {
        group: _group(model, {n: arrays[n] for n in names if (n in predictive) == wanted}, leading, attrs)
        for group, wanted in (("prior", False), ("prior_predictive", True))
    }
    groups = comparable(model, groups, "prior_predictive", arrays, (), root)
    if fit_groups is None:
        return results.inference_data(in_agreement(groups | data_groups(model), model), attrs)
    return results.inference_data(joined(fit_groups, model, groups), getattr(idata, "attrs", {}))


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
    random, given = _instances_of(model, RandomVariable), {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"given must be a dict from names to values, not {type(given).__name__}.")
    fixed, redraw, reuse = _chosen(model, given=given, redraw=redraw, reuse=reuse)
    fit = Fit(model, idata, "predict", [*fixed, *redraw])
    _require_reusable(fit, reuse)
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
    for name in _instances_of(model, COMPUTED):
        node = computed(model, name, at_data)
        if at_hand.issuperset(model.depends_on([node])) and _is_new(fit, name, node, unchanged):
            wanted.append(name)
    if not wanted:
        raise ValueError(
            "predict has nothing to draw: the model has no likelihood, and nothing in it is new."
        )
    forward = Forward(model, "predict", wanted, known, extended, at_data)
    leading, values = fit.values(name for name in forward.needed if name not in fixed)
    count, set_values = (
        _count(leading),
        {name: _per_draw(model, name, given[name], leading) for name in fixed},
    )
    arrays = forward.run(values | set_values, count, root)
    arrays |= {n: x.astype(variables[n].dtype).repeat(count // len(x), 0) for n, x in set_values.items()}
    group = _group(model, arrays, leading, {"seed": str(root.entropy)})
    added = comparable(
        model, {"posterior_predictive": group}, "posterior_predictive", values | arrays, at_data, root
    )
    return _result(fit, idata, added)


def _chosen(model: Model, **arguments: Iterable[str]) -> list[list[str]]:
    """The random variables that each argument names. No two may name the same one."""
    random, taken = _instances_of(model, RandomVariable), dict[str, str]()
    for argument, names in arguments.items():
        if not isinstance(names, Iterable):
            raise TypeError(f"{argument} must be a list of names, not {names!r}.")
        for name in [names] if isinstance(names, str) else names:
            if taken.setdefault(model.lookup(name, random, argument).name, argument) != argument:
                raise ValueError(f"{name!r} is in both {taken[name]} and {argument}. Choose one.")
    return [[name for name in taken if taken[name] == argument] for argument in arguments]


def _require_reusable(fit: Fit, reuse: Iterable[str]) -> None:
    for name in (name for name in reuse if name not in fit.fitted and name not in fit.model.observed):
        raise ValueError(f"reuse names {name!r}, which was not fitted and has no data.")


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
    if array.shape not in ((*sizes, *variable.shape), (_count(leading), *variable.shape)):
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


def log_likelihood(model: Model, idata: Any, *, reuse: Iterable[str] = ()) -> Any:
    """The groups of `idata`, with `log_likelihood` and `log_prior`: each event's log-density at each draw.

    `model` has the data to score, which may be the fitted or held-out ones.

    A row of a group that was not fitted is scored by itself, with the new effects integrated out. The attribute
    `integration_error` of the scores is then the typical error of one, in the worst row.

    Missing observations are left out. So is an observed field, whose density has an unknown constant. `idata` and
    `reuse` are as for `predict`.
    """
    require_model(model, "log_likelihood").require_data("log_likelihood")
    if not model.likelihoods:
        raise ValueError(
            "log_likelihood needs a ppl.likelihood. A factor has no observations, and an observed field's "
            "density has a constant Z that is not known."
        )
    fit, (reuse,) = Fit(model, idata, "log_likelihood"), _chosen(model, reuse=reuse)
    _require_reusable(fit, reuse)
    fit.unmatched.update(name for name in fit.stale if name not in reuse)
    scores = {name: _pointwise(model, variable) for name, variable in model.likelihoods.items()}
    new = NewGroups(fit, model.depends_on(score.node for score in scores.values()))
    whole = [name for name in fit.fitted if fit.is_whole(name)]
    require_unchanged(fit, [name for name in (*whole, *new.extended) if name not in reuse])
    if model.factors:
        warnings.warn(
            f"Factors are in neither log_likelihood nor log_prior: {', '.join(map(repr, model.factors))}. Rows whose "
            "likelihood is written as a factor are not scored, so az.loo and az.compare would leave them out. "
            "Declare such rows with ppl.likelihood; ppl.Censored takes censored ones.",
            stacklevel=2,
        )
    # The prior of only some fitted elements is not the fit's, and those that were thinned further lack some draws.
    at_hand = [name for name in whole if name in new.needed or name in fit.posterior]
    drawn = {name for name in at_hand if fit.lists_all(name)}
    priors = {
        name: _Score(model.terms[name], None, prior.dims[: len(prior.term.shape)], {})
        for name, prior in model.priors.items()
        if name not in model.fields and drawn.issuperset([name, *model.depends_on([model.terms[name]])])
    }
    nodes = {name: score.node for name, score in (scores | priors).items()}
    used = model.depends_on(nodes[name] for name in priors)
    leading, values = fit.values(dict.fromkeys([*used, *new.needed]))
    arrays, errors = {}, {}
    for name in (name for name in scores if set(new.new) & set(model.depends_on([nodes[name]]))):
        shape, (term, rows, *_) = nodes.pop(name).shape, scores[name]
        logs, errors[name] = new.score(name, term, rows, values, _count(leading))
        arrays[name] = logs.reshape(-1, *shape)
    inputs = {model.variables[name].node: value for name, value in values.items()}
    arrays |= zip(nodes, over_draws([*nodes.values()], inputs, _count(leading), np.random.SeedSequence(0)))
    groups = {}
    for group, own in (("log_likelihood", scores), ("log_prior", priors)):
        found = _group(model, {n: arrays[n] for n in own}, leading, {}, {n: own[n].dims for n in own})
        groups[group] = found.assign_coords({k: v for score in own.values() for k, v in score.coords.items()})
    for name, error in errors.items():
        groups["log_likelihood"][name].attrs["integration_error"] = error
    return _result(fit, idata, groups)


class _Score(NamedTuple):
    """Log-densities, the flat positions that count if not all do, their dimensions, and the labels of a new one."""

    term: Node
    rows: Array | None
    dims: tuple[str, ...]
    coords: dict[str, Array]

    @property
    def node(self) -> Node:
        return or_impossible(self.term if self.rows is None else movement.take(self.term, const(self.rows)))


def _pointwise(model: Model, variable: Likelihood) -> _Score:
    """The log-density of each observation that is present."""
    term = row_terms(model, variable)
    if variable.weights is not None and not variable.repeats:
        warnings.warn(
            f"The weights of {variable.name!r} are not whole numbers, so each row is scored as one observation, with "
            "its log-density times its weight. az.loo then leaves out whole rows.",
            stacklevel=3,
        )
        term = weighted(term, row_weights(variable))
    if variable.missing is None and not variable.repeats:
        return _Score(term, None, variable.dims[: len(term.shape)], {})
    _, rows, coords = present_rows(model, variable)
    return _Score(term, rows, tuple(coords), coords)


def _instances_of(model: Model, classes: UnionType) -> list[str]:
    return [name for name, variable in model.variables.items() if isinstance(variable, classes)]


def _observable(model: Model) -> list[str]:
    return [name for name in model.variables if name in model.likelihoods or name in model.observed]


def _uses(model: Model, name: str) -> set[str]:
    return set(model.depends_on([model.variables[name].node]))


def _count(leading: Mapping[str, Array]) -> int:
    return math.prod(map(len, leading.values()))


def _group(
    model: Model,
    arrays: Mapping[str, Array],
    leading: Mapping[str, Array],
    attrs: Mapping[str, Any],
    dims: Mapping[str, tuple[str, ...]] | None = None,
) -> Any:
    shaped = {
        name: array.reshape(*map(len, leading.values()), *array.shape[1:]) for name, array in arrays.items()
    }
    return results.dataset(model, shaped, leading, attrs, dims)


def _result(fit: Fit, idata: Any, added: dict[str, Any]) -> Any:
    return results.inference_data(joined(fit.groups, fit.model, added), getattr(idata, "attrs", {}))
