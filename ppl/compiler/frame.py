"""The context's layout. Every length, stride, scalar and address is a word there, not part of the code."""

import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.compiler.builder import Builder, Value
from ppl.native.memory import CACHE_LINE, Array, address_of

CODE, VALUE, STOP, FAILURES, ARGUMENT, VECTOR, STATUS = range(7)


@dataclass(frozen=True)
class Buffer:
    """Where a node's elements are: at the address in a word, or, for a scalar, in the word itself."""

    word: int
    direct: bool = False


class Frame:
    """The words of a context, as the code that reads them is written."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.context = Value(self.builder, "ptr", 1, "%context")
        self.words: list[int] = [0] * (STATUS + 1)
        self.scratch_words: list[int] = []  # These hold an offset, to which a context adds its own scratch.
        self.scratch_size = 0
        self.owners: list[Any] = []  # Of every address in the words.
        self.shared: dict[Hashable, Buffer] = {}

    def reserve(self, *values: int) -> int:
        self.words += values
        return len(self.words) - len(values)

    def word(self, index: int) -> Value:
        """A pointer to a word."""
        return self.context.at(index)

    def integer(self, value: int) -> Value:
        return self.word(self.reserve(value)).load("i64")

    def function(self, address: int) -> Value:
        return self.word(self.reserve(address)).load("ptr")

    def scalar(self, value: float = 0.0) -> Buffer:
        return Buffer(self.reserve(*struct.unpack("q", struct.pack("d", value))), direct=True)

    def data(self, array: Array) -> Buffer:
        self.owners.append(array)
        return Buffer(self.reserve(address_of(array)))

    def scratch(self, size: int) -> Buffer:
        self.scratch_words.append(self.reserve(self.scratch_size))
        self.scratch_size += -(-size * np.dtype(float).itemsize // CACHE_LINE) * CACHE_LINE
        return Buffer(self.scratch_words[-1])

    def pointer(self, buffer: Buffer) -> Value:
        return self.word(buffer.word) if buffer.direct else self.word(buffer.word).load("ptr")
