"""The checks that need no statistics: each compares runs, or states, exactly."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppl.engine.block import Block
from ppl.engine.chain import Chain
from ppl.engine.snapshot import restore, snapshot
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.native.record import Record, Workspace
from ppl.testing.cases import Values
from ppl.testing.trial import Fault, Trial

_Path = tuple[Any, ...]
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
    if all(np.allclose(first[name], trial.start[name], rtol=1e-12) for name in trial.case.own):
        raise Fault("It never moved from its start.")
    if _same(first, trial.values(1)) or all(np.array_equal(*first[name]) for name in trial.case.own):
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
    """What the sampler `provides`; and a float "log_density" in a dict, which means the same by convention."""
    chain = trial.chain()
    block, promised = chain.sweep.blocks[-1], set(trial.sampler.provides)
    if type(block.state) in (dict, Record) and isinstance(block.state.get("log_density"), float):
        promised.add("log_density")
    for _ in range(50):
        previous = block.target.position.copy()
        chain.run(1)
        before, after = map(block.target.log_density, (previous, block.target.position))
        cached, change = (
            block.state.get(name, np.nan) if name in promised else None
            for name in ("log_density", "log_density_change")
        )
        if cached is not None and not np.isclose(cached, after, rtol=1e-8, atol=1e-8):
            raise Fault(
                f"Its cached density is stale: state['log_density'] is {cached:.6g} after a step, but the "
                f"target's is {after:.6g} there. {_REFRESH}"
            )
        if change is not None and abs(change - (after - before)) > 1e-6 * (1 + abs(after)):
            raise Fault(
                f"It provides 'log_density_change', which is {change:.6g} after a step that changed the "
                f"target's log-density by {after - before:.6g}. Set it in every step, to NaN if it is unknown."
            )


def frozen_tuning(trial: Trial) -> None:
    """Put each real number of a later state into an earlier one, and see whether the next draws change."""
    chain = trial.chain()
    chain.run(1)  # In this step a sampler may still settle on its final tuning.
    for _ in range(5):  # A stale number that enters only one acceptance ratio need not change its outcome.
        _replay_with_later_values(trial, chain)


def _replay_with_later_values(trial: Trial, chain: Chain) -> None:
    block, saved, stream = chain.sweep.blocks[-1], snapshot(chain.sweep), chain.stream.copy()
    chain.run(20)
    later = {path: copy.copy(owner[key]) for path, owner, key in _block_reals(block)}
    position = block.target.position.copy()

    def replay(changed: bool, altered: _Path = ()) -> bytes:
        restore(chain.sweep, saved)
        chain.stream[:], block.target.changed = stream, changed
        for path, owner, key in _block_reals(block):
            if path == altered:
                _overwrite(owner, key, later[path])
        visited = b""
        for _ in range(8):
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
            f"as a momentum or an ensemble is, declare carries = {{{path[0]!r}}}. A sampler that wraps "
            "another must pass on `tune` and target.changed."
        )
    replay(changed)  # The chain goes on from a state that was not tampered with.


def _block_reals(block: Block, path: _Path = ()) -> Iterator[tuple[_Path, Any, Any]]:
    """Each float and float array of a state that the chain does not carry: its path, its container and its key."""
    for key in [key for key in block.state if key not in ("position", *block.sampler.carries)]:
        yield from _reals(block.state, key, (*path, key))


def _reals(owner: Any, key: Any, path: _Path) -> Iterator[tuple[_Path, Any, Any]]:
    value = owner[key]
    if isinstance(value, Sweep):
        # A sweep with a replica of its own is a chain in its own right. A fork moves the same values.
        for k, block in enumerate(() if value.owns_replica else value.blocks):
            yield from _block_reals(block, (*path, k))
    elif isinstance(value, Mapping) and not isinstance(value, Workspace | Target):
        for inner in list(value):
            yield from _reals(value, inner, (*path, inner))
    elif isinstance(value, list) and not isinstance(owner, Record):  # A record's lists hold handles.
        for k in range(len(value)):
            yield from _reals(value, k, (*path, k))
    elif isinstance(value, float | np.floating | np.ndarray) and np.asarray(value).dtype.kind == "f":
        yield path, owner, key


def _overwrite(owner: Any, key: Any, value: Any) -> None:
    old = owner[key]
    if not isinstance(old, np.ndarray) or old.shape != np.shape(value):
        owner[key] = copy.copy(value)
    elif old.flags.writeable:  # In place, since compiled code may hold the array's address.
        old[...] = value
