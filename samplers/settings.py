"""Checks of a sampler's settings, made when it is constructed."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def require_between(sampler: object, name: str, low: float, high: float = math.inf) -> None:
    """The setting must be a number strictly between the limits."""
    value: Any = getattr(sampler, name)
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        limits = f"above {low}" if high == math.inf else f"between {low} and {high}, exclusive"
        raise ValueError(f"{type(sampler).__name__}'s {name} must be a number {limits}, not {value!r}.")


def require_betas(sampler: object, most: int) -> None:
    """The setting `betas` must be finite numbers. It becomes a sorted tuple of floats, each once."""
    given: Any = getattr(sampler, "betas")  # noqa: B009
    values = np.asarray(given)
    if values.dtype.kind not in "iuf" or values.ndim != 1 or not np.isfinite(values).all():
        raise ValueError(f"{type(sampler).__name__}'s betas must be a list of finite numbers, not {given!r}.")
    if not 0 < len(values) <= most:
        raise ValueError(f"{type(sampler).__name__} takes from 1 to {most} betas, not {len(values)}.")
    object.__setattr__(sampler, "betas", tuple(np.unique(values.astype(float)).tolist()))


def require_count(sampler: object, name: str, least: int = 1, most: float = math.inf) -> None:
    """The setting must be a whole number within the limits."""
    value: Any = getattr(sampler, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{type(sampler).__name__}'s {name} must be a whole number {limits}, not {value!r}.")
