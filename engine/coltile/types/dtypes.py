"""The column types: how each is held, which ones have a common type, and how they are written in JSON."""

from fractions import Fraction
from functools import cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa

Kind = Literal["null", "bool", "int", "float", "instant", "time", "duration", "text", "binary", "nested"]

NUMBERS: tuple[Kind, ...] = ("int", "float")
TEMPORAL: tuple[Kind, ...] = ("instant", "time", "duration")
STRINGS: tuple[Kind, ...] = ("text", "binary")
TICKS_PER_SECOND: dict[str, Fraction | int] = {
    "D": Fraction(1, 86_400),
    "s": 1,
    "ms": 10**3,
    "us": 10**6,
    "ns": 10**9,
}

_is = pa.types
_KINDS: dict[Kind, tuple[Any, ...]] = {
    "null": (_is.is_null,),
    "bool": (_is.is_boolean,),
    "int": (_is.is_integer,),
    "float": (_is.is_floating,),
    "instant": (_is.is_timestamp, _is.is_date),
    "time": (_is.is_time,),
    "duration": (_is.is_duration,),
    "text": (_is.is_string, _is.is_large_string, _is.is_string_view),
    "binary": (_is.is_binary, _is.is_large_binary, _is.is_binary_view, _is.is_fixed_size_binary),
}


def admit(type: pa.DataType) -> pa.DataType:
    """The type that a column of an outside table has in coltile."""
    if isinstance(type, pa.BaseExtensionType):
        return admit(type.storage_type)
    if _is.is_dictionary(type):
        return pa.dictionary(type.index_type, admit(type.value_type), type.ordered)
    return pa.float64() if _is.is_decimal(type) else type


def value_type(type: pa.DataType) -> pa.DataType:
    """The type of a column's values, seen through a dictionary."""
    return type.value_type if _is.is_dictionary(type) else type


def is_ordered(type: pa.DataType) -> bool:
    """Whether a column's dictionary lists its categories from the least to the greatest."""
    return bool(_is.is_dictionary(type) and type.ordered)


def with_wide_index(type: pa.DataType) -> pa.DataType:
    """For a column that comes in pieces with a dictionary each, which together may outgrow a narrow index."""
    return pa.dictionary(pa.int32(), type.value_type, type.ordered) if _is.is_dictionary(type) else type


@cache
def kind_of(type: pa.DataType) -> Kind:
    """The family of a column's values. "nested" stands for every type that coltile cannot hold."""
    values = value_type(type)
    return next((kind for kind, tests in _KINDS.items() if any(test(values) for test in tests)), "nested")


@cache
def dictionary_type(type: pa.DataType) -> pa.DataType | None:
    """The type of the host array that a column's values index, or None where it holds the values itself."""
    kind = kind_of(type)
    if kind in STRINGS:
        return pa.large_string() if kind == "text" else pa.large_binary()
    return type.value_type if _is.is_dictionary(type) else None


@cache
def storage_dtype(type: pa.DataType) -> np.dtype[Any]:
    """The dtype of a column's array."""
    kind = kind_of(type)
    if dictionary_type(type) is not None:
        return np.dtype(np.int32)
    if kind in ("null", "bool"):
        return np.dtype(np.bool_)
    prefix = "f" if kind == "float" else "u" if _is.is_unsigned_integer(type) else "i"
    return np.dtype(f"{prefix}{type.bit_width // 8}")


@cache
def arrow_type(dtype: np.dtype[Any]) -> pa.DataType:
    return pa.from_numpy_dtype(dtype)


def time_unit(type: pa.DataType) -> str:
    """The NumPy name of one tick of a temporal type."""
    if _is.is_date(type):
        return "D" if _is.is_date32(type) else "ms"
    return str(type.unit)


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The narrowest type for the values of both, or None.

    64-bit integers fit neither float64 nor the other sign in general, so readers check each value.
    """
    if first == second or _is.is_null(second):
        return first
    if _is.is_null(first):
        return second
    if _is.is_dictionary(first) or _is.is_dictionary(second):
        values = common_type(value_type(first), value_type(second))
        if values is None or not (_is.is_dictionary(first) and _is.is_dictionary(second)):
            return values
        return pa.dictionary(pa.int32(), values, first.ordered and second.ordered)
    kinds = {kind_of(first), kind_of(second)}
    if kinds <= set(NUMBERS):
        dtype = np.promote_types(storage_dtype(first), storage_dtype(second))
        return pa.int64() if kinds == {"int"} and dtype.kind == "f" else arrow_type(dtype)
    if kinds <= set(STRINGS):
        return pa.large_string() if kinds == {"text"} else pa.large_binary()
    if len(kinds) > 1 or not kinds <= set(TEMPORAL):
        return None
    finer = max(first, second, key=lambda type: (TICKS_PER_SECOND[time_unit(type)], _is.is_timestamp(type)))
    if _is.is_date(finer) and not (_is.is_date(first) and _is.is_date(second)):
        # date64 counts milliseconds, but holds whole days.
        finer = pa.timestamp("ms")
    zones = {getattr(type, "tz", None) for type in (first, second)}
    if len(zones) == 1:
        return finer
    return None if None in zones else pa.timestamp(finer.unit, "UTC")


def widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    """Whether `narrow` is the null type, or a type of plain numbers each of which `wide` holds exactly."""
    if _is.is_null(narrow):
        return True
    numbers = all(_is.is_integer(type) or _is.is_floating(type) for type in (narrow, wide))
    return numbers and narrow.bit_width < wide.bit_width and common_type(narrow, wide) == wide


def type_to_json(type: pa.DataType) -> Any:
    """pyarrow's alias for a type, or an object for the three types that have none."""
    if _is.is_dictionary(type):
        values = type_to_json(type.value_type)
        return {"name": "dictionary", "index": str(type.index_type), "values": values, "ordered": type.ordered}
    if _is.is_timestamp(type) and type.tz:
        return {"name": "timestamp", "unit": type.unit, "tz": type.tz}
    if _is.is_fixed_size_binary(type):
        return {"name": "fixed_size_binary", "width": type.byte_width}
    return str(type)


def type_from_json(spec: Any) -> pa.DataType:
    match spec:
        case str():
            return pa.type_for_alias(spec)
        case {"name": "dictionary", "index": index, "values": values, "ordered": ordered}:
            return pa.dictionary(type_from_json(index), type_from_json(values), ordered)
        case {"name": "timestamp", "unit": unit, "tz": zone}:
            return pa.timestamp(unit, zone)
        case {"name": "fixed_size_binary", "width": width}:
            return pa.binary(width)
    raise ValueError(f"unknown type {spec!r}")
