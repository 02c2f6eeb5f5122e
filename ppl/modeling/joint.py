"""A declared model: its named terms, and their sum at values on the user's scale."""

import difflib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.compiler.rolling import rolled_pieces
from ppl.distributions.base import describe
from ppl.expressions.graph import sums
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import Node, input_names, substitute, walk
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.dimensions import Dimensions
from ppl.modeling.variables import Normaliser, Variable
from ppl.native.memory import Array, aligned

T = TypeVar("T")


class Model:
    """What a `@ppl.model` function returns. It never changes, and threads may share it."""

    def __init__(self, name: str, variables: Mapping[str, Variable], dimensions: Dimensions) -> None:
        self.name = name
        self.variables: Mapping[str, Variable] = MappingProxyType(dict(variables))
        self.dimensions = dimensions
        self.latents = tuple(name for name, variable in variables.items() if variable.latent)
        self._data = {v.node: v.data for v in variables.values() if v.data is not None}
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()
        gaps = {v.node: v.name for v in variables.values() if v.missing is not None}
        for variable in variables.values() if gaps else ():
            uses = [variable.term] if variable.term else [variable.node] * (variable.kind == "derived")
            if used := next((gaps[node] for node in walk(uses) if node in gaps), None):
                raise ValueError(
                    f"{variable.kind} {variable.name!r} uses {used!r}, which has missing values. "
                    "Declare those as a prior, and join them to the data with np.where."
                )

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something from the model once, whichever thread asks first."""
        with self._lock:
            if key not in self._cache:
                self._cache[key] = build()
            result: T = self._cache[key]
            return result

    def bind(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions with the observed data in place of their variables."""
        return substitute(nodes, self._data)

    @functools.cached_property
    def terms(self) -> dict[str, Node]:
        """Each named term of the log-density, event by event, as an expression in the latent variables."""
        terms = {
            name: variable.term for name, variable in self.variables.items() if variable.term is not None
        }
        return dict(zip(terms, self.bind(list(terms.values()))))

    def depends_on(self, nodes: Iterable[Node]) -> list[str]:
        """The names of the variables in some expressions."""
        return input_names(nodes)

    @functools.cached_property
    def normalisers(self) -> tuple[Normaliser, ...]:
        """One for each group of fields that energies tie together."""
        groups: list[set[str]] = []
        for name, variable in self.variables.items():
            if variable.kind == "energy" and variable.term is not None and not variable.term.constant:
                group = {name, *self.depends_on([variable.term])}
                joined = [g for g in groups if any(self.variables[n].kind == "field" for n in g & group)]
                groups = [g for g in groups if g not in joined] + [group.union(*joined)]

        def members(group: set[str], kind: str) -> tuple[str, ...]:
            return tuple(name for name, v in self.variables.items() if name in group and v.kind == kind)

        return tuple(Normaliser(*(members(g, kind) for kind in ("field", "energy", "prior"))) for g in groups)

    def require_data(self, verb: str) -> None:
        for variable in self.variables.values():
            if variable.kind == "likelihood" and variable.data is None:
                raise ValueError(
                    f"{verb} needs data, but likelihood {variable.name!r} has None. "
                    "A model without data is for ppl.simulate and ppl.predict."
                )

    def require_constant_normaliser(self, who: str, names: Iterable[str] | None = None) -> None:
        """Refuse to treat a field's Z as constant in these latent variables (by default, all) if it is not."""
        moved = set(self.latents if names is None else names)
        for group in self.normalisers:
            for name in (name for name in group.latents if name in moved):
                raise ValueError(
                    f"{name!r} is inside an energy of field {group.fields[0]!r}, so that field's normalising "
                    f"constant Z depends on it. {who} cannot account for Z; ppl.sample with the "
                    f"'exchange' sampler, the default for {name!r}, can."
                )

    def lookup(self, name: str, among: Iterable[str], where: str) -> Variable:
        """The variable that a user named, or an error that suggests the nearest."""
        among = among if isinstance(among, Mapping) else dict.fromkeys(among)
        if name not in among:
            near = difflib.get_close_matches(str(name), list(among), 1)
            listed = ", ".join(map(repr, list(among)[:12])) + ", ..." * (len(among) > 12)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {listed}."
            kind = f"is a {self.variables[name].kind}" if name in self.variables else "is not in the model"
            raise ValueError(f"{where} names {name!r}, which {kind}. {hint}")
        return self.variables[name]

    def given(
        self, values: Mapping[str, Any], where: str, among: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """A user's values for some variables (by default, latent ones), checked and given their shapes."""
        if not isinstance(values, Mapping):
            raise TypeError(f"{where} must be a dict from names to values, not {type(values).__name__}.")
        allowed, checked = dict.fromkeys(self.latents if among is None else among), {}
        for name, value in values.items():
            variable = self.lookup(name, allowed, where)
            array = as_array(value, f"value of {name!r} in {where}")
            if array.shape not in ((), variable.shape):
                raise ValueError(f"{where} gives {name!r} shape {array.shape}, but it has {variable.shape}.")
            if (bad := ~np.isin(array, variable.values) if variable.values else ~np.isfinite(array)).any():
                rule = f"in {list(variable.values)}" if variable.values else "finite"
                raise ValueError(
                    f"{where} gives {name!r} the value {first(bad, array)}, which is not {rule}."
                )
            checked[name] = np.broadcast_to(array, variable.shape)
        return checked

    def log_density(self, values: Mapping[str, Any]) -> float:
        """The joint log-density at a value for each latent variable; constants included, but for a field's Z."""
        return self._evaluate(values, "log_density", ())[0]

    def gradient(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The log-density's derivative in each continuous latent variable, on the user's scale.

        It is NaN where the log-density is not finite.
        """
        names = [n for n in self.latents if self.variables[n].kind == "prior"]
        names = [name for name in names if self.variables[name].node.dtype == "float"]
        value, slopes = self._evaluate(values, "gradient", names)
        return {
            name: (slope if np.isfinite(value) else slope * np.nan)[()] for name, slope in zip(names, slopes)
        }

    def _evaluate(
        self, values: Mapping[str, Any], verb: str, names: Sequence[str]
    ) -> tuple[float, list[Array]]:
        def build() -> tuple[Context, dict[str, Array]]:
            self.require_data(verb)
            self.require_constant_normaliser(verb)
            density = sums.total(rolled_pieces(sums.pieces(self.terms.values())))
            slopes = gradient(density, [self.variables[name].node for name in names])
            cells = {name: aligned(self.variables[name].shape) for name in self.latents}
            program = Program(value=density, outputs=slopes)
            return program.bind({self.variables[name].node: cell for name, cell in cells.items()}), cells

        context, cells = self.cached(verb, build)
        if isinstance(values, Mapping):  # A mode or a draw holds derived quantities too.
            recorded = ("derived", "energy")
            values = {
                k: v
                for k, v in values.items()
                if k not in self.variables or self.variables[k].kind not in recorded
            }
        checked = self.given(values, verb)
        if absent := [name for name in self.latents if name not in checked]:
            raise ValueError(f"{verb} needs a value for {', '.join(map(repr, absent))}.")
        with self._lock:
            for name, cell in cells.items():
                cell[...] = checked[name]
            value = context()
            slopes = [output.copy() for output in context.outputs]
        whole = all(
            (v == np.floor(v)).all() for k, v in checked.items() if self.variables[k].node.dtype == "int"
        )
        return value if whole else -np.inf, slopes

    def __reduce__(self) -> tuple[Any, ...]:
        roots = [node for v in self.variables.values() for node in (v.node, v.term) if node is not None]
        roots += [
            parameter.value.node
            for v in self.variables.values()
            for member in (v.dist.family() if v.dist else ())
            for parameter in member.parameters.values()
        ]
        return _unpickle, (walk(roots), self.name, dict(self.variables), self.dimensions)

    def __repr__(self) -> str:
        rows = [(str(v.kind), _label(v, self.dimensions), _law(v)) for v in self.variables.values()]
        rows = rows if len(rows) <= 40 else [*rows[:30], ("...", f"{len(rows) - 35} more", ""), *rows[-5:]]
        width = max((len(label) for _, label, _ in rows), default=0)
        return "\n".join(
            [f"Model {self.name}", *(f"  {k:<10} {n:<{width}} {law}".rstrip() for k, n, law in rows)]
        )


def _unpickle(_: list[Node], name: str, variables: Mapping[str, Variable], dimensions: Dimensions) -> Model:
    return Model(name, variables, dimensions)


def _label(variable: Variable, dimensions: Dimensions) -> str:
    automatic = f"{variable.name}_dim_"
    axes = [f"{'' if d.startswith(automatic) else d + ': '}{dimensions.sizes[d]}" for d in variable.dims]
    return variable.name + (f"[{', '.join(axes)}]" if axes else "")


def _law(variable: Variable) -> str:
    if variable.dist is not None:
        notes = ", non-centred" * variable.noncentered
        notes += ", no data" * (variable.kind == "likelihood" and variable.data is None)
        notes += "" if variable.missing is None else f", {variable.missing.sum()} missing"
        return f"~ {variable.dist!r}{notes}"
    if variable.kind == "field":
        values = ", ".join(f"{value:g}" for value in variable.values[:8]) + ", ..." * (
            len(variable.values) > 8
        )
        return f"in {{{values}}} on {variable.graph!r}" + ", observed" * (variable.data is not None)
    beta = "" if variable.beta is None else f", beta={describe(Tensor(variable.beta))}"
    return f"= {describe(Tensor(variable.node))}{beta}"
