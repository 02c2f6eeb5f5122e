"""Finding samplers by name: installed entry points, and those registered in this process."""

import difflib
import functools
import importlib
import re
from collections.abc import Callable
from importlib import metadata

from ppl.engine.sampler import Sampler

GROUP, OURS = "ppl.samplers", "ppl-mcmc"
_registered: dict[str, Callable[[], Sampler]] = {}


@functools.cache
def _installed() -> dict[str, list[metadata.EntryPoint]]:
    """Each name's claims, as of the last look. Of a distribution found twice on the path, the first counts."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    seen = set()
    for distribution in metadata.distributions():
        try:
            points = distribution.entry_points.select(group=GROUP)
        except (TypeError, ValueError):  # Unreadable metadata must not hide the others' samplers.
            continue
        if points and (owner := re.sub(r"[-_.]+", "-", str(distribution.name)).lower()) not in seen:
            seen.add(owner)
            for point in points:
                found.setdefault(point.name, []).append(point)
    return found


@functools.cache
def _ours() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.distribution(OURS).entry_points.select(group=GROUP)}


def _owner(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.value


def list_samplers() -> list[str]:
    """The names that `sample` takes. No plugin is imported."""
    importlib.invalidate_caches()  # A notebook may have installed one since the last look.
    _installed.cache_clear()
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
    return _load(name, _ours()[name])


def find_sampler(choice: object) -> Sampler:
    """The sampler for a `choice`: a name from `list_samplers`, or the object itself."""
    if isinstance(choice, Sampler):
        return choice
    if isinstance(choice, type) and issubclass(choice, Sampler):
        raise TypeError(f"Pass an instance of the sampler, {choice.__name__}(), not its class.")
    if not isinstance(choice, str):
        raise TypeError(f"A sampler is a name or a ppl.Sampler, not {choice!r}.")
    if choice not in _registered and choice not in _installed() and choice not in (names := list_samplers()):
        near = difflib.get_close_matches(choice.lower(), names, 1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise ValueError(f"There is no sampler {choice!r}. {hint}There are: {', '.join(names)}.")
    points = _installed().get(choice, [])
    if len(points) + (choice in _registered) > 1:
        owners = " and ".join([*sorted(map(_owner, points)), *["ppl.register"] * (choice in _registered)])
        raise ValueError(f"The name {choice!r} is claimed by {owners}. Uninstall one, or pass the object.")
    if points:
        return _load(choice, points[0])
    return _checked(_registered[choice](), f"What was registered as {choice!r}")


def _load(name: str, point: metadata.EntryPoint) -> Sampler:
    try:
        found = _loaded(point)
        return _checked(found() if callable(found) else found, point.value)
    except (Exception, SystemExit) as error:
        raise ImportError(
            f"The sampler {name!r} of the distribution {_owner(point)} is broken: {error!r}"
        ) from error


@functools.cache
def _loaded(point: metadata.EntryPoint) -> object:
    return point.load()


def _checked(sampler: object, source: str) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"{source} gives {sampler!r}, which is not a ppl.Sampler.")
    return sampler
