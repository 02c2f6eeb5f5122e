"""Labels: the form in which results store them, and when two of them are the same."""

import ast
import contextlib
import datetime
import pkgutil
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph.data import position
from ppl.native.memory import Array

ROUNDED = "floats too large to tell whole numbers apart"
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:[\d:.+Z-]+)?")
_CONSTRUCTOR = re.compile(
    r"np\.(u?int\d+|float\d+|str_|bytes_|True_|False_|datetime64|timedelta64)|Timestamp|Timedelta"
    r"|datetime\.(date|datetime|timedelta|timezone|timezone\.utc)|zoneinfo\.ZoneInfo"
)


class Label(NamedTuple):
    """A label, whichever type held it. `kind` is a plural noun for messages, such as "dates"."""

    kind: str
    text: str


def as_labels(values: Any) -> Array:
    """Labels as netCDF can hold them: numbers, dates without a time zone, or else their text."""
    values = list(values) if isinstance(values, Iterator) else values
    if isinstance(values, list | tuple) and any(isinstance(label, tuple) for label in values):
        values = [str(label) for label in values]
    labels = np.array(values)
    if labels.dtype.kind in "OT":
        import pandas as pd

        inferred = pd.Index(labels.ravel().tolist(), tupleize_cols=False)
        plain = isinstance(inferred.dtype, np.dtype) and inferred.dtype.kind != "O"
        labels = np.array(inferred if plain else [str(label) for label in labels.flat]).reshape(labels.shape)
    return labels


def canonical_labels(values: Any) -> list[Label]:
    """Labels, as users give them or as results store them, in a form that is equal if they mean the same.

    3 is 3.0 and np.int8(3), but not "3", and 1 is not True. Bytes are their text. A date is the same in any
    unit, and an instant in any time zone. Tuples are compared element by element.
    """
    return [_canonical(label) for label in as_labels(values).flat]


def find_labels(known: Array, wanted: Array) -> Array:
    """The position of each wanted label among distinct known ones, or -1. Both come from `as_labels`."""
    import pandas as pd

    pair = known, wanted.ravel()
    if {a.dtype.name for a in pair} == {"float32", "float64"} and all((abs(a) < 2**24).all() for a in pair):
        single = known.astype(np.float32), wanted.astype(np.float32)  # 1/3 differs between the precisions.
        known, wanted = single if pd.Index(single[0]).is_unique else (known, wanted)
    found = np.full(wanted.size, -1)
    if known.dtype == wanted.dtype or known.dtype.kind == wanted.dtype.kind == "U":
        found = pd.Index(known).get_indexer(wanted.ravel())
    if (rest := found < 0).any():
        distinct, inverse = np.unique(wanted.ravel()[rest], return_inverse=True)
        places = {label: place for place, label in enumerate(canonical_labels(known))}
        found[rest] = np.array([places.get(label, -1) for label in canonical_labels(distinct)])[inverse]
    return found.reshape(wanted.shape)


def present_labels(values: Any, name: str) -> Array:
    """Labels of a dimension, of which none may be missing."""
    import pandas as pd

    values = list(values) if isinstance(values, Iterator) else values
    labels = as_labels(values)
    missing = np.asarray(pd.isna(np.array(values, object) if labels.dtype.kind == "U" else labels))
    for at in np.argwhere(missing | np.ma.getmask(values))[:1]:
        raise ValueError(
            f"The label{position(tuple(at[: labels.ndim]))} of dimension {name!r} is missing. Leave out the "
            "rows that have no label, or give them one, as column.fillna('unknown') does."
        )
    return labels


def locate_labels(name: str, known: Array, wanted: Any) -> Array:
    """The positions of labels among those of a dimension. One that is absent is an error."""
    if isinstance(wanted, tuple) and (found := find_labels(known, np.array(str(wanted)))) >= 0:
        return found  # One label that is a tuple, and not a tuple of labels.
    labels = present_labels(wanted, name)
    found = find_labels(known, labels)
    for at in map(tuple, np.argwhere(found < 0)[:1]):
        some = ", ".join(map(shown_label, known[:5])) + (", ..." if len(known) > 5 else "")
        kind = canonical_labels(labels[at])[0].kind
        other = all(label.kind != kind for label in canonical_labels(known))
        raise KeyError(
            f"{shown_label(labels[at])}{position(at)} is not a label of {name!r}, which has {some}."
            + f" Its labels are not {kind}." * other
        )
    return found


def shown_label(label: Any) -> str:
    return repr(np.asarray(label).item()) if isinstance(label, str | bytes) else str(label)


def _canonical(label: Any) -> Label:
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, str) and isinstance(label := _parsed(str(label)), str):
        return Label("text", label)
    if isinstance(label, tuple):
        parts = [_canonical(part) for part in label]
        kinds = ", ".join(part.kind for part in parts)
        return Label(f"tuples of ({kinds})", repr([part.text for part in parts]))
    if isinstance(label, bool | np.bool_):
        return Label("booleans", str(label))
    if isinstance(label, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return _time(label)
    if isinstance(label, float | np.floating):
        if abs(label) >= 2 ** (np.finfo(type(label)).nmant + 1):
            return Label(ROUNDED, repr(float(label)))
        return Label("numbers", str(int(label)) if label.is_integer() else repr(float(str(label))))
    return Label("numbers" if isinstance(label, int | np.integer) else "text", str(label))


def _time(label: Any) -> Label:
    import pandas as pd

    if isinstance(label, np.timedelta64) and np.datetime_data(label.dtype)[0] in ("Y", "M"):
        return Label("durations", str(label.astype("m8[M]")))
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return Label("durations", str(pd.Timedelta(label)))
    zoned = getattr(label, "tzinfo", None) is not None
    instant = label if isinstance(label, np.datetime64) else pd.Timestamp(label).to_datetime64()  # In UTC.
    return Label("dates with a time zone" if zoned else "dates", str(np.datetime_as_string(instant, "auto")))


def _parsed(text: str) -> Any:
    """The tuple, bytes or date that `as_labels` wrote as this text, or else the text."""
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        if _DATE.fullmatch(text):
            return pkgutil.resolve_name("pandas:Timestamp")(text)
        if text.startswith(("b'", 'b"')):
            return bytes.decode(ast.literal_eval(text), errors="backslashreplace")
        if text.startswith("(") and isinstance(tree := ast.parse(text, mode="eval").body, ast.Tuple):
            return _evaluated(tree)
    return text


def _evaluated(tree: ast.expr) -> Any:
    """The value of a `repr`. Only `_CONSTRUCTOR`s are called, and any other object stays as its text."""
    if isinstance(tree, ast.Tuple):
        return tuple(map(_evaluated, tree.elts))
    if not isinstance(tree, ast.Call | ast.Attribute):
        return ast.literal_eval(tree)
    name = ast.unparse(tree.func if isinstance(tree, ast.Call) else tree)
    if not _CONSTRUCTOR.fullmatch(name):
        return ast.unparse(tree)
    found = pkgutil.resolve_name(name.replace("np.", "numpy.") if "." in name else f"pandas.{name}")
    if isinstance(tree, ast.Attribute):
        return found
    # A Timestamp's text already has its offset from UTC.
    options = {str(option.arg): _evaluated(option.value) for option in tree.keywords if option.arg != "tz"}
    return found(*map(_evaluated, tree.args), **options)
