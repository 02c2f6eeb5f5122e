"""The checks that need no statistics: each compares runs, or states, exactly."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppl.engine.snapshot import restore, snapshot
from ppl.engine.sweep import Sweep
from ppl.native.record import Workspace
from ppl.testing.cases import Values
from ppl.testing.trial import Fault, Trial

_REFRESH = "Recompute whatever the state caches when target.changed is true, and after every move."


def _same(one: Values, other: Values) -> bool:
    return all(np.array_equal(one[name], other[name]) for name in one)


def shapes(trial: Trial) -> None:
    """The runner itself refuses a position or statistics of the wrong form. This adds what it lets pass."""
    result = trial.sample()
    if "lp" in result.sample_stats and not np.isfinite(result.sample_stats["lp"]).all():
        raise Fault("It kept a draw of zero density. A point whose log-density is -inf must be rejected.")
    for name in trial.sampler.stats:
        if name in result.sample_stats and np.isnan(result.sample_stats[name]).all():
            raise Fault(f"Its statistic {name!r} is always NaN.")


def seeds(trial: Trial) -> None:
    first = trial.values(cores=1)
    if not _same(first, trial.values(cores=1)):
        raise Fault(
            "The same seed gave other draws. Take every random number from the generator `rng` that is "
            "passed in, and keep whatever changes in the state, not on the sampler."
        )
    if not _same(first, trial.values(cores=2)):
        raise Fault(
            "The draws depend on `cores`. Chains run at once, so they must share nothing that changes."
        )
    if (first["x"] == trial.starts(1)[0]["x"]).all():
        raise Fault("It never moved from its start.")
    if _same(first, trial.values(1)) or np.array_equal(*first["x"]):
        raise Fault(
            "Another seed or chain gave the same draws, so it ignores its generator. Take every random "
            "number from the `rng` that is passed in."
        )


def resuming(trial: Trial) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial.sample(draws=13, checkpoint=folder)
        resumed = trial.values(checkpoint=folder)
    if not _same(resumed, trial.values()):
        raise Fault(
            "A run resumed from a checkpoint differs from an unbroken one. Keep whatever changes as plain "
            "data in the state, not in a closure or a handle, or give that object snapshot() and restore(data)."
        )


def cached_density(trial: Trial) -> None:
    chain = trial.chain()
    block = chain.sweep.blocks[-1]
    for _ in range(50):
        chain.run(1)
        if not isinstance(cached := block.state.get("log_density"), float):
            return
        actual = block.target.log_density(block.target.position)
        if not np.isclose(cached, actual, rtol=1e-8, atol=1e-8):
            raise Fault(
                f"Its cached density is stale: state['log_density'] is {cached:.6g} after a step, but the "
                f"target's is {actual:.6g} there. {_REFRESH}"
            )


def frozen_tuning(trial: Trial) -> None:
    """Put each real number of a later state into an earlier one, and see whether the next draws change."""
    chain = trial.chain()
    block, saved, stream = chain.sweep.blocks[-1], snapshot(chain.sweep), chain.stream.copy()
    carried = {"position", *trial.sampler.carries}
    chain.run(50)
    later = {path: copy.copy(value) for path, value in _reals(block.state) if path[0] not in carried}
    position = block.target.position.copy()

    def replay(changed: bool, path: tuple[str, ...] = ()) -> bytes:
        restore(chain.sweep, saved)
        chain.stream[:], block.target.changed = stream, changed
        if path:
            _overwrite(block.state, path, later[path])
        visited = b""
        for _ in range(20):
            chain.run(1)
            visited += block.target.position.tobytes()
        return visited

    try:
        expected = replay(changed := True)
    except ValueError as error:
        if not trial.declines(error):
            raise
        expected = replay(changed := False)
        later.pop(("log_density",), None)  # It is never told to refresh this.
    for path, value in later.items():
        if replay(changed, path) == expected:
            continue
        entry = "state" + "".join(f"[{key!r}]" for key in path)
        if np.ndim(value) == 0 and np.isclose(value, block.target.log_density(position)):
            raise Fault(f"Its cached density can go stale: it uses {entry} after a change. {_REFRESH}")
        raise Fault(
            f"Its tuning is not frozen: {entry} still changes when `tune` is False, and steers later draws. "
            "If that is a cache, recompute it when target.changed is true. If it is part of the Markov chain, "
            f"as a momentum or an ensemble is, declare carries = {{{path[0]!r}}}."
        )


def _reals(state: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping) and not isinstance(value, Workspace | Sweep):
            yield from _reals(value, (*path, key))
        elif isinstance(value, float | np.floating | np.ndarray) and np.asarray(value).dtype.kind == "f":
            yield (*path, key), value


def _overwrite(state: Any, path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        state = state.get(key, {})
    old = state.get(path[-1])
    if not isinstance(old, np.ndarray) or old.shape != np.shape(value):
        state[path[-1]] = copy.copy(value)
    elif old.flags.writeable:  # In place, since compiled code may hold the array's address.
        old[...] = value
