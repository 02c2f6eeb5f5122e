"""Finding the pairwise form of a field's conditional density."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import Node, const, value_of
from ppl.lowering.discrete.forms import Pairwise
from ppl.lowering.discrete.layers import Layers
from ppl.lowering.discrete.products import Expansion, Product, Scale, site_table
from ppl.lowering.discrete.terms import Reader, levels_of
from ppl.lowering.discrete.totals import take_total
from ppl.modeling.graphs import Graph, Lattice
from ppl.modeling.variables import EdgeEnds
from ppl.native.memory import address_of, aligned, aligned_copy

if TYPE_CHECKING:
    from ppl.lowering.density import Density
    from ppl.lowering.replica import Replica


class _Analysis(NamedTuple):
    fixed: dict[str, Any]
    changing: dict[str, Node]
    program: Program | None


def pairwise_form(replica: "Replica", name: str) -> Pairwise | None:
    """The form of a field, with its arrays at the replica's current values; None if it has none."""
    analysis = replica.density.cached(("pairwise", name), lambda: _analyse(replica.density, name))
    if analysis is None:
        return None
    shared: dict[Any, Any] = replica.density.cached(("pairwise tables", name), dict)
    out = aligned(sum(node.size for node in analysis.changing.values() if not node.constant))
    arrays, start = {}, 0
    for key, node in analysis.changing.items():
        if node.constant:
            arrays[key] = aligned_copy(value_of(node))
        else:
            arrays[key], start = out[start : start + node.size].reshape(node.shape), start + node.size
    refresh = replica.bind(analysis.program) if analysis.program else None
    if refresh:
        refresh(0, address_of(out))
    return Pairwise(**analysis.fixed, **arrays, refresh=refresh, out=out, shared=shared)  # type: ignore[arg-type]


def pairwise_terms(density: "Density", name: str) -> tuple[Lattice | Graph, list[sums.WeightedTerm]] | None:
    """The form's graph, and the form as an expression. None if there is none, or if it has a total."""
    analysis = density.cached(("pairwise", name), lambda: _analyse(density, name))
    if analysis is None or "scores" in analysis.fixed:
        return None
    codes, graph, site = (
        movement.ravel(density.space.raw[name]),
        analysis.fixed["graph"],
        analysis.changing["site"],
    )
    u, v = (
        movement.take(density.space.raw[name], Node(EdgeEnds(graph, side), (), (graph.n_edges,), "int"))
        for side in (0, 1)
    )
    rows, q = site.shape
    terms = [sums.WeightedTerm(const(1), movement.take(site, ops.add(codes, const(q * np.arange(rows)))))]
    for k, (weights, table) in enumerate(zip(analysis.fixed["weights"], analysis.fixed["tables"])):
        strength = movement.read(analysis.changing["strengths"], movement.Strided(k, ()), ())
        entries = movement.take(const(table), ops.add(ops.multiply(u, q), v))
        terms.append(sums.WeightedTerm(strength, ops.strong_multiply(const(weights), entries)))
    return graph, terms


def _analyse(density: "Density", name: str) -> _Analysis | None:
    raw, reader = density.space.raw[name], Reader([density.space.raw[name]])
    expansion, q = Expansion(reader), len(levels_of(raw))
    terms = [term for term in density.conditional([name]) if any(map(reader.moves, term))]
    total, rest = take_total(expansion, raw, terms)
    by_scale: dict[Scale, list[Product]] = defaultdict(list)
    graph = density.space.model.fields[name].whole_graph
    # The sweeps of a lattice know only the grids, whose steps are 0 or 1 along each axis.
    layers = Layers(raw, Graph(graph.n, graph.edges) if isinstance(graph, Lattice) and graph.bonds else graph)
    for term in rest:
        if (products := expansion.products(term)) is None:
            return None
        for product in products:
            if len(product.term.ends or ()) == 2:
                by_scale[product.scale].append(product)
            else:
                layers.site_parts[product.scale].append(product.site_part())
    if not all(layers.add(scale, products) for scale, products in by_scale.items()):
        return None
    graph, found = layers.place(q)
    site = site_table([], raw)
    for scale, parts in layers.site_parts.items():
        site = ops.add(site, ops.strong_multiply(expansion.scale(scale), site_table(parts, raw)))
    strengths = [movement.reshape(expansion.scale(layer.scale), (1,)) for layer in found]
    changing = {
        "site": movement.view(sums.defined(site), np.transpose),
        "strengths": movement.concatenate(strengths) if found else const(np.zeros(0)),
        "penalty": total.pop("penalty", const(np.zeros(1))),
    }
    weights = np.zeros((len(found), max((len(layer.weights) for layer in found), default=1)))
    for row, layer in zip(weights, found):
        row[:] = layer.weights
    tables = np.array([layer.table for layer in found]).reshape(-1, q, q)
    written = [movement.ravel(node) for node in changing.values() if not node.constant]
    program = Program(vector=movement.concatenate(written)) if written else None
    return _Analysis({"graph": graph, "weights": weights, "tables": tables, **total}, changing, program)
