"""What a rewrite returns, and the change of variables that most rewrites are made of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ppl.distributions.base import Standardized
from ppl.expressions.graph.node import Node, placeholder, substitute
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Prior


class Rewritten(NamedTuple):
    """A model whose latent variables have the names of the original's, but may stand for other quantities."""

    model: Model
    inverse: Mapping[Node, Node]
    """Each new variable as an expression in the original ones. It is what `init` goes through."""

    def back(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions in the original variables, as expressions in the new ones."""
        return self.model.bind(nodes)

    def then(self, later: "Rewritten") -> "Rewritten":
        composed = substitute(list(later.inverse.values()), self.inverse)
        return Rewritten(later.model, {**self.inverse, **dict(zip(later.inverse, composed))})


def change_variables(model: Model, changes: Mapping[str, Standardized]) -> Rewritten:
    """Replace each named prior x by a z with the law `standard`, and define x as `to_value(z)`.

    That must give x its declared law, given the variables before it. No Jacobian is needed.
    """
    if not changes:
        return Rewritten(model, {})
    variables, definitions, inverse = dict(model.variables), dict[Node, Node](), {}
    for name in (name for name in model.priors if name in changes):
        old, (standard, to_value, to_standard) = model.priors[name], changes[name]
        # Equal nodes are one object, so z needs an Input that no earlier rewrite has used.
        new = placeholder(
            f"{name}/{len(model.definitions)}", old.shape, old.node.dtype, standard.support.bounds()
        )
        variables[name] = Prior(name, new, old.dims, standard, standard.term(Tensor(new)).node, False)
        definitions[old.node] = substitute(model.bind([to_value(Tensor(new)).node]), definitions)[0]
        inverse[new] = to_standard(Tensor(old.node)).node
    earlier = dict(zip(model.definitions, substitute(list(model.definitions.values()), definitions)))
    return Rewritten(Model(model.name, variables, model.dimensions, earlier | definitions), inverse)
