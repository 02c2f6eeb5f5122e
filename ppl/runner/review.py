"""Judging a run by its draws: whether it is precise enough to stop, and what to warn of."""

import math

from ppl.diagnostics import check_health
from ppl.lowering.space import continuous
from ppl.native.memory import Array
from ppl.runner.failures import failures_matter
from ppl.runner.layout import STATS
from ppl.runner.precision import Precision, next_length, shortfall
from ppl.runner.results import Groups, read_groups
from ppl.runner.run import Run

SITES = 16


def draw_until(run: Run, draws: int, until: Precision) -> tuple[int, str]:
    """Draw, and go on until the draws are precise. Returns their number, and what they fall short in, if any.

    A resumed run takes up the length that it was on its way to, and so stops where an unbroken one would.
    """
    draws = max(draws, min(run.at.goal, until.max_draws))
    while True:
        run.draw(draws)
        groups = groups_of(run, draws)
        kept = {n: x for group, own in groups.items() if group != STATS for n, x in own.items()}
        unkept = _unkept(run)
        factor, reason = shortfall(until, kept, _kept(run, groups) | unkept, unkept, _continuous(run))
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


def groups_of(run: Run, draws: int, prefix: str = "") -> Groups:
    return read_groups(run.store, run.layout.tracks, run.job.chains, draws, prefix)


def complaints(run: Run, groups: Groups) -> list[str]:
    """A message for each fault of a finished run."""
    messages = []
    if not run.at.agreed:
        messages.append(
            f"The chains did not agree after {run.at.warmed:,} iterations of warm-up, which is the cap, so "
            "the draws may still depend on where they started. Give a longer warmup=, or use a sampler that "
            'mixes better; if the chains sit in different modes, try "tempering".'
        )
    stats = dict(groups.get(STATS, {}))
    failed = "failed_solves" in stats and stats["failed_solves"].any()
    if failed and not failures_matter(run.layout.density, groups.get("posterior", {})):
        del stats["failed_solves"]
    judged = _kept(run, groups) | _unkept(run) | _sites(run, groups)
    return messages + check_health(judged, stats, continuous=_continuous(run), switches=_switches(run))


def _kept(run: Run, groups: Groups) -> dict[str, Array]:
    """The kept draws to judge by. A field's are too many, and its log-density stands in for them."""
    model, stats = run.job.model, groups.get(STATS, {})
    kept = {name: x for name, x in groups.get("posterior", {}).items() if name not in model.fields}
    if "lp" in stats and not any(name in model.priors or name in model.energies for name in kept):
        kept["the log-density"] = stats["lp"]
    return kept


def _sites(run: Run, groups: Groups) -> dict[str, Array]:
    """A few sites of each kept field. Chains that are held in different states can have equal energies."""
    found: dict[str, Array] = {}
    for name, draws in (item for group in groups.values() for item in group.items()):
        if name in run.layout.fields.values():
            sites = math.prod(draws.shape[2:])
            step = sites // SITES | 1  # Odd, to meet both sublattices.
            label, spaced = f"{name}.flat[::{step}]", draws.reshape(*draws.shape[:2], sites)[..., ::step]
            # Permuting the values mixes each site, even of a pattern that never changes.
            found |= {label: spaced, f"({label} == {name}.flat[0])": spaced == spaced[..., :1]}
    return found


def _unkept(run: Run) -> dict[str, Array]:
    """The watched draws of what is not kept, under names that say which elements they are."""
    found, start, unkept = {}, 0, set(run.layout.unkept)
    for name, span in run.layout.watched.items() if unkept else ():
        draws, start = run.watch[..., start : start + len(span)], start + len(span)
        if name in unkept and span.step > 1:
            found[f"{name}.flat[::{span.step}]"] = draws
        elif name in unkept:
            found[name] = draws.reshape(*draws.shape[:2], *run.job.model.variables[name].shape)
    return found


def _continuous(run: Run) -> dict[str, None]:
    return dict.fromkeys(continuous(run.job.model))


def _switches(run: Run) -> dict[str, str]:
    """Each discrete prior on which a centred continuous prior depends, with the latter."""
    model, continuous = run.job.model, _continuous(run)
    return {
        parent: name
        for name in (continuous if len(continuous) < len(model.latents) else ())
        if not run.layout.density.space.is_rewritten(name)
        for parent in model.depends_on([model.terms[name]])
        if parent not in continuous
    }
