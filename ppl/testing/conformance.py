"""`check_sampler`: which checks a sampler's declarations call for, and what came of them."""

from collections.abc import Callable, Iterator

from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Sampler
from ppl.runner.job import checked_count, checked_seed
from ppl.testing import contract
from ppl.testing.cases import Case, cases
from ppl.testing.invariance import invariance
from ppl.testing.trial import Fault, Trial


class ConformanceError(AssertionError):
    """A sampler failed a check."""


def check_sampler(sampler: str | Sampler, *, draws: int = 300, seed: int | None = 0) -> dict[str, str]:
    """Raise ConformanceError at the first check that a sampler fails, saying what is wrong.

    A correct sampler fails for about 1 seed in 10,000, or fewer. It may decline a target, by a ValueError
    that has the name of its class, but not all of them.

    Args:
        sampler: A sampler or its name. Its `handles` and `needs` choose the targets.
        draws: For each of at least 32 chains on a target. More find a smaller bias.
        seed: Decides every run.

    Returns:
        For each check, "passed", or "declined: " and the sampler's reason.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    sampler, draws, seed = find_sampler(sampler), checked_count(draws, "draws", 20), checked_seed(seed)
    name, outcomes = type(sampler).__name__, {}
    suited = [case for case in cases() if case.kind in sampler.handles and case.needs <= set(sampler.needs)]
    declined: list[Case] = []
    for check, case in _plan(suited, declined):
        trial = Trial(sampler, case, seed, draws)
        title = f"{check.__name__.replace('_', ' ')} on the {case.name} target"
        try:
            check(trial)
            outcomes[title] = "passed"
        except Fault as fault:
            raise ConformanceError(f"{name} fails the check of {title}. {fault}") from None
        except Exception as error:
            if check is not contract.shapes or not trial.declines(error):
                raise ConformanceError(
                    f"{name} fails the check of {title}. {type(error).__name__}: {error}"
                ) from error
            outcomes[title] = f"declined: {error}"
            declined.append(case)
    if len(declined) == len(suited):
        reason = next(iter(outcomes.values()), f"handles {sorted(sampler.handles)}")
        raise ConformanceError(f"{name} could be checked on no target. It {reason}")
    return outcomes


def _plan(suited: list[Case], declined: list[Case]) -> Iterator[tuple[Callable[[Trial], None], Case]]:
    """Exact checks come first, since they can say best what is wrong. `declined` grows as the shapes are tried."""
    yield from ((contract.shapes, case) for case in suited)
    accepted = [case for case in suited if case not in declined]
    yield from ((contract.cached_density, case) for case in accepted)
    first_of_kind = {case.kind: case for case in reversed(accepted)}
    for check in (contract.seeds, contract.resuming, contract.frozen_tuning):
        yield from ((check, case) for case in reversed(first_of_kind.values()))
    yield from ((invariance, case) for case in accepted)
