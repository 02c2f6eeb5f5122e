"""Records: named fields laid out in memory, so that Python and compiled code share them by address.

This is the only module that knows where in its record a field lies.
"""

import ctypes
import functools
import hashlib
import inspect
import operator
import struct
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Never, Protocol, TypeAlias, dataclass_transform

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.typing.templates import AttributeTemplate
from numba.np.arrayobj import populate_array

from ppl.native.jit import c_function
from ppl.native.memory import CACHE_LINE, Array, address_of


class Handle(Protocol):
    """Any object with an address. Compiled code sees that integer, or 0 for None."""

    @property
    def address(self) -> int: ...


Flag: TypeAlias = Annotated[bool, "Another thread may set it, so compiled code reads it afresh each time."]
Layout: TypeAlias = tuple[tuple[str, Any], ...]
"""Each field's name and kind. A kind is a key of `_SCALARS`, the name of a record's type, or (element, ndim)."""

_SCALARS = {"float": float, "int": int, "bool": bool, "flag": bool, "handle": int}
_NUMBERS = frozenset({"float", "int", "bool", "flag"})
_C_TYPES: dict[type, Any] = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_bool}
_ANNOTATED: dict[Any, Any] = {
    float: "float",
    int: "int",
    bool: "bool",
    Flag: "flag",
    Handle: "handle",
    Handle | None: "handle",
    Handle | int: "handle",
    list[Handle]: ("int64", 1),
}
_record_types: dict[str, "RecordType"] = {}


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
            if hasattr(Record, name) or name == "address":
                raise TypeError(
                    f"{cls.__name__} cannot have a field named {name!r}, which records use themselves."
                )
            setattr(cls, name, _property(name, names[name]))

    def __init__(self, entries: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        declared, objects = _declared(type(self)), {**self._defaults, **(entries or {}), **fields}
        if declared and objects.keys() != declared.keys():
            wrong = ", ".join(sorted(objects.keys() ^ declared.keys()))
            raise TypeError(
                f"{type(self).__name__} must be given its declared fields and no others. Check {wrong}."
            )
        # A run makes dozens of records, so this packs all the fields at once.
        self._objects, kinds, words = objects, [], []
        self._lists: dict[str, Array] = {}
        for name, kind in (declared or dict.fromkeys(objects)).items():
            if kind == "float":
                words.append(objects[name])
            elif kind in _NUMBERS:
                words.append(int(objects[name]))
            else:
                kind, own = self._held(name, objects[name], kind)
                words += own
            kinds.append(kind)
        self._numba_type_, structure = _record_type(tuple(declared or objects), tuple(kinds))
        self._memory = structure.from_buffer_copy(struct.pack(self._numba_type_.format, *words))
        self.address = ctypes.addressof(self._memory) + CACHE_LINE

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __deepcopy__(self, memo: Any) -> Never:
        raise TypeError(
            f"A {type(self).__name__} holds addresses, so make a new one in place of a deep copy."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._objects)

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, name: str) -> Any:
        kind = self._numba_type_.places[name][1]
        return getattr(self._memory, name) if kind in _NUMBERS else self._objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        place, kind = self._numba_type_.places[name]
        if kind in _NUMBERS:
            setattr(self._memory, name, _SCALARS[kind](value))
        else:
            words = self._held(name, value, _declared(type(self)).get(name), kind)[1]
            struct.pack_into(f"={len(words)}q", self._memory, CACHE_LINE + 8 * place, *words)

    def cell(self, name: str) -> Array:
        """A number's own memory, as an array of no dimensions."""
        place, kind = self._numba_type_.places[name]
        return np.ndarray((), float if kind == "float" else np.int64, self._memory, CACHE_LINE + 8 * place)

    def _held(
        self, name: str, value: Any, declared: Any, required: Any = None
    ) -> tuple[Any, tuple[Any, ...]]:
        """Keep a field's value alive, and return its kind and its words."""
        kind: Any
        words: tuple[Any, ...]
        if isinstance(value, dict):
            value = Record(value)
        if declared == "handle" or required == "handle":
            kind, words = "handle", (0 if value is None else getattr(value, "address", value),)
        elif isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.kind in "biuf":
            kind, words = (_dtype_name(value.dtype), value.ndim), (address_of(value), *value.shape)
        elif hasattr(value, "address"):
            kind, words = _pointer_kind(value), (value.address,)
        elif isinstance(value, list) and all([hasattr(item, "address") for item in value]):
            addresses = np.array([item.address for item in value], np.int64)
            kind, words = _list_kind(value, declared), (address_of(addresses), len(value))
        else:
            kind = _number_kind(name, value)
            words = (_SCALARS[kind](value),)
        if required is not None and required != kind:
            raise TypeError(f"The state's {name!r} must keep its type and its number of dimensions.")
        self._objects[name] = value
        if isinstance(value, list):
            self._lists[name] = addresses
        return kind, words


class Workspace(Record):
    """Tables and scratch memory that a sampler's `init` makes again, and that checkpoints therefore leave out."""


def _property(name: str, annotation: Any) -> property:
    is_number = annotation in (float, int, bool, Flag)
    read = operator.attrgetter(f"_memory.{name}") if is_number else operator.itemgetter(name)
    return property(read, lambda self, value: self.__setitem__(name, value))


@functools.cache
def _declared(record: type) -> dict[str, Any]:
    """The kind of each annotated field. For an array or a record, its value has the last word."""
    hints = typing.get_type_hints(record, include_extras=True)
    return {name: _declared_kind(hint) for name, hint in hints.items() if name != "_defaults"}


def _declared_kind(annotation: Any) -> Any:
    if annotation in _ANNOTATED:
        return _ANNOTATED[annotation]
    if typing.get_origin(annotation) is list:
        return _declared_kind(*typing.get_args(annotation)), 1
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return _record_type(tuple(_declared(annotation)), tuple(_declared(annotation).values()))[0].name
    return "float64", 1


def _pointer_kind(value: Handle) -> Any:
    kind = getattr(value, "_numba_type_", None)
    return kind.name if isinstance(kind, RecordType) else "handle"


def _list_kind(items: list[Handle], declared: Any) -> Any:
    if declared == ("int64", 1) or not items:
        return declared or ("int64", 1)
    kinds = set(map(_pointer_kind, items))
    return kinds.pop() if len(kinds) == 1 and "handle" not in kinds else "int64", 1


def _number_kind(name: str, value: Any) -> str:
    for kind, family in (
        ("bool", bool | np.bool_),
        ("int", int | np.integer),
        ("float", float | np.floating),
    ):
        if isinstance(value, family):
            return kind
    raise TypeError(
        f"The state's {name!r} is a {type(value).__name__}. Compiled code takes numbers, C-contiguous "
        "numeric arrays, dicts or records of these, and handles."
    )


_dtype_name = functools.cache(str)


class RecordType(types.Type):  # type: ignore[misc]
    """Numba's view of a `Record`: a pointer with attributes. `places` has each field's first word, and its kind."""

    def __init__(self, layout: Layout) -> None:
        self.places, codes = {}, ""
        for name, kind in layout:
            self.places[name] = len(codes), kind
            codes += "d" if kind == "float" else "q" * (1 + (kind[1] if isinstance(kind, tuple) else 0))
        # The padding keeps other memory, and so other threads, off the record's cache lines.
        self.format = f"={CACHE_LINE}x{codes}{CACHE_LINE}x"
        super().__init__(f"Record_{hashlib.sha1(repr(layout).encode()).hexdigest()[:12]}")


@functools.cache
def _record_type(names: tuple[str, ...], kinds: tuple[Any, ...]) -> tuple[RecordType, Any]:
    """Numba's view of a layout, and a ctypes Structure by which Python reads and writes its numbers."""
    found = RecordType(tuple(zip(names, kinds)))
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, (place, kind) in found.places.items():
        if kind in _NUMBERS:
            start, number = CACHE_LINE + 8 * place, _C_TYPES[_SCALARS[kind]]
            fields += [("", ctypes.c_char * (start - end)), (name, number)]
            end = start + ctypes.sizeof(number)
    fields.append(("", ctypes.c_char * (struct.calcsize(found.format) - end)))
    structure = type(found.name, (ctypes.Structure,), {"_fields_": fields})
    return _record_types.setdefault(found.name, found), structure


def compile_for(function: Callable[..., int], *arguments: Any) -> int:
    """The address of a function compiled for these arguments: records, or the annotations `int` and `Stream`."""
    return c_function(
        function, _signature(*(x._numba_type_ if isinstance(x, Record) else x for x in arguments))
    )


@functools.cache
def _signature(*arguments: Any) -> Any:
    return types.int64(*(types.int64 if x is int else getattr(x, "__metadata__", [x])[0] for x in arguments))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.Array(_numba_type(kind[0]), kind[1], "C")
    return _record_types.get(kind) or numba.from_dtype(np.dtype(_SCALARS.get(kind, kind)))


class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return _numba_type(record.places[name][1]) if name in record.places else None


def _slot(builder: Any, record: Any, place: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(record, [ir.IntType(64)(8 * place)]), kind.as_pointer())


def _get(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    place, kind = record_type.places[name]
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
    place, kind = signature.args[0].places[name]
    if kind not in _SCALARS:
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
