"""Keeping BLAS on one thread, because the order of its sums, and so the draws, would depend on the cores."""

import contextlib
import functools
from typing import Any

SMALL = 16
"""No BLAS splits a product whose result has sides this short."""


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread(dim: int) -> Any:
    """A context for linear algebra on vectors of this length."""
    return contextlib.nullcontext() if dim <= SMALL else _controller().limit(limits=1, user_api="blas")
