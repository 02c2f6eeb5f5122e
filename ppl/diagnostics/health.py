"""The check that follows every run: what went wrong, in which variables, and what to do about it."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ppl.diagnostics.convergence import ess, rhat
from ppl.diagnostics.mixing import chunks, columns, screen, spaced
from ppl.native.memory import Array

_MIN_DRAWS = 20  # Fewer are plainly a trial run, of which the estimators can say nothing.
_NAMED = 3  # Variables that one warning names.
_CONFIRMED = 8  # Suspects that get the exact diagnostics.
_SATURATED_SHARE = 0.01
_WALL_SHARE = 0.5  # Tuning keeps a smooth density's divergences well below this.


class SamplingWarning(UserWarning):
    """The draws may not represent the target."""


def check_health(
    draws: Mapping[str, Array],
    stats: Mapping[str, Array],
    *,
    continuous: Collection[str] | None = None,
    switches: Mapping[str, str] | None = None,
) -> list[str]:
    """A message for each fault of a run; none if it is healthy. All arrays are (chain, draw, ...).

    `continuous` names the continuous latent variables, each of which must move in every chain. Without it,
    a chain is stuck only if nothing in it moves. Otherwise constants, and elements with NaN, are passed over.
    `switches` maps discrete latent variables to a continuous one whose prior depends on them.
    """
    judged = {name: x for name, x in draws.items() if x.size and x.shape[1] >= _MIN_DRAWS}
    return [
        *_divergences({name: draws[name] for name in draws if not continuous or name in continuous}, stats),
        *_failed_solves(stats),
        *_saturated_trees(stats),
        *(_stuck_chains(judged, continuous) or _poor_mixing(judged)),
        *_held_switches(judged, switches or {}),
    ]


def _flags(stats: Mapping[str, Array], name: str) -> Iterator[tuple[str, Array]]:
    """Each block's statistic of this name, with words that say which block it is."""
    for key, flags in stats.items():
        if key == name or key.endswith(f"_{name}"):
            yield (f" of the block {key.removesuffix(f'_{name}')}" if key != name else ""), flags != 0


def _divergences(draws: Mapping[str, Array], stats: Mapping[str, Array]) -> Iterator[str]:
    for block, flags in _flags(stats, "diverging"):
        if flags.mean() > _WALL_SHARE:
            yield (
                f"{flags.sum()} of {flags.size} transitions{block} diverged, so the draws may be biased. "
                "So many usually means a wall, past which the log-density is -inf or has no gradient: a "
                "parameter that can leave its range, or a bound that the data set, as in Uniform(0, top). "
                'Put that bound in the prior, with ppl.Truncated or ppl.Ordered, or use the sampler "slice".'
            )
        elif flags.any():
            yield (
                f"{flags.sum()} of {flags.size} transitions{block} diverged, so the draws may be biased. "
                f"{_whereabouts(draws, flags)}If a scale near zero squeezes other variables, non-centre "
                "their prior; otherwise tighten vague priors, or raise target_accept, as in "
                "ppl.samplers.NUTS(target_accept=0.95)."
            )


def _whereabouts(draws: Mapping[str, Array], flags: Array) -> str:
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
            leanings[_label(name, array, worst)] = leaning[worst]
            count += len(leaning)
    if not leanings:
        return ""
    ranked = sorted(leanings, key=lambda label: -abs(leanings[label]))[:_NAMED]
    chance = math.sqrt((2 * math.log(count) + 4) * (1 / len(flagged) + 1 / len(usual)))
    clear = [label for label in ranked if abs(leanings[label]) > max(chance, abs(leanings[ranked[0]]) / 2)]
    where = " and ".join(f"{x} is {'high' if leanings[x] > 0 else 'low'}" for x in clear or ranked[:1])
    return f"{'They' if clear else 'If anywhere, they'} gather where {where}. "


def _leaning(values: Array, flagged: int) -> Array:
    """The mean quartile of each row's first values among the rest, less the rest's own, in deviations."""
    usual = np.sort(values[:, flagged:])
    quarter = np.sum([values > usual[:, [usual.shape[1] * k // 4]] for k in (1, 2, 3)], axis=0)
    return np.asarray(quarter[:, :flagged].mean(axis=1) - quarter[:, flagged:].mean(axis=1)) / math.sqrt(1.25)


def _failed_solves(stats: Mapping[str, Array]) -> Iterator[str]:
    if count := int(np.sum(stats.get("failed_solves", 0))):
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
    where = f"chain{'s' * (len(chains) > 1)} {', '.join(map(str, sorted(chains)))}"
    return [
        f"{_listed(names)} never moved in {where}: stuck draws do not represent the target. Make the "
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
    candidates = np.flatnonzero((columns(array)[:, 0] == columns(array)[:, -1]).all(axis=1))
    return {int(chain) for chain in candidates if (array[chain] == array[chain, 0]).all()}


def _poor_mixing(draws: Mapping[str, Array]) -> list[str]:
    """Screen every element, then put the worst to the rank-normalised diagnostics."""
    if not draws:
        return []
    count = sum(math.prod(array.shape[2:]) for array in draws.values())
    wanted = min(400, 100 * len(next(iter(draws.values()))))
    # The least of many noisy estimates lies well below their common truth.
    floor = wanted * math.exp(-0.2 * math.sqrt(2 * math.log(count)))
    suspects = []
    for name, array in draws.items():
        mixing = screen(spaced(array))
        time = np.clip(mixing.time_within, 1, max(1, mixing.halves * mixing.length / wanted))
        limits = np.maximum(mixing.chance_limit(time, 0.001 / count), 1.01**2 - 1)
        # Above 1 is a fault, were the screen exact. An infinite time was only too long to sum.
        with np.errstate(divide="ignore"):
            guess = np.fmin(floor, mixing.halves / mixing.between)
            effective = np.where(np.isinf(mixing.time), guess, mixing.ess)
            severity = np.fmax.reduce(np.fmax(floor / effective, mixing.between / limits))
        worst = np.flatnonzero(severity > 0.75)
        for place, column in enumerate(worst[np.argsort(-severity[worst])[:_CONFIRMED]]):
            limit = math.sqrt(1 + np.fmax.reduce(limits[:, column]))
            suspects.append((place, -severity[column], name, int(column), limit))
    high: dict[str, tuple[float, str]] = {}
    low: dict[str, tuple[float, str]] = {}
    for _, _, name, column, limit in sorted(suspects)[:_CONFIRMED]:
        if name in high:
            continue
        series, label = spaced(draws[name])[:, :, column], _label(name, draws[name], column)
        if (value := rhat(series)) > limit:
            high[name] = (-value, f"{label} ({value:.3f})")
        if (value := np.fmin(ess(series), ess(series, "tail"))) < floor:
            low.setdefault(name, (value, f"{label} ({value:.0f})"))
    return [*_disagreement(high), *_few_draws(low, wanted)]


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


def _label(name: str, array: Array, column: int) -> str:
    index = ", ".join(str(i) for i in np.unravel_index(column, array.shape[2:]))
    return f"{name}[{index}]" if index else name
