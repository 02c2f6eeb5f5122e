"""The built-in samplers. Each is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl.samplers.exchange import Exchange
    from ppl.samplers.field import FieldSampler
    from ppl.samplers.gibbs import Gibbs
    from ppl.samplers.metropolis import Metropolis
    from ppl.samplers.nuts import NUTS
    from ppl.samplers.random_walk import RandomWalk
    from ppl.samplers.single_site import SingleSite
    from ppl.samplers.slice import Slice
    from ppl.samplers.smc import SMC
    from ppl.samplers.swap import Swap
    from ppl.samplers.swendsen_wang import SwendsenWang
    from ppl.samplers.tempering import Tempering
    from ppl.samplers.wolff import Wolff

_MODULES = {
    "Exchange": "exchange",
    "FieldSampler": "field",
    "Gibbs": "gibbs",
    "Metropolis": "metropolis",
    "NUTS": "nuts",
    "RandomWalk": "random_walk",
    "SMC": "smc",
    "SingleSite": "single_site",
    "Slice": "slice",
    "Swap": "swap",
    "SwendsenWang": "swendsen_wang",
    "Tempering": "tempering",
    "Wolff": "wolff",
}
__all__ = [
    "NUTS",
    "SMC",
    "Exchange",
    "FieldSampler",
    "Gibbs",
    "Metropolis",
    "RandomWalk",
    "SingleSite",
    "Slice",
    "Swap",
    "SwendsenWang",
    "Tempering",
    "Wolff",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"ppl.samplers has no {name!r}. It has {', '.join(_MODULES)}.")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
