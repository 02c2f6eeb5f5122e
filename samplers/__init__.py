"""The built-in samplers. Each is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl.samplers.discrete.field import FieldSampler
    from ppl.samplers.discrete.local import Gibbs, SingleSite
    from ppl.samplers.discrete.swap import Swap
    from ppl.samplers.discrete.swendsen_wang import SwendsenWang
    from ppl.samplers.discrete.wolff import Wolff
    from ppl.samplers.exchange import Exchange
    from ppl.samplers.independence import Independence
    from ppl.samplers.metropolis import Metropolis
    from ppl.samplers.nuts import NUTS
    from ppl.samplers.pathfinder import Pathfinder
    from ppl.samplers.random_walk import RandomWalk
    from ppl.samplers.slice import Slice
    from ppl.samplers.spins.sampler import Spins
    from ppl.samplers.tempered.multicanonical import Multicanonical
    from ppl.samplers.tempered.smc import SMC
    from ppl.samplers.tempered.tempering import Tempering

_MODULES = {
    "Exchange": "exchange",
    "FieldSampler": "discrete.field",
    "Gibbs": "discrete.local",
    "Independence": "independence",
    "Metropolis": "metropolis",
    "Multicanonical": "tempered.multicanonical",
    "NUTS": "nuts",
    "Pathfinder": "pathfinder",
    "RandomWalk": "random_walk",
    "SMC": "tempered.smc",
    "SingleSite": "discrete.local",
    "Slice": "slice",
    "Spins": "spins.sampler",
    "Swap": "discrete.swap",
    "SwendsenWang": "discrete.swendsen_wang",
    "Tempering": "tempered.tempering",
    "Wolff": "discrete.wolff",
}
__all__ = [
    "NUTS",
    "SMC",
    "Exchange",
    "FieldSampler",
    "Gibbs",
    "Independence",
    "Metropolis",
    "Multicanonical",
    "Pathfinder",
    "RandomWalk",
    "SingleSite",
    "Slice",
    "Spins",
    "Swap",
    "SwendsenWang",
    "Tempering",
    "Wolff",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"ppl.samplers has no {name!r}. It has {', '.join(_MODULES)}.")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
