"""Whether a checkpoint is of this run: the same model, data, labels and settings, as the user gave them.

Numbers are compared within rounding (see `probes`), and nothing depends on how this release names or builds things.
"""

import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Mapping, Set
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Sampler, SamplerSpec
from ppl.expressions.graph.node import Const, Node, value_of, walk
from ppl.expressions.graph.ops import Elementwise
from ppl.expressions.numpy_api.labels import canonical_labels
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.native.memory import Array
from ppl.runner.job import Job
from ppl.runner.storage.probes import matches, quantities, sketch

SETTINGS = ("chains", "seed", "warmup", "thin", "keep", "average", "save_warmup")
_NEGLIGIBLE = 1e-14  # A constant that should be 0, as the mean of centred data should, is all rounding error.


class OtherRun(ValueError):
    """Its message completes "The checkpoint was made with ..."."""


@functools.cache
def source_digest() -> str:
    """Tells one state of ppl's code from another, which the version number may not."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for file in sorted({*root.rglob("*.py"), *(root / "samplers").rglob("*.py")}):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


def identity(job: Job, spec: SamplerSpec) -> dict[str, Any]:
    """What was asked for, as plain data and arrays. A checkpoint stores it `sketched`."""
    model = job.model
    return {
        "settings": {name: repr(getattr(job, name)) for name in SETTINGS},
        "init": _described(list(job.inits)),
        "chosen": _described(chosen_samplers(spec)),
        "assigned": _described(dict(job.assigned)),
        "variables": {name: _described(declaration(model, name)) for name in model.variables},
        "data": {name: value_of(data) for name, data in model.observed.items()} | _weights_and_ends(model),
        "source": source_digest(),
        "expressions": _expressions(model),
    }


def _weights_and_ends(model: Model) -> dict[str, Array]:
    found = dict[str, Array]()
    for name, own in model.likelihoods.items():
        arrays = dict(zip(("weights", "lower ends", "upper ends"), (own.weights, *(own.interval or ()))))
        found |= {f"{name} ({what})": array for what, array in arrays.items() if array is not None}
    return found


def chosen_samplers(spec: SamplerSpec) -> dict[Any, Sampler]:
    """The samplers that the user named, as opposed to those that a release picks by default."""
    blocks = spec if isinstance(spec, Mapping) else {} if spec is None else {"": spec}
    return {names: find_sampler(sampler) for names, sampler in blocks.items()}


def declaration(model: Model, name: str) -> list[Any]:
    """A variable's kind, shape and dimensions, a field's values, and whether a prior is non-centred."""
    kinds = {"field": model.fields, "prior": model.priors, "likelihood": model.likelihoods}
    others = {"energy": model.energies, "factor": model.factors, "derived": model.derived}
    kind = next(kind for kind, names in (kinds | others).items() if name in names)  # type: ignore[operator]
    values = model.discrete_fields[name].support.values if name in model.discrete_fields else ()
    variable = model.variables[name]
    noncentred = kind == "prior" and bool(model.priors[name].noncentered)
    return [kind, variable.shape, variable.dims, values, noncentred]


def _expressions(model: Model) -> dict[str, list[Any]]:
    """The constants and the elementwise operations that each variable is the first to use.

    They show a change that no probe happens to reach, as to a threshold, but only within one release.
    """
    found: dict[str, list[Any]] = {name: [] for name in model.variables}
    seen: set[Node] = set()
    for name, root in quantities(model):
        seen.update(nodes := walk([root], seen))
        found[name] += [node.op.value for node in nodes if isinstance(node.op, Const)]
        found[name].append(" ".join(node.op.name for node in nodes if isinstance(node.op, Elementwise)))
    return found


def sketched(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: sketched(item) for key, item in value.items()}
    if isinstance(value, list):
        return [sketched(item) for item in value]
    return sketch(value) if isinstance(value, np.ndarray) else value


def require_same_identity(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    require_same_names(stored["variables"], own["variables"])
    parts = {"variables": "another model: {!r} differs", "data": "other data for {!r}"}
    if stored["source"] == own["source"]:
        parts["expressions"] = "another model or other data: what {!r} is computed from differs"
    for part, difference in parts.items():
        for name in {**stored[part], **own[part]}:
            if not _alike(stored[part].get(name), own[part].get(name), _NEGLIGIBLE * (part == "expressions")):
                raise OtherRun(difference.format(name))
    require_same_settings(stored["settings"], own["settings"])
    # One match is enough: naming the default sampler changes only "chosen", and new defaults only "assigned".
    if not any(_alike(stored[part], own[part]) for part in ("chosen", "assigned")):
        raise OtherRun("other samplers, or other settings of them")
    if not _alike(stored["init"], own["init"]):
        raise OtherRun("another init")


def require_same_names(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in (name for name in {**stored, **own} if (name in stored) != (name in own)):
        raise OtherRun(f"another model: {name!r} is in only one of the two")
    if list(stored) != list(own):
        raise OtherRun("another model: its variables were declared in another order")


def require_same_settings(stored: Mapping[str, str], own: Mapping[str, str]) -> None:
    for name in (name for name in stored if stored[name] != own.get(name, stored[name])):
        raise OtherRun(f"other settings: {name}={stored[name]}, not {own[name]}")


def require_same_labels(stored: Mapping[str, Array], own: Mapping[str, Array]) -> None:
    for dim in {**stored, **own}:
        then, now = stored.get(dim), own.get(dim)
        if then is None or now is None or len(then) != len(now):
            same = False
        elif then.dtype == now.dtype:
            same = np.allclose(then, now, 1e-14, 0) if then.dtype.kind == "f" else np.array_equal(then, now)
        else:
            same = canonical_labels(then) == canonical_labels(now)
        if not same:
            raise OtherRun(f"another model: the labels of dimension {dim!r} differ")


def _alike(stored: Any, own: Any, floor: float = 0) -> bool:
    """Whether the stored description is that of `own`, but for rounding and for what a release has renamed."""
    if isinstance(own, np.ndarray):
        numbers = isinstance(stored, list) and all(isinstance(item, float) for item in stored)
        return numbers and matches(stored, own, floor=floor)
    if isinstance(own, list) and isinstance(stored, list):
        return len(stored) == len(own) and all(_alike(*pair, floor) for pair in zip(stored, own))
    if isinstance(own, dict) and isinstance(stored, dict):
        if stored["class"] != own["class"] and is_defined(*stored["class"]):
            return False
        shared = {*stored["given"], *own["given"]} & stored["settings"].keys() & own["settings"].keys()
        return all(_alike(stored["settings"][name], own["settings"][name]) for name in shared)
    return bool(stored == own)


def is_defined(module: str, name: str) -> bool:
    """Whether a class still has this name. If not, it was renamed, which is no change of the user's."""
    return "<locals>" in name or getattr(getattr(sys.modules.get(module), name, None), "__name__", "") == name


def _described(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Any setting as text, arrays and lists. An object is a dict of its class, its settings and which were given."""
    if value is None or isinstance(value, bool | str | range | np.bool_):
        return str(value)
    if isinstance(value, int | float | np.number):
        return np.array(value, float)
    if isinstance(value, np.ndarray):
        return [str(value.shape), value if value.dtype.kind in "biuf" else [*map(str, value.flat)]]
    if id(value) in within:
        return "itself"
    inner = functools.partial(_described, within=(*within, id(value)))
    match value:
        case list() | tuple():
            return [*map(inner, value)]
        case Set():
            return sorted(map(str, value))
        case Mapping():
            return [inner(item) for item in sorted(value.items(), key=lambda item: str(item[0]))]
        case Tensor():
            return inner(value_of(value.node)) if value.node.constant else value.sources()
        case FunctionType():
            return [value.__name__, inner(_numbers_in(value))]
    if hasattr(value, "tocsr"):
        return inner([(matrix := value.tocsr()).indptr, matrix.indices, matrix.data])
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    defaults = {}
    if isinstance(value, Distribution):
        settings = {"parameters": {k: p.value for k, p in value.parameters.items()}, "of": value.components()}
    elif dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        settings = {name: getattr(value, name) for name in defaults}
    else:
        settings = {k: item for k, item in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return {
        "class": [type(value).__module__, type(value).__qualname__],
        "settings": {name: inner(item) for name, item in settings.items()},
        "given": [k for k, item in settings.items() if k not in defaults or repr(item) != repr(defaults[k])],
    }


def _numbers_in(function: FunctionType) -> list[Any]:
    """The numbers that a function holds or refers to, such as a proposal's scale."""
    found = inspect.getclosurevars(function)
    named = {**found.globals, **found.nonlocals}
    literals = sorted({item for item in function.__code__.co_consts if type(item) in (int, float)})
    values = [*literals, *(named[name] for name in sorted(named)), *(function.__defaults__ or ())]
    return [value for value in values if isinstance(value, int | float | np.number | np.ndarray)]
