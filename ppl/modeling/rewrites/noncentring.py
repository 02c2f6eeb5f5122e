"""The non-centred parameterisation (Papaspiliopoulos, Roberts and Sköld, 2007): x = location + scale * z."""

from collections.abc import Collection

from ppl.modeling.joint import Model
from ppl.modeling.rewrites.rewritten import Rewritten, change_variables


def noncentre(model: Model, fixed: Collection[str]) -> Rewritten:
    chosen = [
        prior
        for name, prior in model.priors.items()
        if name not in fixed
        and (prior.dist.prefers_noncentred if prior.noncentered is None else prior.noncentered)
    ]
    return change_variables(model, {prior.name: prior.dist.standardized() for prior in chosen})
