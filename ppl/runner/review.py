"""Judging a run by its draws: whether it is precise enough to stop, and what to warn of."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppl.diagnostics import health
from ppl.diagnostics.mixing import columns
from ppl.distributions.supports import Circle, principal
from ppl.engine.explain import invalid_parameter_nearby
from ppl.engine.initialize import current_log_density
from ppl.expressions.graph.node import evaluate, inputs_of
from ppl.lowering.space import continuous
from ppl.modeling.joint import Model
from ppl.modeling.variables import ContinuousField
from ppl.native.memory import Array
from ppl.runner.failures import failures_matter
from ppl.runner.layout import STATS, coprime_step
from ppl.runner.precision import Precision, next_length, shortfall
from ppl.runner.recording import NOT_AN_INTEGER
from ppl.runner.results import Groups, means, read_groups
from ppl.runner.run import Run

SPACED_SITES, DISCORDANT_SITES, GLANCED_DRAWS = 16, 2, 24
"""A kept field is judged at some evenly spaced sites, and at those where a few of its draws disagree most."""
JUDGED_DRAWS, MOST_OUTSIDE = 200, 0.1
"""An approximation is judged at this many draws, of which this share may lie outside its range."""
_SAME = "/same as the first site"  # No variable's name has a slash.
_PRODUCT = "/product with the first site"


def draw_until(run: Run, draws: int, until: Precision) -> tuple[int, str]:
    """Draw, and go on until the draws are precise. Returns their number, and what they fall short in, if any.

    A resumed run takes up the length that it was on its way to, and so stops where an unbroken one would.
    """
    draws = max(draws, min(run.at.goal, until.max_draws))
    while True:
        run.draw(draws)
        groups = groups_of(run, draws)
        stored, unkept = stored_draws(groups), _unkept(run)
        factor, reason = shortfall(until, stored, _kept(run, groups) | unkept, unkept, _continuous(run))
        if factor <= 1:
            return draws, ""
        if draws >= until.max_draws:
            return draws, f"The run stopped at max_draws={draws}, short of its precision: {reason}."
        longer = next_length(draws, factor, until)
        try:
            run.require_memory(longer)
        except MemoryError as error:
            return draws, f"The run stopped at {draws} draws, short of its precision: {reason}. {error}"
        draws = run.at.goal = longer


def groups_of(run: Run, draws: int) -> Groups:
    return read_groups(run.store, run.job.chains, draws)


def means_of(run: Run) -> dict[str, Array]:
    return means(run.layout.averages, [recorder.sums for recorder in run.recorders], run.averaged)


def warnings_of(run: Run, groups: Groups) -> list[str]:
    """A message for each fault of a finished run."""
    messages: list[str] = []
    if run.job.approximate:
        return messages
    if not run.at.agreed:
        messages.append(
            f"The chains did not agree after {run.at.warmed:,} iterations of warm-up, where it was capped, so "
            "the draws may still depend on where they started. Give a longer warmup=, or use a sampler that "
            'mixes better; if the chains sit in different modes, try "tempering".'
        )
    model, stats, quench = run.job.model, dict(groups.get(STATS, {})), run.job.warmup == 0
    failed = "failed_solves" in stats and np.nansum(stats["failed_solves"])
    if failed and not failures_matter(run.layout.density, groups.get("posterior", {})):
        del stats["failed_solves"]
    stored, judged = stored_draws(groups), _kept(run, groups) | _unkept(run)
    for name in run.job.summed:  # Drawn afresh each time, they mix at least as well as the rest.
        judged.pop(name, None)
    elements: dict[str, Sequence[int]] = {
        name: range(0, model.variables[name].node.size, run.layout.watched[name].step)
        for name in run.layout.unkept
    }
    for name in run.layout.fields.values():
        elements[name], sites = _sites(stored[name])
        # A move that relabels the values makes each site look well mixed, even if the pattern never changes.
        # Whether two sites are equal does not depend on the labels.
        judged |= {name: sites, name + _SAME: sites == sites[..., :1]}
    for name in (name for name in model.continuous_fields if name in stored):
        elements[name], judged[name], judged[name + _PRODUCT] = _spins(
            model.continuous_fields[name], stored[name]
        )
    label = functools.partial(_label, model, elements)
    messages += health.check_health(
        judged,
        stats,
        continuous=_continuous(run),
        switches=_switches(run),
        label=label,
        invalid=_invalid_parameter(run, stats),
        quench=quench,
    )
    messages += _outside_valid_ranges(model, groups.get("posterior", {}))
    return [*messages, *([] if quench else _frozen_fields(run, stored)), *_lost_integers(model, stored)]


def _outside_valid_ranges(model: Model, posterior: Mapping[str, Array]) -> Iterator[str]:
    for name, prior in model.priors.items():
        for valid in prior.valid_ranges:
            (value,) = model.bind([valid.value])
            sources = {model.variables[n].node: posterior.get(n) for n in model.depends_on([value])}
            draws = {node: x.reshape(-1, *node.shape) for node, x in sources.items() if x is not None}
            if not draws or len(draws) < len(inputs_of([value])):
                continue
            spaced = {node: x[:: max(1, len(x) // JUDGED_DRAWS)].astype(float) for node, x in draws.items()}
            (values,) = evaluate([value], spaced, batched=True)
            if (outside := valid.excludes(values)).mean() > MOST_OUTSIDE:
                yield (
                    f"The approximation {name!r} does not hold in {outside.mean():.0%} of the draws, where "
                    f"{valid.noun} is about {np.median(values[outside]):.3g}, so they may be biased. {valid.advice}"
                )


def _frozen_fields(run: Run, stored: Mapping[str, Array]) -> Iterator[str]:
    model, means = run.job.model, means_of(run)
    site = functools.partial(_label, model, {})
    for name in model.fields:
        if name in means and name in model.discrete_fields:
            yield from health.check_frequencies(name, means[name], run.averaged[0], site)
        elif name in stored:
            yield from health.check_frozen_field(name, stored[name])


def _label(model: Model, elements: Mapping[str, Sequence[int]], name: str, column: int) -> str:
    """The words for a column of what was judged. `elements` says which those are, where they are a selection."""
    if name.endswith(_SAME):
        own, first = (_label(model, elements, name.removesuffix(_SAME), k) for k in (column, 0))
        return f"({own} == {first})"
    if name.endswith(_PRODUCT):
        own, first = (_label(model, elements, name.removesuffix(_PRODUCT), k) for k in (column, 0))
        return f"the product of the spins at {own} and {first}"
    if name not in model.variables:
        own, _, rung = name.rpartition(" at ")
        return f"{_label(model, {}, own, column)} at {rung}" if own in model.variables else name
    variable = model.variables[name]
    labels: list[Any] = [model.dimensions.labels.get(dim) for dim in variable.dims]
    if name in model.fields and len(labels) == 1 and labels[0] is None:
        labels = [model.fields[name].graph.nodes]
    return health.indexed(
        name, variable.shape, elements[name][column] if name in elements else column, labels
    )


def _invalid_parameter(run: Run, stats: Mapping[str, Array]) -> str | None:
    """After divergences, a parameter that leaves its range close to where some chain is."""
    if run.restored and any(name.endswith("diverging") and (x > 0).any() for name, x in stats.items()):
        for sweep in run.sweeps[:4]:
            log_density = functools.partial(current_log_density, sweep)
            # The user's own function may refuse a point, which must not cost the draws.
            with contextlib.suppress(Exception):
                if found := invalid_parameter_nearby(sweep.replica, log_density):
                    return found
    return None


def _lost_integers(model: Model, stored: Mapping[str, Array]) -> Iterator[str]:
    for name in sorted(model.derived.keys() & stored.keys()):
        if stored[name].dtype == np.int64 and (count := np.count_nonzero(stored[name] == NOT_AN_INTEGER)):
            yield (
                f"{name} is a whole number, but {count:,} of its values are not finite or exceed 2**63, and are "
                f"stored as {NOT_AN_INTEGER}. Multiply it by 1.0 to store it as floats."
            )


def stored_draws(groups: Groups) -> dict[str, Array]:
    """The draws of every stored variable, whatever its thinning."""
    return {n: x for group, own in groups.items() if group.startswith("posterior") for n, x in own.items()}


def _kept(run: Run, groups: Groups) -> dict[str, Array]:
    """The kept draws to judge by. A field's are too many, and its log-density stands in for them."""
    model, stats = run.job.model, groups.get(STATS, {})
    kept = {name: x for name, x in groups.get("posterior", {}).items() if name not in model.fields}
    for name in kept.keys() & model.priors.keys():
        if isinstance(model.priors[name].dist.support, Circle):
            kept[name] = _centred(kept[name])
    if "lp" in stats and not any(name in model.priors or name in model.energies for name in kept):
        kept["the log-density"] = stats["lp"]
    for _, (group, axis, _) in run.layout.companions.values():
        places = [f" at {dim}={label:g}" for dim, labels in axis.items() for label in labels]
        for name, draws in groups[group].items():
            for k, place in enumerate(places or [f" of the {group} chain"]):
                kept[name + place] = draws[:, :, k] if places else draws
    return kept


def _sites(draws: Array) -> tuple[list[int], Array]:
    """Some sites of a kept field, and their draws. Chains that are held in different states can have equal energies."""
    flat = columns(draws)
    sites = list(range(0, flat.shape[2], coprime_step(flat.shape[2], SPACED_SITES)))
    if len(flat) > 1 and flat.shape[1] >= GLANCED_DRAWS:
        glance = flat[:, :: flat.shape[1] // GLANCED_DRAWS | 1]
        means = glance.mean(1, np.float32)
        ratios = health.between_over_within(means, np.square(glance).mean(1, np.float32) - means**2 + 1e-6)
        sites += np.argsort(-ratios)[:DISCORDANT_SITES].tolist()
    sites = list(dict.fromkeys(sites))
    return sites, flat[..., sites]


def _spins(field: ContinuousField, draws: Array) -> tuple[list[int], Array, Array]:
    """Some elements of a kept continuous field, their draws, and the product of each one's spin with the first's.

    A rotation of all spins makes each look well mixed, even if the pattern never changes, but leaves the products.
    """
    spins = draws.reshape(*draws.shape[:2], field.n_sites, field.node.size // field.n_sites)
    sites, width = np.arange(0, field.n_sites, coprime_step(field.n_sites, SPACED_SITES)), spins.shape[-1]
    spins, components = spins[:, :, sites], np.arange(len(sites)) % width
    values = spins[:, :, np.arange(len(sites)), components]
    if field.has_angles:
        values, products = _centred(values), np.cos(values - values[..., :1])
    else:
        products = (spins * spins[:, :, :1]).sum(-1)
    if field.has_directions:
        products[..., 0] = 1  # It differs from that only by rounding.
    return (sites * width + components).tolist(), values, products


def _centred(angles: Array) -> Array:
    """Draws (chain, draw, ...) as angles from their mean direction, which do not depend on the branch cut."""
    return principal(angles - np.arctan2(np.sin(angles).sum((0, 1)), np.cos(angles).sum((0, 1))))


def _unkept(run: Run) -> dict[str, Array]:
    """The watched draws (chain, draw, element) of what is not kept."""
    watched = run.layout.watched
    starts = dict(zip(watched, itertools.accumulate(map(len, watched.values()), initial=0)))
    return {name: run.watch[..., starts[name] :][..., : len(watched[name])] for name in run.layout.unkept}


def _continuous(run: Run) -> dict[str, None]:
    return dict.fromkeys(continuous(run.job.model))


def _switches(run: Run) -> dict[str, str]:
    """Each discrete prior on which a centred continuous prior depends, with the latter."""
    model, continuous, space = run.job.model, _continuous(run), run.layout.density.space
    return {
        parent: name
        for name in (continuous if len(continuous) < len(model.latents) else ())
        if not space.is_rewritten(name) and name not in space.coordinates
        for parent in model.depends_on([model.terms[name]])
        if parent not in continuous
    }
