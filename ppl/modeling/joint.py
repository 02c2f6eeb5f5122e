"""A declared model: its named terms, and their sum at values on the user's scale."""

import difflib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType, UnionType
from typing import Any, TypeVar

import numpy as np

from ppl.compiler.program import Context, Program
from ppl.compiler.rolling import rolled_terms
from ppl.distributions.base import describe
from ppl.distributions.supports import principal
from ppl.expressions.graph import sums
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import Node, evaluate, inputs_of, substitute, walk
from ppl.expressions.graph.unused import idle_where_unused
from ppl.expressions.numpy_api.axes import axes_of, joined
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.debugging import Terms, term_fault
from ppl.modeling.dimensions import Dimensions
from ppl.modeling.picture import picture
from ppl.modeling.variables import (
    ContinuousField,
    Derived,
    DiscreteField,
    Energy,
    Factor,
    Field,
    Likelihood,
    Normaliser,
    Prior,
    RandomVariable,
    Term,
    Variable,
)
from ppl.native.memory import Array, aligned

T = TypeVar("T")


class Model:
    """What a `@ppl.model` function returns. It never changes, and threads may share it.

    Printing it lists its variables. `name` is the function's, and `latents` has the names of what is sampled.
    """

    def __init__(
        self,
        name: str,
        variables: Mapping[str, Variable],
        dimensions: Dimensions,
        definitions: Mapping[Node, Node] | None = None,
        arguments: Mapping[str, Array] | None = None,
    ) -> None:
        self.name, self.dimensions = name, dimensions
        self.arguments = dict(arguments or {})
        """The arrays that the model function was called with. They are for results, and are not pickled."""
        self.variables: Mapping[str, Variable] = MappingProxyType(dict(variables))
        self.definitions = dict(definitions or {})
        """After a rewrite: each variable that it replaced, as an expression in those that are left."""
        self.likelihoods = self._of_class(Likelihood)
        self.discrete_fields = self._of_class(DiscreteField)
        self.continuous_fields = self._of_class(ContinuousField)
        self.fields, self.energies = self._of_class(Field), self._of_class(Energy)
        self.factors, self.derived = self._of_class(Factor), self._of_class(Derived)
        self.distributed = {n: v for n, v in variables.items() if isinstance(v, Prior | Likelihood)}
        """The variables that have a distribution."""
        observable = [v for v in variables.values() if isinstance(v, Likelihood | Field)]
        self.observed = {v.name: v.data for v in observable if v.data is not None}
        """The data of the likelihoods and the observed fields."""
        self.priors = {n: v for n, v in self._of_class(Prior).items() if n not in self.observed}
        """The latent variables that have a distribution. A continuous field is one: its energies weight that."""
        self.latents = tuple(
            n for n, v in variables.items() if isinstance(v, Prior | Field) and n not in self.observed
        )
        self.latent_fields = {name: self.fields[name] for name in self.latents if name in self.fields}
        self.recordable = tuple(
            n
            for n, v in variables.items()
            if not isinstance(v, Likelihood | Factor) and n not in self.observed
        )
        """What a draw can hold: the latent variables, the energies and the derived quantities."""
        self._bindings = {
            variables[name].node: data for name, data in self.observed.items()
        } | self.definitions
        self._names = {v.node: name for name, v in variables.items() if isinstance(v, RandomVariable)}
        self._cache: dict[Hashable, Any] = {}
        self._lock, self._owner = threading.RLock(), True
        gaps = {v.node: v.name for v in self.likelihoods.values() if v.incomplete and not v.imputed}
        if gaps:
            for variable in variables.values():
                uses = [variable.term] if isinstance(variable, Term) else [variable.node]
                if used := next((gaps[node] for node in walk(uses) if node in gaps), None):
                    raise ValueError(
                        f"{variable.noun} {variable.name!r} uses {used!r}, which has missing values or censored ones. "
                        f"Declare {used!r} with missing='impute', which makes them latent."
                    )

    def _of_class(self, cls: type[T]) -> dict[str, T]:
        return {name: variable for name, variable in self.variables.items() if isinstance(variable, cls)}

    def names_of(self, kinds: UnionType) -> list[str]:
        """The names of the variables of these classes."""
        return [name for name, variable in self.variables.items() if isinstance(variable, kinds)]

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something from the model once, whichever thread asks first."""
        with self._lock:
            if key not in self._cache:
                self._cache[key] = build()
            result: T = self._cache[key]
            return result

    def alias(self) -> "Model":
        """The same model, for what lies in its cache to refer to. Only the original keeps that cache filled.

        So the cache's cycles end with the original, and its data are freed without the cyclic collector.
        """
        alias = object.__new__(type(self))
        vars(alias).update(vars(self), _owner=False)
        return alias

    def __del__(self) -> None:
        if vars(self).get("_owner"):
            self._cache.clear()

    def bind(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions with the observed data, and any `definitions`, in place of their variables."""
        return substitute(nodes, self._bindings) if self._bindings else list(nodes)

    @functools.cached_property
    def terms(self) -> dict[str, Node]:
        """Each named term of the log-density, event by event, as an expression in the latent variables."""
        terms = {name: v.term for name, v in self.variables.items() if isinstance(v, Term)}
        return dict(zip(terms, idle_where_unused(self.bind(list(terms.values())))))

    def depends_on(self, nodes: Iterable[Node]) -> list[str]:
        """The names of the variables in some expressions."""
        return [self._names[node] for node in inputs_of(nodes) if node in self._names]

    @functools.cached_property
    def normalisers(self) -> tuple[Normaliser, ...]:
        """One for each group of fields that energies tie together."""
        groups: list[set[str]] = []
        for name, energy in self.energies.items():
            if not energy.term.constant:
                group = {name, *self.depends_on([energy.term])}
                measures = [field.term for own, field in self.continuous_fields.items() if own in group]
                group.update(self.depends_on(measures))
                joined = [g for g in groups if not self.fields.keys().isdisjoint(g & group)]
                groups = [g for g in groups if g not in joined] + [group.union(*joined)]
        classes = self.fields, self.energies, [name for name in self.priors if name not in self.fields]
        return tuple(Normaliser(*(tuple(n for n in names if n in g) for names in classes)) for g in groups)

    def require_data(self, verb: str) -> None:
        for name in self.likelihoods:
            if name not in self.observed:
                raise ValueError(
                    f"{verb} needs data, but likelihood {name!r} has None. "
                    "A model without data is for ppl.simulate and ppl.predict."
                )

    def require_constant_normaliser(self, who: str, names: Iterable[str] | None = None) -> None:
        """Refuse to treat a field's Z as constant in these latent variables (by default, all) if it is not."""
        moved = set(self.latents if names is None else names)
        for group in self.normalisers:
            for name in group.latents:
                if name in moved:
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
            kind = f"is a {self.variables[name].noun}" if name in self.variables else "is not in the model"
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
            joined(self.dimensions.axes(variable.dims), axes_of(value), f"The value of {name!r} in {where}")
            levels = variable.support if isinstance(variable, DiscreteField) else None
            if (bad := levels.violations(array) if levels else ~np.isfinite(array)).any():
                rule = levels or "finite"
                raise ValueError(
                    f"{where} gives {name!r} the value {first(bad, array)}, which is not {rule}."
                )
            if isinstance(variable, ContinuousField) and variable.has_angles:
                array = principal(array)
            checked[name] = np.broadcast_to(array, variable.shape)
        return checked

    def log_density(self, values: Mapping[str, Any]) -> float:
        """The joint log-density at a value for each latent variable; constants included, but for a field's Z."""
        return self._evaluate(values, "log_density", ())[0]

    def gradient(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The log-density's derivative in each continuous latent variable, on the user's scale.

        It is NaN where the log-density is not finite.
        """
        names = [name for name, prior in self.priors.items() if prior.node.dtype == "float"]
        value, gradients = self._evaluate(values, "gradient", names)
        return {
            name: (part if np.isfinite(value) else part * np.nan)[()] for name, part in zip(names, gradients)
        }

    def log_density_terms(self, values: Mapping[str, Any]) -> Terms:
        """Each named term of `log_density`, as a dict, at a value for each latent variable.

        Its `faults` explain the terms that are not finite, such as by the parameter that left its range.
        """
        self.require_data("log_density_terms")
        point = {self.variables[name].node: x for name, x in self._point(values, "log_density_terms").items()}

        def at_point(nodes: Sequence[Node]) -> list[Array]:
            return evaluate(self.bind(nodes), point)

        totals, faults = {}, {}
        for name, term in zip(self.terms, evaluate([*self.terms.values()], point)):
            variable = self.variables[name]
            fractional = variable.node.dtype == "int" and np.any(point.get(variable.node, 0) % 1)
            with np.errstate(all="ignore"):
                totals[name] = float(term.sum())
            if fractional or not np.isfinite(totals[name]):
                totals[name], faults[name] = -np.inf, term_fault(variable, term, at_point)
        return Terms(totals, faults)

    def graph(self) -> Any:
        """The variables and what each depends on, with plates, as a `graphviz.Digraph`. It needs the extra `graph`."""
        return picture(self.variables, self.dimensions)

    def _point(self, values: Mapping[str, Any], verb: str) -> dict[str, Array]:
        if isinstance(values, Mapping):  # A mode or a draw holds derived quantities too.
            values = {k: v for k, v in values.items() if k not in self.derived and k not in self.energies}
        checked = self.given(values, verb)
        if absent := [name for name in self.latents if name not in checked]:
            raise ValueError(f"{verb} needs a value for {', '.join(map(repr, absent))}.")
        return checked

    def _evaluate(
        self, values: Mapping[str, Any], verb: str, names: Sequence[str]
    ) -> tuple[float, list[Array]]:
        def build() -> tuple[Context, dict[str, Array]]:
            self.require_data(verb)
            self.require_constant_normaliser(verb)
            density = sums.total(rolled_terms(sums.weighted_terms(self.terms.values())))
            gradients = gradient(density, [self.variables[name].node for name in names])
            cells = {name: aligned(self.variables[name].shape) for name in self.latents}
            program = Program(value=density, outputs=gradients)
            return program.bind({self.variables[name].node: cell for name, cell in cells.items()}), cells

        context, cells = self.cached(verb, build)
        checked = self._point(values, verb)
        with self._lock:
            for name, cell in cells.items():
                cell[...] = checked[name]
            value = context()
            gradients = [output.copy() for output in context.outputs]
        whole = all(
            (v == np.floor(v)).all() for k, v in checked.items() if self.variables[k].node.dtype == "int"
        )
        return value if whole else -np.inf, gradients

    def __reduce__(self) -> tuple[Any, ...]:
        variables = self.variables.values()
        roots = [*(v.node for v in variables), *(v.term for v in variables if isinstance(v, Term))]
        roots += [node for v in self.distributed.values() for node in v.dist.parameter_nodes()]
        roots += [v.unweighted for v in self.likelihoods.values()]
        return _unpickle, (walk(roots), self.name, dict(self.variables), self.dimensions)

    def __repr__(self) -> str:
        rows = [(v.noun, _label(v, self.dimensions), _law(v)) for v in self.variables.values()]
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
    match variable:
        case ContinuousField():
            return f"~ {variable.dist!r} on {variable.graph!r}" + ", observed" * (variable.data is not None)
        case Prior():
            return f"~ {variable.dist!r}" + ", non-centred" * bool(variable.noncentered)
        case Likelihood(missing=missing):
            note = ", no data" * (variable.data is None) if missing is None else f", {missing.sum()} missing"
            note += ", censored" * (variable.interval is not None) + ", weighted" * (
                variable.weights is not None
            )
            return f"~ {variable.dist!r}{note}"
        case DiscreteField(support=support):
            values = ", ".join(f"{value:g}" for value in support.values[:8]) + ", ..." * (len(support) > 8)
            return f"in {{{values}}} on {variable.graph!r}" + ", observed" * (variable.data is not None)
        case Energy():
            return f"= {describe(Tensor(variable.node))}, beta={describe(Tensor(variable.beta))}"
    return f"= {describe(Tensor(variable.node))}"
