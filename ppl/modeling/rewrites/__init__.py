"""Rewrites: from the user's model to one with the same posterior that is easier to sample, and the way back."""

from collections.abc import Callable, Collection

from ppl.modeling.joint import Model
from ppl.modeling.rewrites.noncentring import noncentre
from ppl.modeling.rewrites.rewritten import Rewritten

REWRITES: list[Callable[[Model, Collection[str]], Rewritten]] = [noncentre]
"""Each takes a model and the names of the variables that it must leave as they are. They apply in this order."""


def rewrite(model: Model, fixed: Collection[str] = ()) -> Rewritten:
    """The model that samplers work on. The variables in `fixed` stay on the user's scale."""
    result = Rewritten(model, {})
    for step in REWRITES:
        result = result.then(step(result.model, fixed))
    return result
