"""Which discrete variables are summed out, and the model that is left."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl.compiler.cost import operation_count
from ppl.distributions import Categorical, Flat
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, evaluate, inputs_of, is_number, substitute, walk
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.summing.elimination import Elimination, eliminate
from ppl.modeling.rewrites.summing.tables import NotSummable
from ppl.modeling.variables import Derived, Factor, Likelihood, Variable
from ppl.native.memory import Array

DEAREST = 24
"""How many times the operations of its terms a sum may take. About that much is gained in effective draws."""
ALWAYS_AFFORDABLE = 100_000
"""Operations that count for little beside the fixed cost of a run."""
MOST_TOGETHER = 64
"""Variables that share terms. The time to sum them out grows as the square of their number."""


class Marginal(NamedTuple):
    """A `model` without some discrete variables, whose density is the sum of the original's over them."""

    model: Model
    draws: dict[str, Node]
    """A joint draw of them from their conditional, in terms of the other variables and the random stream."""
    log_probability: Node
    """Of that draw: what the original's log-density has more than this model's."""


class _Group(NamedTuple):
    """Discrete variables that share terms, and the names of those terms."""

    names: tuple[str, ...]
    terms: tuple[str, ...]


class _Sum(NamedTuple):
    eliminations: list[Elimination]
    terms: list[Node]


def worth_summing(model: Model, candidates: Collection[str]) -> list[str]:
    """Those of some discrete priors that can be summed out, and at a cost that pays."""
    continuous = [prior.node for prior in model.priors.values() if not prior.dist.support.discrete]
    if not continuous or not candidates:
        return []
    return model.cached(
        ("worth summing", frozenset(candidates)), lambda: _chosen(model, candidates, continuous)
    )


def _chosen(model: Model, candidates: Collection[str], continuous: Sequence[Node]) -> list[str]:
    groups = [group for group in _groups(model) if _is_eligible(model, group, candidates, continuous)]
    allowance = (operation_count(list(model.terms.values())) + ALWAYS_AFFORDABLE) / max(1, len(groups))
    names: list[str] = []
    for group in groups:
        if found := _summed(model, group):
            joint = operation_count([model.terms[name] for name in group.terms])
            names += group.names if operation_count(found.terms) <= DEAREST * joint + allowance else ()
    return names


def summed_out(model: Model, names: Collection[str]) -> Marginal:
    """The model without the variables that `worth_summing` named."""
    if not names:
        return Marginal(model, {}, const(0.0))
    return model.cached(("marginal", frozenset(names)), lambda: _marginal(model, names))


def _marginal(model: Model, names: Collection[str]) -> Marginal:
    groups = [group for group in _groups(model) if group.names[0] in names]
    replaced = {name for group in groups for name in group.terms}
    variables = dict[str, Variable]()
    for name, variable in model.variables.items():
        if isinstance(variable, Likelihood) and name in replaced:  # Other terms may read its data.
            variables[name] = replace(variable, dist=Flat(), term=const(0.0))
        elif name not in replaced and not isinstance(variable, Derived):
            variables[name] = variable
    drawn, log_probabilities = dict[Node, Node](), []
    for group in groups:
        found = _summed(model, group)
        assert found
        total = add_all([ops.to_float(movement.sum_over(term)) for term in found.terms])
        variables[group.names[0]] = Factor(group.names[0], total, ())
        own = dict[Node, Node]()
        for step in reversed(found.eliminations):
            own[step.variable], log_probability = substitute([step.draw, step.log_probability], own)
            log_probabilities.append(log_probability)
        drawn |= own
    draws = {name: drawn[prior.node] for name, prior in model.priors.items() if prior.node in drawn}
    return Marginal(Model(model.name, variables, model.dimensions), draws, add_all(log_probabilities))


def _groups(model: Model) -> list[_Group]:
    discrete = {name for name, prior in model.priors.items() if prior.dist.support.discrete}
    discrete |= model.latent_fields.keys()
    order = {name: k for k, name in enumerate(model.variables)}
    members = {
        name: {name} for name in discrete
    }  # Each group's variables and terms, shared by its variables.
    for name, term in model.terms.items():
        used = discrete.intersection([name, *model.depends_on([term])])
        if used:
            largest = max((members[own] for own in used), key=len)
            largest.add(name)
            for other in [members[own] for own in used if members[own] is not largest]:
                largest |= other
                members.update(dict.fromkeys(other & discrete, largest))
    distinct = {id(members[name]): members[name] for name in model.latents if name in discrete}
    listed = (sorted(group, key=order.__getitem__) for group in distinct.values())
    return [_Group(tuple(name for name in group if name in discrete), tuple(group)) for group in listed]


def _is_eligible(
    model: Model, group: _Group, candidates: Collection[str], continuous: Sequence[Node]
) -> bool:
    """Not if the prior of a variable that stays depends on the group: its coordinates need the group's values."""
    if len(group.names) > MOST_TOGETHER or any(name not in candidates for name in group.names):
        return False
    if any(
        name not in group.names and (name in model.priors or name in model.energies) for name in group.terms
    ):
        return False
    priors = [model.priors[name] for name in group.names]
    if any(p.dist.event_ndim or not np.isfinite(p.dist.support.bounds()).all() for p in priors):
        return False
    nodes = walk(model.terms[name] for name in group.terms)
    return not any(_is_switch(prior.node, nodes, continuous) for prior in priors)


def _is_switch(variable: Node, nodes: Sequence[Node], continuous: Sequence[Node]) -> bool:
    """Whether each element turns an unbounded coefficient of its own on and off, as in a spike-and-slab.

    Summed out, that leaves a spike that no gradient leads into or out of.
    """
    slabs = {x for x in continuous if x.shape == variable.shape and bounds(x)[0] == -np.inf}
    for node in nodes if slabs else ():
        off = node.op is ops.multiply or (node.op is ops.where and any(is_number(x, 0) for x in node.args))
        if off and not slabs.isdisjoint(node.args) and any(inputs_of([x]) == [variable] for x in node.args):
            return True
    return False


def _summed(model: Model, group: _Group) -> _Sum | None:
    return model.cached(("summed", group), lambda: _eliminate_all(model, group))


def _eliminate_all(model: Model, group: _Group) -> _Sum | None:
    """Children before their parents, where that works."""
    leaf = model.priors[group.names[0]]
    if len(group.terms) == 1 and type(leaf.dist) is Categorical:  # Nothing reads it, so its sum is 1.
        draw = leaf.dist.draw(Random(f"summed {leaf.name}"), leaf.shape)
        nodes = draw, leaf.dist.term(draw).sum(), leaf.dist.guarded(as_tensor(0.0))
        drawn, log_probability, valid = model.bind([x.node for x in nodes])
        return _Sum([Elimination(leaf.node, [valid], drawn, log_probability)], [valid])
    terms = _apart(model.terms[name] for name in group.terms)
    reads = {term: set(inputs_of([term])) for term in terms}
    pending, done = [model.priors[name].node for name in reversed(group.names)], list[Elimination]()
    probe = model.cached("probe", lambda: _probe(model))
    while pending:
        for variable in pending:
            try:
                done.append(eliminate(variable, [term for term in terms if variable in reads[term]], probe))
                break
            except NotSummable:
                continue
        else:
            return None
        pending.remove(variable)
        new = _apart(done[-1].terms) if pending else done[-1].terms
        reads |= {term: set(inputs_of([term])) for term in new}
        terms = [term for term in terms if variable not in reads[term]] + new
    return _Sum(done, terms)


def _apart(terms: Iterable[Node]) -> list[Node]:
    """Arrays with the same sum, none of which is itself a sum."""
    return [ops.to_float(ops.multiply(scale, values)) for scale, values in sums.weighted_terms(terms)]


def _probe(model: Model) -> dict[Node, Array]:
    """An ordinary value of each prior."""
    values: dict[Node, Array] = {}
    for prior in model.priors.values():
        support = prior.dist.support
        if support.discrete:
            values[prior.node] = np.full(prior.shape, np.clip(0, *support.bounds()))
        else:
            free = Tensor(const(np.full(support.free_shape(prior.shape), 0.1)))
            values[prior.node] = evaluate(model.bind([support.constrain(free)[0].node]), values)[0]
    return values
