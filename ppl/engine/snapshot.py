"""A sweep's changing state as plain data, and back: what a checkpoint stores, and a remote worker receives.

A snapshot is a tree of lists, dicts with text keys, numbers, text, None and arrays. It is restored into an
object that was made the same way, by running `init` again, so handles and their addresses are never in it.
A handle that owns changing state is a `Sweep`, or has the methods `snapshot()` and `restore(data)`. A `Workspace`
holds none.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl.engine.block import Block
from ppl.engine.sampler import Sampler
from ppl.engine.sweep import Sweep
from ppl.engine.target import Pointer, Target
from ppl.native.memory import aligned_copy
from ppl.native.record import Record, Workspace


def snapshot(value: Any, where: str = "state") -> Any:
    """A copy of all that can change in a sweep or a state. Anything but a leaf is {kind: contents}."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.copy("K") if isinstance(value, np.ndarray) else {"scalar": np.array(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Sweep):
        return {"sweep": [snapshot(_memory(value)), *map(_block_snapshot, value.blocks)]}
    if hasattr(value, "snapshot") and hasattr(value, "restore"):
        return {"own": snapshot(value.snapshot(), where)}
    if isinstance(value, np.random.Generator):
        spawned = getattr(value.bit_generator.seed_seq, "n_children_spawned", 0)
        return {"generator": [snapshot(value.bit_generator.state), spawned]}
    if isinstance(value, Mapping) and not isinstance(value, Workspace | Target):
        return {"dict": [[snapshot(k), snapshot(item, f"{where}[{k!r}]")] for k, item in value.items()]}
    if hasattr(value, "address") or callable(value) or isinstance(value, Pointer | Target | Sampler):
        held = [
            *getattr(value, "__dict__", {}).values(),
            *(value.values() if isinstance(value, Record) else ()),
        ]
        if any(isinstance(item, Sweep) for item in held):
            raise TypeError(f"{where} owns a Sweep, so it needs the methods snapshot() and restore(data).")
        return {"handle": None}
    if dataclasses.is_dataclass(value):
        return {"fields": snapshot(_fields(value), where)}
    for kind in (list, tuple, deque):
        if isinstance(value, kind):
            return {kind.__name__: [snapshot(item, f"{where}[{k}]") for k, item in enumerate(value)]}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint or an executor cannot carry. A state holds "
        "numbers, text, arrays, Generators, lists and dicts of these, or objects with the methods snapshot() "
        "and restore(data)."
    )


def restore(current: Any, saved: Any) -> Any:
    """The saved value. Sweeps, records, generators and handles are those of `current`, overwritten.

    Raises ValueError if the two were not made alike.
    """
    if not isinstance(saved, dict):
        return saved.copy("K") if isinstance(saved, np.ndarray) else saved
    ((kind, contents),) = saved.items()
    if kind == "scalar":
        return contents[()]
    if kind == "generator":
        return _restore_generator(current, restore(None, contents[0]), contents[1])
    if isinstance(current, Workspace):  # An earlier release may have saved what is now made again.
        return current
    if kind == "dict":
        return _restore_mapping(current, {restore(None, key): item for key, item in contents})
    if kind in ("list", "tuple", "deque"):
        return _restore_sequence(current, kind, contents)
    _require(current is not None, "it holds an object that the sampler's init does not make")
    if kind == "sweep":
        _restore_sweep(current, *contents)
    elif kind == "own":
        current.restore(restore(current.snapshot(), contents))
    elif kind == "fields":
        return dataclasses.replace(current, **restore(_fields(current), contents))
    return current


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(f"The saved state does not fit this sampler: {otherwise}.")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _memory(sweep: Sweep) -> list[Any]:
    replica = sweep.replica
    parameters = [replica.arrays[node] for node in replica.density.parameters]
    return [replica.reals, replica.codes, *parameters] if sweep.owns_replica else []


def _block_snapshot(block: Block) -> list[Any]:
    stats = {} if block.compiled else block.stats  # A kernel's are in its state.
    state = snapshot(block.state, f"{block.name}'s state")
    return [state, snapshot(stats), snapshot(block.rng), block.target.changed]


def _restore_sweep(sweep: Any, memory: Any, *blocks: Any) -> None:
    _require(isinstance(sweep, Sweep) and len(sweep.blocks) == len(blocks), "it has other blocks")
    for block, (state, stats, rng, changed) in zip(sweep.blocks, blocks):
        block.state = restore(block.state, state)
        restore({} if block.compiled else block.stats, stats)
        restore(block.rng, rng)
        block.target.changed = changed
    _require([a.shape for a in _memory(sweep)] == [a.shape for a in memory["list"]], "it has other variables")
    for array, values in zip(_memory(sweep), memory["list"]):
        array[...] = values


def _restore_generator(current: Any, state: dict[str, Any], spawned: int) -> np.random.Generator:
    if not isinstance(current, np.random.Generator):
        current = np.random.Generator(getattr(np.random, state["bit_generator"])(0))
    current.bit_generator.state = state
    if (behind := spawned - getattr(current.bit_generator.seed_seq, "n_children_spawned", 0)) > 0:
        current.spawn(behind)
    return current  # type: ignore[no-any-return]


def _restore_sequence(current: Any, kind: str, contents: list[Any]) -> Any:
    known = list(current) if isinstance(current, list | tuple | deque) else []
    items = [restore(known[k] if k < len(known) else None, item) for k, item in enumerate(contents)]
    if kind == "deque":
        return deque(items, getattr(current, "maxlen", None))
    return items if kind == "list" else getattr(current, "_make", tuple)(items)


def _restore_mapping(current: Any, saved: dict[Any, Any]) -> Any:
    if not isinstance(current, Record):
        known = current if isinstance(current, Mapping) else {}
        return {key: restore(known.get(key), item) for key, item in saved.items()}
    _require(saved.keys() == current.keys(), f"the two differ in {sorted(saved.keys() ^ current.keys())}")
    for name, item in saved.items():
        old = current[name]
        if isinstance(old, np.ndarray) and isinstance(item, np.ndarray) and old.shape == item.shape:
            # In place, because other records and compiled code may hold this array's address.
            if old.flags.writeable:
                old[...] = item
                continue
            if np.array_equal(old, item, equal_nan=True):
                continue
        new = aligned_copy(item) if isinstance(item, np.ndarray) else restore(old, item)
        same_handles = isinstance(old, list) and len(old) == len(new)
        if new is not old and not same_handles:
            current[name] = new
    return current
