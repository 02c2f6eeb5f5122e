"""Models made of a part of another."""

from collections.abc import Collection
from dataclasses import replace

from ppl.distributions import Flat
from ppl.expressions.graph.node import const, substitute
from ppl.modeling.joint import Model
from ppl.modeling.variables import ContinuousField, Energy, Prior, Variable


def fields_alone(
    model: Model, fields: Collection[str], energies: Collection[str], parameters: Collection[str]
) -> Model:
    """Some fields under these energies and nothing else, with no data of their own.

    The `parameters` become flat priors, for the caller to set. Whatever else the energies use must be observed.
    """
    variables = dict[str, Variable]()
    variables |= {n: Prior(n, model.variables[n].node, (), Flat(), const(0.0)) for n in parameters}
    variables |= {name: replace(model.fields[name], data=None) for name in fields}
    data = {model.variables[name].node: x for name, x in model.observed.items() if name not in variables}
    for name in (*fields, *energies):
        if isinstance(own := variables.get(name, model.variables[name]), Energy | ContinuousField):
            variables[name] = replace(own, term=substitute([own.term], data)[0])
    return Model(model.name, variables, model.dimensions)
