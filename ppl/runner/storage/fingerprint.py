"""Whether a checkpoint is of this run: digests of the model, the data and the settings.

They hold no address, hash seed or module path, so every process finds the same. They cover what the user
wrote, not the densities that this release builds from it, so a later release usually finds the same too.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.expressions.graph.node import Const, Node, value_of, walk
from ppl.expressions.graph.ops import Elementwise
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.graphs import Graph
from ppl.modeling.variables import Factor, Field, Prior, Variable
from ppl.runner.job import Job

SETTINGS = ("chains", "seed", "warmup", "thin", "keep", "average", "save_warmup")
_ADVICE = "Nothing in it was changed. Repeat the call that made it, or give another path to start afresh."


def fingerprint(job: Job) -> dict[str, Any]:
    """Plain data, as JSON gives it back."""
    digest, variables = _Digest(), job.model.variables
    labels = job.model.dimensions.labels
    return {
        "settings": {name: repr(getattr(job, name)) for name in SETTINGS},
        "init": digest(list(job.inits)),
        "samplers": _Digest(surroundings=True)([list(block) for block in job.assigned]),
        "variables": {
            name: digest([v.noun, v.shape, v.dims, [labels.get(d) for d in v.dims], *_options(v)])
            for name, v in variables.items()
        },
        "data": {name: digest(value_of(data)) for name, data in job.model.observed.items()},
        "expressions": {name: digest(_expressions(v)) for name, v in variables.items()},
    }


def _options(v: Variable) -> list[Any]:
    return [v.support.values if isinstance(v, Field) else (), isinstance(v, Prior) and v.noncentered]


def _expressions(v: Variable) -> list[Any]:
    term = v.term if isinstance(v, Factor) else None
    return [getattr(v, "dist", v.node), term, getattr(v, "beta", None), getattr(v, "graph", None)]


def require_same_run(
    folder: Path, stored: Mapping[str, Any], own: Mapping[str, Any], same_release: bool
) -> None:
    """Another release may spell an expression differently. There, `require_same_density` stands in."""

    def refuse(difference: str) -> ValueError:
        return ValueError(f"The checkpoint {folder} was made with {difference}. {_ADVICE}")

    parts = {"variables": "another model: {!r} differs", "data": "other data for {!r}"}
    if same_release:
        parts["expressions"] = "another model or other data: what {!r} is computed from differs"
    for part, difference in parts.items():
        for name in {**stored[part], **own[part]}:
            if stored[part].get(name) != own[part].get(name):
                raise refuse(difference.format(name))
    if list(stored["variables"]) != list(own["variables"]):
        raise refuse("another model: its variables were declared in another order")
    for name, value in stored["settings"].items():
        if value != own["settings"][name]:
            raise refuse(f"other settings: {name}={value}, not {own['settings'][name]}")
    for part, difference in (
        ("samplers", "other samplers, or other settings of them"),
        ("init", "another init"),
    ):
        if stored[part] != own[part]:
            raise refuse(difference)


def require_same_density(folder: Path, stored: Sequence[float], found: Sequence[float]) -> None:
    """This sees what no digest can: inside Python functions, and users' own distributions."""
    for chain, (then, now) in enumerate(zip(stored, found)):
        if not np.isclose(then, now, rtol=1e-10, atol=1e-10, equal_nan=True):
            raise ValueError(
                f"The checkpoint {folder} was made with another model or other data: where chain {chain} "
                f"stopped, the log-density was {then!r} and is now {now!r}. {_ADVICE}"
            )


class _Digest:
    """A digest of any value, by its contents. With `surroundings`, a function's include the numbers it uses."""

    def __init__(self, surroundings: bool = False) -> None:
        self._surroundings = surroundings
        self._nodes: dict[Node, str] = {}
        self._open: set[int] = set()

    def __call__(self, value: Any) -> str:
        if isinstance(value, Node):
            for node in walk([value], self._nodes):
                self._nodes[node] = self([node.op, node.shape, [self._nodes[arg] for arg in node.args]])
            return self._nodes[value]
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None or isinstance(value, bool | int | float | str | range):
            return repr(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            digest = hashlib.sha256(repr(value.shape).encode())
            digest.update(np.ascontiguousarray(value, "<f8").reshape(-1).data)
            return digest.hexdigest()[:32]
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        text = ",".join(map(self, self._parts(value)))
        self._open.remove(id(value))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _parts(self, value: Any) -> Sequence[Any]:
        kind = type(value).__name__
        match value:
            case list() | tuple():
                return value
            case Set():
                return sorted(map(self, value))
            case Mapping():
                return sorted(self([key, item]) for key, item in value.items())
            case np.ndarray():
                return [str(item) for item in value.flat]
            case Const():
                return [value.value]
            case Elementwise():
                return [value.name]
            case Tensor():
                return [value.node]
            case Graph():
                return [value.n, value.edges]
            case Distribution():
                return [kind, {name: p.value for name, p in value.parameters.items()}, value.components()]
            case FunctionType():
                numbers = [item for item in value.__code__.co_consts if type(item) in (int, float)]
                return [value.__name__, set(numbers), _numbers_around(value) if self._surroundings else None]
            case type():
                return [value.__name__]
        if hasattr(value, "tocsr"):
            return [(matrix := value.tocsr()).indptr, matrix.indices, matrix.data]
        if dataclasses.is_dataclass(value):
            # A setting at its default is left out, so that a release may add one.
            fields = [(field, self(getattr(value, field.name))) for field in dataclasses.fields(value)]
            return [kind, {field.name: own for field, own in fields if own != self(field.default)}]
        if callable(value) and hasattr(value, "__name__"):
            return [value.__name__]
        return [
            kind,
            {k: item for k, item in getattr(value, "__dict__", {}).items() if not k.startswith("_")},
        ]


def _numbers_around(function: FunctionType) -> list[Any]:
    found = inspect.getclosurevars(function)
    named = {**found.globals, **found.nonlocals}
    values = [*(named[name] for name in sorted(named)), *(function.__defaults__ or ())]
    return [value for value in values if isinstance(value, int | float | np.number | np.ndarray)]
