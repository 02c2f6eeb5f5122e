"""A model's variables as a directed graph with plates, for Graphviz."""

from collections.abc import Mapping
from typing import Any

from ppl.distributions.gaps import Gaps
from ppl.expressions.graph.node import Node, walk
from ppl.modeling.dimensions import Dimensions
from ppl.modeling.variables import Derived, Energy, Factor, Field, Likelihood, Prior, Variable


def picture(variables: Mapping[str, Variable], dimensions: Dimensions) -> Any:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError(
            "model.graph() needs Graphviz: pip install 'ppl-mcmc[graph]'. Drawing the picture also needs "
            "Graphviz's program dot, from your system's package manager or conda."
        ) from error

    def text(*lines: str) -> Any:
        """A label in which Graphviz finds no HTML, entity or escape sequence of the user's."""
        return graphviz.nohtml("\\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in lines))

    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(graph_attr=font, node_attr=font)
    ids = {name: f"v{k}" for k, name in enumerate(variables)}
    plates: dict[str, list[Variable]] = {}
    for variable in variables.values():
        plates.setdefault(_plate(variable, dimensions), []).append(variable)
    for k, (label, members) in enumerate(plates.items()):
        plate = graphviz.Digraph(f"cluster{k}") if label else graph
        for variable in members:
            plate.node(ids[variable.name], text(variable.name, _law(variable)), **_style(variable))
        if label:
            plate.attr(label=text(label), labeljust="r", labelloc="b", style="rounded")
            graph.subgraph(plate)
    # Of several names for one expression, the first declared stands for it.
    names = {
        v.node: v.name
        for v in reversed([*variables.values()])
        if not v.node.constant and not isinstance(v, Factor)
    }
    for variable in variables.values():
        graph.edges((ids[parent], ids[variable.name]) for parent in _parents(variable, names))
    return graph


def _parents(variable: Variable, names: Mapping[Node, str]) -> list[str]:
    """The nearest named variables that it is computed or drawn from."""
    if isinstance(variable, Prior | Likelihood):
        dist = variable.dist
        roots = (dist.dist if isinstance(dist, Gaps) and not dist.joint else dist).parameter_nodes()
    else:
        roots = [*variable.node.args] if names.get(variable.node) == variable.name else [variable.node]
        roots += [variable.beta] if isinstance(variable, Energy) else []
    reached = [*roots, *(arg for node in walk(roots, names) for arg in node.args)]
    return [*dict.fromkeys(names[node] for node in reached if node in names)]


def _plate(variable: Variable, dimensions: Dimensions) -> str:
    axes = zip(dimensions.axes(variable.dims), variable.shape)
    return " \N{MULTIPLICATION SIGN} ".join(
        f"{axis.name} ({size})" if axis else str(size) for axis, size in axes
    )


def _law(variable: Variable) -> str:
    if not isinstance(variable, Prior | Likelihood):
        return variable.noun
    dist = variable.dist
    return f"~ {type(dist.dist if isinstance(dist, Gaps) else dist).__name__}"


def _style(variable: Variable) -> dict[str, str]:
    if isinstance(variable, Likelihood | Field) and variable.data is not None:
        return {"style": "filled", "fillcolor": "gray85"}
    if isinstance(variable, Energy | Factor):
        return {"shape": "octagon"}
    return {"shape": "box"} if isinstance(variable, Derived) else {}
