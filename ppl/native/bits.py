"""Counting the bits of a word, in compiled code."""

from typing import Any

from numba.core import cgutils

from ppl.native.jit import intrinsic


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """How many of a whole number's lowest bits are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return word(word), emit
