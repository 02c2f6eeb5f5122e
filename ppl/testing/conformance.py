"""`check_sampler`: which checks a sampler's declarations call for, and what came of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Sampler
from ppl.modeling.joint import Model
from ppl.runner.job import checked_count, checked_seed
from ppl.testing import contract
from ppl.testing.cases import Case, authors_case
from ppl.testing.invariance import invariance
from ppl.testing.targets import targets, with_second_block
from ppl.testing.trial import Fault, Trial

FALSE_ALARMS = 1e-4
"""The probability that a correct sampler fails. The targets share it equally."""


class ConformanceError(AssertionError):
    """A sampler failed a check."""


def check_sampler(
    sampler: str | Sampler, *, models: Model | Iterable[Model] = (), draws: int = 300, seed: int | None = 0
) -> dict[str, str]:
    """Raise ConformanceError at the first check that a sampler fails, saying what is wrong.

    A correct sampler fails for about 1 seed in 10,000, or fewer. It may decline one of the kit's targets, by a
    ValueError that has the name of its class, but it must accept some target, and all of `models`.

    Args:
        sampler: A sampler or its name. Its `handles` and `needs` choose the targets.
        models: Further targets. Each must suit `enumerate_states`, or have only proper priors and likelihoods.
        draws: For each of at least 32 chains on a target. More find a smaller bias.
        seed: Decides every run.

    Returns:
        For each check, "passed", or "declined: " and the sampler's reason.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    sampler, draws, seed = find_sampler(sampler), checked_count(draws, "draws", 20), checked_seed(seed)
    name, outcomes = type(sampler).__name__, dict[str, str]()
    authors = [
        authors_case(model, sampler) for model in (models if isinstance(models, Iterable) else [models])
    ]
    authors = [replace(case, name=f"{case.name} (models[{k}])") for k, case in enumerate(authors)]
    suited = [case for case in targets() if case.demands <= {*sampler.handles, *sampler.needs}]
    most = len(suited) + len({case.demands for case in suited}) + len(authors)

    def passes(check: Callable[[Trial], None], case: Case) -> bool:
        __tracebackhide__ = True
        trial = Trial(sampler, case, seed, draws, FALSE_ALARMS / most)
        title = f"{check.__name__.replace('_', ' ')} on the {case.name} target"
        try:
            check(trial)
            outcomes[title] = "passed"
        except Fault as fault:
            raise ConformanceError(f"{name} fails the check of {title}. {fault}") from None
        except Exception as error:
            if check is not contract.shapes or case in authors or not trial.declines(error):
                raise ConformanceError(
                    f"{name} fails the check of {title}. {type(error).__name__}: {error}"
                ) from error
            outcomes[title] = f"declined: {error}"
        return outcomes[title] == "passed"

    accepted = [case for case in suited if passes(contract.shapes, case)]
    first_of_kind = list({case.demands: case for case in reversed(accepted)}.values())[::-1]
    further = [*map(with_second_block, first_of_kind), *authors]
    accepted += [case for case in further if passes(contract.shapes, case)]
    if not accepted:
        reason = next(iter(outcomes.values()), f"handles {sorted(sampler.handles)}")
        raise ConformanceError(f"{name} could be checked on no target. It {reason}")
    # Exact checks come first, since they can say best what is wrong.
    for case in accepted:
        passes(contract.cached_density, case)
    for check in (contract.seeds, contract.resuming, contract.frozen_tuning):
        for case in (*first_of_kind, *authors):
            passes(check, case)
    for case in accepted:
        passes(invariance, case)
    return outcomes
