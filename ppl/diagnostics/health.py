"""The check that follows every run: what went wrong, in which variables, and what to do about it."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any, TypeAlias

import numpy as np

from ppl.diagnostics.convergence import rhat_and_least_ess
from ppl.diagnostics.mixing import chi_squared_limit, chunks, columns, screen, spaced
from ppl.native.memory import Array

_MIN_DRAWS = 20  # Fewer are plainly a trial run, of which the estimators can say nothing.
_NAMED = 3  # Variables that one warning names.
_SLOWER = 0.9
"""The quantile of a variable's autocorrelation times that stands for its slower elements."""
_CONFIRMED = 8  # Suspects that get the exact diagnostics.
_SATURATED_SHARE = 0.01
_CONSTRAINT_SHARE = 0.5  # Tuning keeps a smooth density's divergences well below this.
_FALSE_ALARMS = 0.001  # The probability that a healthy run is said not to have converged.
_ESS_A_CHAIN, _ESS_IN_ALL = 100, 400

Namer: TypeAlias = Callable[[str, int], str]
"""From a variable's name and an element's flat index, the words for that element."""


class SamplingWarning(UserWarning):
    """The draws may not represent the target."""


def check_health(
    draws: Mapping[str, Array],
    stats: Mapping[str, Array],
    *,
    continuous: Collection[str] | None = None,
    switches: Mapping[str, str] | None = None,
    label: Namer | None = None,
    invalid: str | None = None,
    quench: bool = False,
) -> list[str]:
    """A message for each fault of a run; none if it is healthy.

    `draws` and the samplers' `stats` are dicts of arrays (chain, draw, ...).
    `continuous` names the continuous latent variables, each of which must move in every chain. Without it,
    a chain is stuck only if nothing in it moves. Otherwise constants, and elements with NaN, are passed over.
    `switches` maps discrete latent variables to a continuous one whose prior depends on them. `label` names
    an element, by default by its index. `invalid` says which parameter leaves its range, if one is known to.
    A `quench` had no warm-up, on purpose.
    """
    label = label or (lambda name, column: indexed(name, draws[name].shape[2:], column))
    smooth = {name: draws[name] for name in draws if not continuous or name in continuous}
    judged = {name: x for name, x in draws.items() if x.size and x.shape[1] >= _MIN_DRAWS}
    return [
        *_divergences(smooth, stats, label, invalid),
        *_failed_solves(stats),
        *_saturated_trees(stats),
        *(_stuck_chains(judged, continuous) or _poor_mixing(judged, label, quench)),
        *_held_switches(judged, switches or {}),
    ]


def check_frozen_field(name: str, draws: Array) -> list[str]:
    """A message if a field has the same state in all draws of a chain."""
    return _frozen(name, _still_chains(draws) if draws.shape[1] >= _MIN_DRAWS else ())


def check_frequencies(name: str, frequencies: Array, draws: int, label: Namer) -> list[str]:
    """The faults that show in a field's averages, of shape (chain, ..., value), each over this many draws.

    Chains agree at a site if their frequencies differ no more than they would at the ESS that is wanted.
    """
    if draws < _MIN_DRAWS:
        return []
    by_value = np.moveaxis(frequencies, -1, 0).reshape(frequencies.shape[-1], len(frequencies), -1)
    chains, sites = by_value.shape[1:]
    if chains > 1:
        ratios = functools.reduce(np.fmax, (between_over_within(p, p * (1 - p)) for p in by_value))
        limit = chi_squared_limit(chains - 1, _FALSE_ALARMS / (sites * len(by_value)))
        if count := np.count_nonzero(ratios > limit / min(_ESS_A_CHAIN, draws / 4)):
            return [
                f"The chains' averages of {name} disagree at {count:,} of {sites:,} sites, most of all at "
                f"{label(name, int(np.nanargmax(ratios)))}, so they do not give the probabilities. Run with more "
                'warmup and draws; if the chains are frozen in different states, try the sampler "tempering".'
            ]
    return _frozen(name, np.flatnonzero((by_value.max(0) == 1).all(1)).tolist())


def between_over_within(means: Array, variances: Array) -> Array:
    """For each column, the variance of the chains' means over their mean variance. NaN for a constant."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(means.var(0, ddof=1) / variances.mean(0))


def _frozen(name: str, chains: Collection[int]) -> list[str]:
    return [
        f"The field {name} never changed in {_chains(chains)}. That is right only if one state holds nearly all "
        'the probability; otherwise the sampler is frozen. To tell, start elsewhere or use "tempering".'
    ] * bool(chains)


def _chains(chains: Collection[int]) -> str:
    return f"chain{'s' * (len(chains) > 1)} {', '.join(map(str, sorted(chains)))}"


def _flags(stats: Mapping[str, Array], name: str) -> Iterator[tuple[str, Array]]:
    """Each block's statistic of this name, if it was ever set, with words that say which block it is."""
    for key, flags in stats.items():
        if (key == name or key.endswith(f"_{name}")) and np.count_nonzero(flags):
            yield (f" of the block {key.removesuffix(f'_{name}')}" if key != name else ""), flags > 0


def _divergences(
    draws: Mapping[str, Array], stats: Mapping[str, Array], label: Namer, invalid: str | None
) -> Iterator[str]:
    for block, flags in _flags(stats, "diverging"):
        count = f"{flags.sum()} of {flags.size} transitions{block} diverged, so the draws may be biased."
        if invalid and flags.any():
            yield (
                f"{count} Close to the draws, a parameter leaves its range: {invalid}. Such points have no "
                "density, which cuts the posterior off. Keep the parameter in range, with a link function "
                "(scipy.special.expit for a probability, np.exp for a rate or a scale) or with bounded priors."
            )
        elif flags.mean() > _CONSTRAINT_SHARE:
            yield (
                f"{count} So many usually means a hard constraint, a wall past which the log-density is -inf or "
                "has no gradient, such as a bound that the data set in Uniform(0, top). "
                'Put that bound in the prior, with ppl.Truncated or ppl.Ordered, or use the sampler "slice".'
            )
        elif flags.any():
            yield (
                f"{count} {_whereabouts(draws, flags, label)}If a scale near zero squeezes other variables, non-centre "
                "their prior; otherwise tighten vague priors, or raise target_accept, as in "
                "ppl.samplers.NUTS(target_accept=0.95)."
            )


def _whereabouts(draws: Mapping[str, Array], flags: Array, label: Namer) -> str:
    """Which variables are unusually high or low at the flagged draws, by their quartiles."""
    flagged = np.flatnonzero(flags)
    flagged, usual = flagged[:: len(flagged) // 128 + 1], np.arange(0, flags.size, flags.size // 256 + 1)
    chain, draw = np.unravel_index(np.concatenate([flagged, usual]), flags.shape)
    leanings, count = {}, 0
    for name, array in draws.items():
        if array.size and array.shape[:2] == flags.shape:
            parts = chunks(columns(array)[chain, draw][None])
            leaning = np.concatenate([_leaning(series[:, 0], len(flagged)) for series in parts])
            worst = int(np.argmax(np.abs(leaning)))
            leanings[label(name, worst)] = leaning[worst]
            count += len(leaning)
    if not leanings:
        return ""
    ranked = sorted(leanings, key=lambda x: -abs(leanings[x]))[:_NAMED]
    noise = math.sqrt((2 * math.log(count) + 4) * (1 / len(flagged) + 1 / len(usual)))
    clear = [x for x in ranked if abs(leanings[x]) > max(noise, abs(leanings[ranked[0]]) / 2)]
    where = " and ".join(f"{x} is {'high' if leanings[x] > 0 else 'low'}" for x in clear or ranked[:1])
    return f"{'They' if clear else 'If anywhere, they'} gather where {where}. "


def _leaning(values: Array, flagged: int) -> Array:
    """The mean quartile of each row's first values among the rest, less the rest's own, in deviations."""
    usual = np.sort(values[:, flagged:])
    quarter = np.sum([values > usual[:, [usual.shape[1] * k // 4]] for k in (1, 2, 3)], axis=0)
    return np.asarray(quarter[:, :flagged].mean(axis=1) - quarter[:, flagged:].mean(axis=1)) / math.sqrt(1.25)


def _failed_solves(stats: Mapping[str, Array]) -> Iterator[str]:
    if "failed_solves" in stats and (count := int(np.nansum(stats["failed_solves"]))):
        yield (
            f"A differential equation or a matrix factorisation failed at {count:,} proposed points, which were "
            "rejected. That cuts off part of the posterior, so the draws may be biased. Raise odeint's max_steps, "
            "add a little to a covariance matrix's diagonal, or use priors that keep to where the model has a solution."
        )


def _saturated_trees(stats: Mapping[str, Array]) -> Iterator[str]:
    for block, flags in _flags(stats, "reached_max_treedepth"):
        if flags.sum() > _SATURATED_SHARE * flags.size:
            yield (
                f"{flags.mean():.0%} of the transitions{block} stopped at the maximum tree depth, so they "
                "are slow and explore little. Look for variables that the data do not identify and give them "
                "tighter priors, or raise the sampler's maximum depth."
            )


def _stuck_chains(draws: Mapping[str, Array], continuous: Collection[str] | None) -> list[str]:
    if continuous is not None:
        groups = [[name] for name in continuous if name in draws]
    else:
        groups = [list(draws)] if any(array.dtype.kind == "f" for array in draws.values()) else []
    names, chains = [], set()
    for group in groups:
        if still := set.intersection(*(_still_chains(draws[name]) for name in group)):
            names += group
            chains |= still
    if not chains:
        return []
    return [
        f"{_listed(names)} never moved in {_chains(chains)}: stuck draws do not represent the target. Make the "
        "proposal's steps smaller, lengthen the warm-up, or start elsewhere with init."
    ]


def _held_switches(draws: Mapping[str, Array], switches: Mapping[str, str]) -> Iterator[str]:
    """Chains that a continuous variable holds at the same discrete value agree, and no R-hat can object."""
    for name, holder in switches.items():
        if name in draws and (draws[name] == draws[name][0, 0]).all():
            yield (
                f"{name} has one value in every draw. The data may leave no doubt of it, but the prior of "
                f"{holder} depends on it, and can hold it in place however likely its other values are. To "
                f"tell, declare {holder} with noncentered=True, or sum {name} out with ppl.Mixture."
            )


def _still_chains(array: Array) -> set[int]:
    ends = ((chain, own) for chain, own in enumerate(array) if not np.count_nonzero(own[0] != own[-1]))
    return {chain for chain, own in ends if (own == own[0]).all()}


def _poor_mixing(draws: Mapping[str, Array], label: Namer, quench: bool) -> list[str]:
    """Screen every element, then put the worst to the rank-normalised diagnostics."""
    if not draws:
        return []
    wanted = min(_ESS_IN_ALL, _ESS_A_CHAIN * len(next(iter(draws.values()))))
    by_length: dict[tuple[int, ...], dict[str, Array]] = {}
    for name, array in draws.items():
        by_length.setdefault(array.shape[:2], {})[name] = spaced(array)
    suspects = [found for alike in by_length.values() for found in _suspects(alike, wanted, len(draws))]
    high: dict[str, tuple[float, str]] = {}
    low: dict[str, tuple[float, str]] = {}
    for _, _, name, column, limit, floor in sorted(suspects)[:_CONFIRMED]:
        if name in high:
            continue
        (value, size), element = rhat_and_least_ess(spaced(draws[name])[:, :, column]), label(name, column)
        if value > limit:
            high[name] = (-value, f"{element} ({value:.3f})")
        if size < floor:
            low.setdefault(name, (size, f"{element} ({size:.0f})"))
    if quench and high:
        return [
            f"With warmup=0 the draws follow the chains from their starts, and R-hat is high for "
            f"{_worst_first(high)}. They show that relaxation. For averages at equilibrium, use a warm-up, or "
            "drop the first ppl.suggest_burn_in(idata) draws."
        ]
    return [*_disagreement(high), *_few_draws(low, wanted)]


def _suspects(
    draws: Mapping[str, Array], wanted: int, variables: int
) -> Iterator[tuple[int, float, str, int, float, float]]:
    """The worst elements of some of a run's `variables`, which have equal numbers of draws, by one screen.

    Each is its place within its variable, minus its severity, the name, its column, and its limits of R-hat and ESS.
    """
    mixing, counts = screen(*draws.values()), [array.shape[2] for array in draws.values()]
    # The least of many noisy estimates lies well below their common truth. Only the variable's own elements
    # count here, so that a large one does not lower the standard for a scalar.
    floors = [wanted * math.exp(-0.2 * math.sqrt(2 * math.log(count))) for count in counts]
    per_time = [mixing.between_limit(1.0, _FALSE_ALARMS / (count * variables)) for count in counts]
    floor, limit_per_time = np.array([floors, per_time]).repeat(counts, axis=1)
    # The least of many estimated autocorrelation times is too small too, and would make R-hat's limit too strict.
    # So each is raised towards that of its variable's slower elements, by no more than the floor is lowered.
    time, spans = np.maximum(mixing.time_within, 1), list(pairwise(accumulate(counts, initial=0)))
    for start, end in (span for span in spans if span[1] - span[0] > 1):
        own = time[:, start:end]
        slower = np.sort(own)[:, [int(_SLOWER * (end - start - 1))]]
        own[...] = np.fmax(own, np.fmin(slower, own * wanted / floor[start]))
    time = np.minimum(time, max(1, mixing.halves * mixing.length / wanted))
    limits = np.maximum(limit_per_time * time, 1.01**2 - 1)
    # Above 1 is a fault, were the screen exact. An infinite time was only too long to sum.
    with np.errstate(divide="ignore"):
        guess = np.fmin(floor, mixing.halves / mixing.between)
        effective = np.where(np.isinf(mixing.time), guess, mixing.ess)
        severity = np.fmax.reduce(np.fmax(floor / effective, mixing.between / limits))
    if not np.count_nonzero(suspect := severity > 0.75):
        return
    for name, (start, end) in zip(draws, spans):
        worst = start + np.flatnonzero(suspect[start:end])
        for place, k in enumerate(worst[np.argsort(-severity[worst])[:_CONFIRMED]]):
            limit = math.sqrt(1 + np.fmax.reduce(limits[:, k]))
            yield place, -severity[k], name, int(k - start), limit, floor[k]


def _disagreement(found: Mapping[str, tuple[float, str]]) -> Iterator[str]:
    if found:
        yield (
            f"The chains have not converged: R-hat is high for {_worst_first(found)}, and should be 1.01 "
            "or less. Do not use these draws yet. Run with more warmup and draws; if the chains sit in "
            'different modes, try the sampler "tempering".'
        )


def _few_draws(found: Mapping[str, tuple[float, str]], wanted: int) -> Iterator[str]:
    if found:
        yield (
            f"The effective sample size (ESS) is low for {_worst_first(found)}; reliable estimates need "
            f"about {wanted}. Take more draws, or pass until=ppl.Precision(ess={wanted})."
        )


def _worst_first(found: Mapping[str, tuple[float, str]]) -> str:
    return _listed([text for _, text in sorted(found.values())])


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_NAMED]) + " and others" * (len(items) > _NAMED)


def indexed(name: str, shape: tuple[int, ...], column: int, labels: Sequence[Any] = ()) -> str:
    """An element as ArviZ writes it: `x[3, Leeds]`. `labels` has those of each axis, or None for positions."""
    places = zip_longest(np.unravel_index(column, shape), labels)
    index = ", ".join(str(place if own is None else own[place]) for place, own in places)
    return f"{name}[{index}]" if shape else name
