"""Records: named fields laid out in memory, so that Python and compiled code share them by address.

This is the only module that knows where in its record a field lies.
"""

import functools
import hashlib
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Protocol, TypeAlias, dataclass_transform

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.typing.templates import AttributeTemplate
from numba.np.arrayobj import populate_array

from ppl.native.memory import Array, address_of, aligned


class Handle(Protocol):
    """Any object with an address. Compiled code sees that integer, or 0 for None."""

    @property
    def address(self) -> int: ...


Flag: TypeAlias = Annotated[bool, "Another thread may set it, so compiled code reads it afresh each time."]
Layout: TypeAlias = tuple[tuple[str, Any], ...]
"""Each field's name and kind: a key of `_SCALARS`, ("record", Layout) or ("array", element, ndim)."""

_SCALARS = {"float": float, "int": int, "bool": bool, "flag": bool, "handle": int}
_ANNOTATED: dict[Any, Any] = {
    float: "float",
    int: "int",
    bool: "bool",
    Flag: "flag",
    Handle: "handle",
    Handle | None: "handle",
    Handle | int: "handle",
    list[Handle]: ("array", "int64", 1),
}


@dataclass_transform(eq_default=False, kw_only_default=True)
class Record(Mapping[str, Any]):
    """Subclass it and annotate the fields, as for a dataclass. `Record(a_dict)` takes its fields from the dict.

    A field is a float, an int, a bool, a C-contiguous array, a `Handle`, another record, or a list of handles
    or of like records. Arrays are held by reference: Python may rebind one, and compiled code writes into it.
    """

    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        names = inspect.get_annotations(cls)
        cls._defaults = cls._defaults | {name: vars(cls)[name] for name in names if name in vars(cls)}
        for name in names:
            if name in ("address", "layout", "cell"):
                raise TypeError(f"{cls.__name__} cannot have a field named {name!r}.")
            setattr(cls, name, _property(name))

    def __init__(self, entries: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        declared, given = _annotations(type(self)), {**self._defaults, **(entries or {}), **fields}
        if declared and given.keys() != declared.keys():
            wrong = ", ".join(sorted(given.keys() ^ declared.keys()))
            raise TypeError(
                f"{type(self).__name__} needs its declared fields and no others, but for {wrong}."
            )
        self._objects = {name: _nested(given[name]) for name in declared or given}
        self.layout: Layout = tuple((n, _kind(n, x, declared.get(n))) for n, x in self._objects.items())
        self._places, size, self._numba_type_ = _arranged(self.layout)
        self._words = aligned(size, np.int64)
        self._floats = self._words.view(np.float64)
        self._lists: dict[str, Array] = {}
        self.address = address_of(self._words)
        for name, value in self._objects.items():
            self._write(name, value)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __iter__(self) -> Iterator[str]:
        return iter(self._objects)

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, name: str) -> Any:
        place, kind = self._places[name]
        if kind == "float":
            return self._floats.item(place)
        if kind in ("int", "bool", "flag"):
            return _SCALARS[kind](self._words.item(place))
        return self._objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        kind = self._places[name][1]
        if not isinstance(kind, str):
            value = _nested(value)
            if _kind(name, value, _annotations(type(self)).get(name)) != kind:
                raise TypeError(f"The state's {name!r} must keep its type and its number of dimensions.")
        self._objects[name] = value
        self._write(name, value)

    def cell(self, name: str) -> Array:
        """A number's own memory, as an array of no dimensions."""
        place, kind = self._places[name]
        return (self._floats if kind == "float" else self._words)[place, ...]

    def _write(self, name: str, value: Any) -> None:
        place, kind = self._places[name]
        if isinstance(value, list):
            value = self._lists[name] = np.array([item.address for item in value], np.int64)
        if kind == "float":
            self._floats[place] = value
        elif kind[0] == "array":
            self._words[place : place + 1 + value.ndim] = (address_of(value), *value.shape)
        else:
            self._words[place] = 0 if value is None else getattr(value, "address", value)


class Workspace(Record):
    """Tables and scratch memory that a sampler's `init` makes again, and that checkpoints therefore leave out."""


def _property(name: str) -> property:
    return property(lambda self: self[name], lambda self, value: self.__setitem__(name, value))


def _nested(value: Any) -> Any:
    return Record(value) if isinstance(value, dict) else value


@functools.cache
def _annotations(record: type) -> dict[str, Any]:
    hints = typing.get_type_hints(record, include_extras=True)
    return {name: hint for name, hint in hints.items() if name != "_defaults"}


@functools.cache
def _declared_kind(annotation: Any) -> Any:
    """The kind of a field when there is no value to look at, as in an empty list. Arrays have one axis here."""
    if annotation in _ANNOTATED:
        return _ANNOTATED[annotation]
    if typing.get_origin(annotation) is list:
        return ("array", _declared_kind(*typing.get_args(annotation)), 1)
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return (
            "record",
            tuple((name, _declared_kind(own)) for name, own in _annotations(annotation).items()),
        )
    return ("array", "float64", 1)


def _kind(name: str, value: Any, annotation: Any) -> Any:
    if annotation in _ANNOTATED or type(value) in _ANNOTATED:
        return _ANNOTATED.get(annotation) or _ANNOTATED[type(value)]
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.kind in "biuf":
        return ("array", _dtype_name(value.dtype), value.ndim)
    if isinstance(value, Record):
        return ("record", value.layout)
    if isinstance(value, list) and all(hasattr(item, "address") for item in value):
        if not value and annotation:
            return _declared_kind(annotation)
        kinds = {_kind(name, item, None) for item in value}
        return ("array", kinds.pop() if len(kinds) == 1 and "handle" not in kinds else "int64", 1)
    if hasattr(value, "address"):
        return "handle"
    for kind, family in (("bool", np.bool_), ("int", (int, np.integer)), ("float", (float, np.floating))):
        if isinstance(value, family):
            return kind
    raise TypeError(
        f"The state's {name!r} is a {type(value).__name__}. Compiled code takes numbers, C-contiguous "
        "numeric arrays, dicts or records of these, and handles."
    )


_dtype_name = functools.cache(str)


@functools.cache
def _arranged(layout: Layout) -> tuple[dict[str, tuple[int, Any]], int, "RecordType"]:
    """Each field's first word and kind, the number of words, and Numba's type."""
    places, size = {}, 0
    for name, kind in layout:
        places[name] = (size, kind)
        size += 1 + (kind[2] if kind[0] == "array" else 0)
    return places, size, RecordType(layout)


class RecordType(types.Type):  # type: ignore[misc]
    """Numba's view of a `Record`: a pointer with attributes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"Record_{hashlib.sha1(repr(layout).encode()).hexdigest()[:12]}")


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, str):
        return numba.from_dtype(np.dtype(_SCALARS.get(kind, kind)))
    return RecordType(kind[1]) if kind[0] == "record" else types.Array(_numba_type(kind[1]), kind[2], "C")


class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        kind = dict(record.layout).get(name)
        return kind and _numba_type(kind)


def _slot(builder: Any, record: Any, place: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(record, [ir.IntType(64)(8 * place)]), kind.as_pointer())


def _get(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    place, kind = _arranged(record_type.layout)[0][name]
    if kind == "flag":
        word = builder.load_atomic(_slot(builder, record, place, cgutils.intp_t), "monotonic", 8)
        return cgutils.is_not_null(builder, word)
    kind = _numba_type(kind)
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
    place, kind = _arranged(signature.args[0].layout)[0][name]
    if not isinstance(kind, str):
        raise numba.TypingError(f"Compiled code cannot rebind state.{name}: write into it with [:].")
    kind = _numba_type(kind)
    value = context.cast(builder, args[1], signature.args[1], kind)
    context.pack_value(builder, kind, value, _slot(builder, args[0], place, context.get_data_type(kind)))


def _unbox(_: RecordType, record: Any, call: Any) -> Any:
    number = call.pyapi.object_getattr_string(record, "address")
    address = call.pyapi.long_as_voidptr(number)
    call.pyapi.decref(number)
    return extending.NativeValue(address)


extending.register_model(RecordType)(extending.models.OpaqueModel)
extending.infer_getattr(_Attributes)
extending.unbox(RecordType)(_unbox)
imputils.lower_getattr_generic(RecordType)(_get)
imputils.lower_setattr_generic(RecordType)(_set)
