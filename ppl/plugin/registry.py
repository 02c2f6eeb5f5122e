"""Finding samplers by name: installed entry points, and those registered in this process."""

import difflib
import functools
from collections.abc import Callable
from importlib import metadata

from ppl.plugin.sampler import Sampler

GROUP = "ppl.samplers"
_registered: dict[str, Callable[[], Sampler]] = {}


@functools.cache
def _installed() -> dict[str, list[metadata.EntryPoint]]:
    found: dict[str, list[metadata.EntryPoint]] = {}
    for point in metadata.entry_points(group=GROUP):
        found.setdefault(point.name, []).append(point)
    return found


def _owner(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.value


def list_samplers() -> list[str]:
    """The names that `sample` takes. No plugin is imported."""
    return sorted({*_installed(), *_registered})


def register(name: str, sampler: Sampler | Callable[[], Sampler]) -> None:
    """Give a sampler, or its class, a name for this process. Registering a name again replaces it."""
    if not isinstance(name, str) or not (isinstance(sampler, Sampler) or callable(sampler)):
        raise TypeError(
            f"register takes a name and a ppl.Sampler or its class, not {name!r} and {sampler!r}."
        )
    if name in _installed():
        owner = _owner(_installed()[name][0])
        raise ValueError(f"The name {name!r} is claimed by both {sampler!r} and the distribution {owner}.")
    _registered[name] = (lambda: sampler) if isinstance(sampler, Sampler) else sampler


def builtin(name: str) -> Sampler:
    """One of our own, whatever else claims its name: installing a plugin never changes a default."""
    return _load(name, next(point for point in _installed()[name] if _is_ours(point)))


def _is_ours(point: metadata.EntryPoint) -> bool:
    return point.value.startswith("ppl.samplers.")


def find_sampler(choice: object) -> Sampler:
    """The sampler for a name, or the object itself."""
    if isinstance(choice, Sampler):
        return choice
    if isinstance(choice, type) and issubclass(choice, Sampler):
        raise TypeError(f"Pass an instance of the sampler, {choice.__name__}(), not its class.")
    if not isinstance(choice, str):
        raise TypeError(f"A sampler is a name or a ppl.Sampler, not {choice!r}.")
    if choice in _registered:
        return _checked(_registered[choice](), f"What was registered as {choice!r}")
    points = _installed().get(choice, [])
    if not points:
        near = difflib.get_close_matches(choice.lower(), list_samplers(), 1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise ValueError(f"There is no sampler {choice!r}. {hint}There are: {', '.join(list_samplers())}.")
    if len(points) > 1:
        owners = " and ".join(sorted(map(_owner, points)))
        raise ValueError(f"The name {choice!r} is claimed by {owners}. Uninstall one, or pass the object.")
    return _load(choice, points[0])


def _load(name: str, point: metadata.EntryPoint) -> Sampler:
    try:
        return _checked(_factory(point)(), point.value)
    except Exception as error:
        raise ImportError(
            f"The sampler {name!r} of the distribution {_owner(point)} is broken: {error!r}"
        ) from error


@functools.cache
def _factory(point: metadata.EntryPoint) -> Callable[[], object]:
    factory: Callable[[], object] = point.load()
    return factory


def _checked(sampler: object, source: str) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"{source} gives {sampler!r}, which is not a ppl.Sampler.")
    return sampler
