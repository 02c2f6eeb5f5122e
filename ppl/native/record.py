"""A dict of plain data laid out in memory, so that Python and compiled code share it by address.

Python reads and writes `record["step"]`; compiled code, `record.step`. A field is a float, an int, a
bool, an array, a dict of the same, a handle, or a list of handles. A handle is any object with an
`address`, and compiled code sees that integer (for a list, an array of them).
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.typing.templates import AttributeTemplate
from numba.np.arrayobj import populate_array

from ppl.native.memory import address_of, aligned

Layout = tuple[tuple[str, Any], ...]  # Each field's name and kind: a type, (dtype, ndim), or [Layout].


class Record(Mapping[str, Any]):
    """Arrays are held by reference. Assigning one of another shape or identity rebinds the field."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._objects = {
            name: Record(value) if isinstance(value, dict) else value for name, value in fields.items()
        }
        self.layout: Layout = tuple((name, _kind(name, value)) for name, value in self._objects.items())
        self._places, size = _places(self.layout)
        self._words = aligned(size, np.int64)
        self._floats = self._words.view(np.float64)
        self._tables: dict[str, Any] = {}
        self.address = address_of(self._words)
        for name, value in self._objects.items():
            self._write(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._objects)

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, name: str) -> Any:
        place, kind = self._places[name]
        if kind in (float, int, bool):
            return kind((self._floats if kind is float else self._words)[place])
        return self._objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        kind = self._places[name][1]
        value = Record(value) if isinstance(value, dict) else value
        if kind not in (float, int, bool) and _kind(name, value) != kind:
            raise TypeError(f"The state's {name!r} must keep its type and its number of dimensions.")
        self._objects[name] = value
        self._write(name, value)

    def cell(self, name: str) -> Any:
        """A number's own memory, as an array of no dimensions."""
        place, kind = self._places[name]
        return (self._floats if kind is float else self._words)[place, ...]

    def _write(self, name: str, value: Any) -> None:
        place, kind = self._places[name]
        if isinstance(value, list):
            value = self._tables[name] = np.array([item.address for item in value], np.int64)
        if kind is float:
            self._floats[place] = value
        elif isinstance(value, np.ndarray):
            self._words[place : place + 1 + value.ndim] = (address_of(value), *value.shape)
        else:
            self._words[place] = getattr(value, "address", value)


def _kind(name: str, value: Any) -> Any:
    if type(value) in (float, int, bool):
        return type(value)
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.kind in "biuf":
        return (value.dtype, value.ndim)
    if isinstance(value, Record):
        return (Record, value.layout)
    if isinstance(value, list) and all(hasattr(item, "address") for item in value):
        return (np.dtype(np.int64), 1)
    if hasattr(value, "address"):
        return object
    for kind, family in ((bool, np.bool_), (int, np.integer), (float, np.floating)):
        if isinstance(value, (kind, family)):
            return kind
    raise TypeError(
        f"The state's {name!r} is a {type(value).__name__}. Compiled code takes numbers, C-contiguous "
        "numeric arrays, dicts of these, and handles from the target."
    )


@functools.cache
def _places(layout: Layout) -> tuple[dict[str, tuple[int, Any]], int]:
    places, size = {}, 0
    for name, kind in layout:
        places[name] = (size, kind)
        size += 1 + (kind[1] if isinstance(kind, tuple) and kind[0] is not Record else 0)
    return places, size


class RecordType(types.Type):  # type: ignore[misc]
    """Numba's view of a `Record`: a pointer with attributes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"Record_{hashlib.sha1(repr(layout).encode()).hexdigest()[:12]}")

    def field(self, name: str) -> tuple[int, Any]:
        place, kind = _places(self.layout)[0][name]
        if not isinstance(kind, tuple):
            return place, {float: types.float64, bool: types.boolean}.get(kind, types.int64)
        if kind[0] is Record:
            return place, RecordType(kind[1])
        return place, types.Array(numba.from_dtype(kind[0]), kind[1], "C")


class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return record.field(name)[1] if name in dict(record.layout) else None


def _slot(builder: Any, record: Any, place: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(record, [ir.IntType(64)(8 * place)]), kind.as_pointer())


def _get(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    place, kind = record_type.field(name)
    if not isinstance(kind, types.Array):
        return context.unpack_value(builder, kind, _slot(builder, record, place, context.get_data_type(kind)))
    array = context.make_array(kind)(context, builder)
    shape = [builder.load(_slot(builder, record, place + 1 + k, cgutils.intp_t)) for k in range(kind.ndim)]
    strides = [cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.load(_slot(builder, record, place, array.data.type))
    populate_array(array, data, shape, strides[1:], strides[-1], meminfo=None)
    return array._getvalue()


def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    place, kind = signature.args[0].field(name)
    if not isinstance(kind, types.Number | types.Boolean):
        raise numba.TypingError(f"Compiled code cannot rebind state.{name}: write into it with [:].")
    value = context.cast(builder, args[1], signature.args[1], kind)
    context.pack_value(builder, kind, value, _slot(builder, args[0], place, context.get_data_type(kind)))


extending.register_model(RecordType)(extending.models.OpaqueModel)
extending.infer_getattr(_Attributes)
imputils.lower_getattr_generic(RecordType)(_get)
imputils.lower_setattr_generic(RecordType)(_set)
