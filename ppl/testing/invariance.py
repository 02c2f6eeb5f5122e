"""Whether a sampler leaves a known law as it is.

Chains start at independent exact draws, so a correct sampler's averages are unbiased however slowly it
mixes, and their spread between chains is an honest standard error. They are compared with averages over
further exact draws. A suspicious first run is only a reason for a larger, independent one.

Warm-up is no Markov chain: tuning that follows a chain's own path takes it away from the exact law, and a slow
chain is long in coming back. So the second run puts the tuned chains back at exact draws.
"""

import itertools

import numpy as np

from ppl.expressions.graph.node import evaluate
from ppl.native.memory import Array
from ppl.testing.cases import Case, Values
from ppl.testing.trial import Fault, Trial

CHAINS = (32, 96)
"""In the first run, and in the second."""
FIRST_LEVEL = 0.02
"""The probability that a correct sampler needs the second run."""
MOST_ELEMENTS = 32
"""Of a larger variable, so many are examined, evenly spaced."""
MOST_SKEWNESS = 2.5
"""A statistic that is more skewed, as a rare event is, is left out: its average would not be near normal."""


def invariance(trial: Trial) -> None:
    from scipy.special import stdtrit

    case = trial.case
    for stage, (chains, level) in enumerate(zip(CHAINS, (FIRST_LEVEL, trial.level / FIRST_LEVEL)), 1):
        draws, size = _run(trial, stage, chains), chains * trial.draws
        exact = case.draw(np.random.default_rng([trial.seed, stage, 2]), 2 * size)
        both = {name: np.concatenate([exact[name], *draws[name]]) for name in draws}
        elements, deviations, stuck = _elements(case, both), [], []
        for label, values in (elements | _derived(case, both, elements)).items():
            expected, found = values[:-size], values[-size:].reshape(chains, -1)
            spread, centred = expected.std(), expected - expected.mean()
            if spread > 1e-9 and abs((centred**2 * centred).mean()) < MOST_SKEWNESS * spread**3:
                # Slow chains that all miss a tail look too alike, so their variance is raised to the exact one.
                between, total = found.mean(1).var(ddof=1), found.var()
                variance = between * max(1, spread**2 / total) if total > 1e-18 else spread**2
                error = np.sqrt(variance / chains + spread**2 / expected.size)
                deviations.append(((found.mean() - expected.mean()) / error, label))
                stuck += [label] * (label in elements and not np.ptp(found, axis=1).any())
        errors, label = max(deviations, key=lambda pair: abs(pair[0]), default=(0.0, ""))
        limit = -stdtrit(chains - 1, level / 2 / max(len(deviations), 1))  # Student's t, with Bonferroni.
        if not stuck and abs(errors) < limit:
            return
    if stuck:
        raise Fault(f"No chain moved {stuck[0]} after the warm-up.")
    advice = (
        "Check the acceptance rule: a move that can lower the density must sometimes be rejected, a "
        "proposal that is not symmetric needs its Hastings term, and a change of variables its Jacobian."
    )
    if case.others:
        advice = (
            "Another block changes this one's density between steps. Whatever the state keeps from earlier "
            f"ones, such as a cached density or gradient, is stale when target.changed is true. {advice}"
        )
    if case.model.discrete_fields.keys() & case.own:
        advice += " A local update must use every term of the pairwise form, or decline the target."
    raise Fault(
        f"Its draws do not follow the target: {label} is too {'high' if errors > 0 else 'low'} on average, "
        f"{min(abs(errors), 999):.0f} standard errors off. {advice}"
    )


def _run(trial: Trial, stage: int, chains: int) -> Values:
    starts, warmup = trial.starts(chains, stage), trial.warmup()
    if stage > 1 and warmup:
        try:
            return trial.values_after_reset(stage, starts, warmup)
        except ValueError as error:  # An ensemble refuses to be moved from outside.
            if not trial.declines(error):
                raise
    return trial.values(stage, chains=chains, draws=trial.draws, warmup=warmup, init=starts)


def _squashed(values: Array) -> Array:
    """Centred, scaled and bounded, so that heavy tails do no harm. The first draws, which are exact, set the scale."""
    low, high = np.quantile(values[:1000], (0.1, 0.9))
    scale = (high - low) / 2 if high - low > 1e-9 * abs(high) else 1.0
    return np.asarray(np.tanh((values - (high + low) / 2) / scale))


def _elements(case: Case, draws: Values) -> dict[str, Array]:
    """The elements that the sampler on trial moves, by name and index."""
    found = {}
    for name in case.own:
        shape, flat = draws[name].shape[1:], draws[name].reshape(len(draws[name]), -1)
        for k in np.unique(np.linspace(0, flat.shape[1] - 1, MOST_ELEMENTS).round().astype(int)):
            index = [int(i) for i in np.unravel_index(k, shape)]
            found[f"{name}{index or ''}"] = _squashed(flat[:, k].astype(float))
    return found


def _derived(case: Case, draws: Values, elements: Values) -> dict[str, Array]:
    """Spreads and correlations; and each term of the log-density, which adds up small errors in many elements."""
    model, terms = case.model, {name: term for name, term in case.model.terms.items() if not term.constant}
    inputs = {model.variables[name].node: values.astype(float) for name, values in draws.items()}
    found = {
        f"the log-density of {name!r}": _squashed(values.reshape(len(values), -1).sum(1))
        for name, values in zip(terms, evaluate(list(terms.values()), inputs, batched=True))
    }
    # Squares would be skewed, and a slow chain's average would then raise too many false alarms.
    found |= {f"the spread of {label}": abs(values) for label, values in {**elements, **found}.items()}
    for one, other in itertools.pairwise(elements):
        found[f"the correlation of {one} and {other}"] = elements[one] * elements[other]
    return found
