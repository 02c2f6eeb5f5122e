"""`simulate`, `predict` and `log_likelihood`: what a model says of data, before a fit and after it."""

import math
from collections.abc import Collection, Mapping
from types import UnionType
from typing import Any

import numpy as np

from ppl.diagnostics.results import dataset
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import first
from ppl.expressions.graph.node import Node, const, evaluate
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Derived, Energy, Likelihood, Prior, RandomVariable
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.job import checked_count, checked_seed, require_model
from ppl.workflow.predictive.batches import over_draws
from ppl.workflow.predictive.fitted import Fit
from ppl.workflow.predictive.forward import Forward

COMPUTED = Derived | Energy


def simulate(
    model: Model, *, draws: int, given: Mapping[str, Any] | None = None, seed: int | None = None
) -> Any:
    """Independent draws of everything, ignoring the data, as the groups `prior` and `prior_predictive`.

    `given` fixes variables. What comes after them in the model follows; what comes before is not conditioned.
    """
    require_model(model, "simulate")
    variables, root = model.variables, np.random.SeedSequence(checked_seed(seed))
    draws = checked_count(draws, "draws")
    fixed = model.given({} if given is None else given, "given", _instances_of(model, RandomVariable))
    for name, value in fixed.items():
        variable = variables[name]
        if (
            isinstance(variable, Prior | Likelihood)
            and (bad := variable.dist.support.violations(value)).any()
        ):
            raise ValueError(
                f"given gives {name!r} the value {first(bad, value)}, but it must be {variable.dist.support}."
            )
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
    return results.inference_data(groups | {"observed_data": results.observed_data(model)}, attrs)


def predict(model: Model, idata: Any, *, seed: int | None = None) -> Any:
    """The groups of `idata`, and `posterior_predictive`: new data for each draw, from a model that may differ.

    That group also has any latent variable that is new or has new labels, and any derived quantity that the
    posterior does not already hold. A fitted value is never drawn again.
    """
    fit, root, variables = (
        Fit(require_model(model, "predict"), idata, "predict"),
        np.random.SeedSequence(checked_seed(seed)),
        model.variables,
    )
    aligned = [*filter(fit.kept, fit.fitted), *(n for n in _observable(model) if fit.continues(variables[n]))]
    extended = {name: found for name in aligned if (found := fit.alignment(name).extension)}
    known = {name for name in fit.fitted if name not in extended}
    wanted = [name for name in _instances_of(model, RandomVariable) if name not in known]
    _require_unrelated(model, fit.fitted)
    needed = Forward(model, "predict", wanted, known, extended).needed
    at_hand = {*wanted, *needed, *fit.posterior.data_vars}
    wanted += [
        n for n in _instances_of(model, COMPUTED) if _uses(model, n) <= at_hand and _is_new(fit, n, known)
    ]
    if not wanted:
        raise ValueError(
            "predict has nothing to draw: the model has no likelihood, and nothing in it is new."
        )
    forward = Forward(model, "predict", wanted, known, extended)
    leading, values = fit.values(forward.needed)
    arrays = forward.run(values, _count(leading), root)
    return _with_group(
        idata, "posterior_predictive", _group(model, arrays, leading, {"seed": str(root.entropy)})
    )


def _require_unrelated(model: Model, fitted: Collection[str]) -> None:
    """A latent variable that the fit never saw follows its prior only if no fitted one depends on it."""
    unseen = set(model.latents).difference(fitted)
    users = {name: [model.priors[name].term] for name in fitted if name in model.priors} if unseen else {}
    for group in model.normalisers if unseen else ():
        users |= {
            field: [model.terms[name] for name in group.energies] for field in group.fields if field in fitted
        }
    for user, terms in users.items():
        for name in unseen.intersection(model.depends_on(terms)):
            raise ValueError(
                f"{name!r} was not in the fit, but the fitted {user!r} depends on it. Fit this model."
            )


def _is_new(fit: Fit, name: str, known: Collection[str]) -> bool:
    """Whether a derived quantity differs from the one in the posterior, as a mean does at new inputs."""
    variables, uses = fit.model.variables, _uses(fit.model, name)
    if not all(used in known for used in uses):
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
    return not np.allclose(evaluate([variables[name].node], ends, batched=True)[0], stored, 1e-9, 0, True)


def log_likelihood(model: Model, idata: Any) -> Any:
    """The groups of `idata`, and `log_likelihood`: each observation's log-density at each draw.

    Missing observations are left out. So is an observed field, whose density has an unknown constant.
    """
    require_model(model, "log_likelihood").require_data("log_likelihood")
    names = list(model.likelihoods)
    if not names:
        raise ValueError(
            "log_likelihood needs a ppl.likelihood. A factor has no observations, and an observed field's "
            "density has a constant Z that is not known."
        )
    fit = Fit(model, idata, "log_likelihood")
    nodes, dims, coords = zip(*(_pointwise(model, model.likelihoods[name]) for name in names))
    needed = model.depends_on(nodes)
    for name in needed:
        if name not in fit.fitted or fit.alignment(name).extension:
            raise ValueError(
                f"log_likelihood needs {name!r}, which is new or has new labels, so the fit has no draws of it. "
                "Fit a model that includes it, or leave out the observations that use it."
            )
    leading, values = fit.values(needed)
    inputs = {model.variables[name].node: value for name, value in values.items()}
    arrays = over_draws(nodes, inputs, _count(leading), np.random.SeedSequence(0))
    group = _group(model, dict(zip(names, arrays)), leading, {}, dict(zip(names, dims)))
    return _with_group(
        idata, "log_likelihood", group.assign_coords({k: v for c in coords for k, v in c.items()})
    )


def _pointwise(model: Model, variable: Likelihood) -> tuple[Node, tuple[str, ...], dict[str, Array]]:
    """The log-density of each observation that is present, its dimensions, and the labels of a new one."""
    dist: Any = variable.dist
    term = model.terms[variable.name]
    if hasattr(dist, "term_by_step") and variable.missing is None and variable.data is not None:
        term = model.bind([dist.term_by_step(Tensor(variable.data)).node])[0]
    term, dims = ops.where(ops.equal(term, term), term, -np.inf), variable.dims[: len(term.shape)]
    if variable.missing is None:
        return term, dims, {}
    rows = np.flatnonzero(~variable.missing.reshape(term.size, -1).all(1))
    labels = model.dimensions.labels.get(dims[0]) if len(dims) == 1 else None
    dim = f"{variable.name}_observed"  # Of its own, since other variables may use the whole dimension.
    return movement.take(term, const(rows)), (dim,), {dim: rows if labels is None else labels[rows]}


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


def _with_group(idata: Any, name: str, group: Any) -> Any:
    groups = {own: dataset(idata, own) for own in idata}
    return results.inference_data(groups | {name: group}, getattr(idata, "attrs", {}))
