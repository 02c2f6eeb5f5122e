"""Telling the user that the chains found several modes."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import Array, Target
from ppl.samplers.adaptation.jumps import Region, Regions
from ppl.samplers.adaptation.pooling import LIKELY_WEIGHT, connected

LEAST_WEIGHT = 1e-3
"""A mode with a smaller share of the draws is not mentioned, unless its height and width suggest LIKELY_WEIGHT."""
FEWEST_WALKS = 5
"""Regions whose border the chains crossed this often without a jump are parts of one mode."""
FEWEST_JUMPS = 20
"""Into and out of each mode, for its share of the draws to be a usable weight."""
_SEARCH = 'There may be modes that no chain found: run more chains, or use "tempering".'


def report_modes(chains: Sequence[Regions[Any]]) -> dict[str, Any]:
    """Entries for a sampler's report, and a warning, if there are several modes of some weight."""
    target, regions = chains[0].target, chains[0].all
    visits = np.sum([[region.visits for region in own.all] for own in chains], axis=0)
    if not visits.any():
        return _report_traps(chains)
    walks, jumps = (counts + counts.T for counts in np.sum([own.crossings for own in chains], axis=0))
    shares, labels = visits / visits.sum(), range(len(regions))
    # Beside other blocks, the log-densities are of different conditionals and say nothing of weight.
    log_masses = np.array([region.log_mass for region in regions])
    likely = target.is_whole & (log_masses > log_masses[visits.argmax()] + np.log(LIKELY_WEIGHT))

    def joined(a: int, b: int) -> bool:
        return bool(regions[a].mode == regions[b].mode or walks[a, b] >= FEWEST_WALKS)

    components = map(list, sorted({tuple(connected(label, labels, joined)) for label in labels}))
    modes = [mode for mode in components if shares[mode].sum() >= LEAST_WEIGHT or likely[mode].any()]
    if len(modes) < 2:
        return _report_traps(chains)
    modes.sort(key=lambda mode: -shares[mode].sum())
    weights = np.array([shares[mode].sum() for mode in modes])
    counts = np.array([np.delete(jumps[mode], mode, axis=1).sum() for mode in modes], int)
    main = [regions[max(mode, key=lambda label: visits[label])] for mode in modes]
    warnings.warn(_message(target, main, weights, counts), SamplingWarning, stacklevel=2)
    return {"mode_weights": weights, "mode_jumps": counts}


def _report_traps(chains: Sequence[Regions[Any]]) -> dict[str, Any]:
    """Warn if few chains found the best mode by themselves, since another as good may then have been missed."""
    trapped = sum(own.was_trapped for own in chains)
    if 2 * trapped >= len(chains):
        warnings.warn(
            f"In warm-up, {trapped} of {len(chains)} chains settled in minor modes, and then jumped to a far better "
            "one that another chain had found. So their agreement does not show that it is the only good mode. "
            f"{_SEARCH}",
            SamplingWarning,
            stacklevel=3,
        )
    return {"trapped_chains": trapped} if trapped else {}


def _message(target: Target, regions: Sequence[Region], weights: Array, jumps: Array) -> str:
    centres = np.array([region.centre for region in regions])
    distances = np.ptp(centres, axis=0) / np.min([region.scale[: target.dim] for region in regions], axis=0)
    names = [part.name for part in target.parts if (distances[part.slice] > distances.max() / 4).any()]
    found = "modes"
    if target.dim > 1 and sum(region.compact for region in regions) < 2:
        found = "regions (modes, or parts of one curved ridge that they explore slowly)"
    message = (
        f"The chains found {len(regions)} separate {found}, which differ most in {', '.join(map(repr, names[:6]))}"
        f" and hold {', '.join(f'{weight:.1%}' for weight in weights)} of the draws. "
    )
    if jumps.min() >= FEWEST_JUMPS:
        message += "They jumped between them, so these shares estimate their weights relative to each other. "
    else:
        message += "They seldom or never jumped to some of them, so these shares are not their weights. "
    message += _SEARCH
    values = [np.concatenate([x.ravel() for x in target.constrain(centre).values()]) for centre in centres]
    if any(_is_permutation(a, b) for a, b in itertools.combinations(values, 2)):
        message += (
            " Some look like relabellings of each other (label switching). A summary of one label then mixes "
            "the components, even where R-hat passes. Identify them by a prior such as ppl.Ordered."
        )
    return message


def _is_permutation(a: Array, b: Array) -> bool:
    """Whether sorting both removes most of their difference."""
    return bool(np.linalg.norm(np.sort(a) - np.sort(b)) < np.linalg.norm(a - b) / 5)
