"""Single values: as exact numbers, so that thresholds move between types without rounding, and as text."""

import datetime
import decimal
import math
import re
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from coltile.errors import ColumnTypeError
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, storage_dtype, time_unit

Exact: TypeAlias = Fraction | float
"""A number, or seconds for a temporal value. It is a float only when infinite or NaN."""


def plain_value(value: Any) -> Any:
    """An Arrow scalar, such as `pyarrow.compute.max` returns, as the Python value in it. pandas' nulls are None."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.as_py() if isinstance(value, pa.Scalar) else value


def as_scalar(value: Any) -> pa.Scalar:
    """A Python, NumPy or pandas value as an Arrow scalar."""
    if isinstance(value, pa.Scalar):
        return value
    if hasattr(value, "unit") and hasattr(value, "asm8"):
        # pyarrow would take a pandas value for its microsecond base class.
        scalar = as_scalar(value.asm8)
        return scalar.cast(pa.timestamp(value.unit, "UTC")) if getattr(value, "tzinfo", None) else scalar
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = np.datetime_data(value.dtype)[0]
        if isinstance(value, np.timedelta64) and unit in ("M", "Y"):
            raise ColumnTypeError(f"{value!r} has no one length: give it in days")
        value = value if unit in ("ms", "us", "ns") else value.astype(f"{value.dtype.kind}8[s]")
    if isinstance(value, decimal.Decimal):
        value = float(value)
    try:
        return pa.scalar(value, pa.uint64() if type(value) is int and value >= 2**63 else None)
    except (pa.ArrowException, OverflowError) as error:
        raise ColumnTypeError(f"{value!r} is not a value that a column can hold") from error


def comparable(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether two types' values lie on one scale."""
    kinds = {kind_of(first), kind_of(second)}
    return len(kinds) == 1 or kinds <= {"bool", "int", "float"} or kinds == {"text", "binary"}


def exact(stored: Any, type: pa.DataType) -> Exact:
    """The exact value of one Python number taken from a column's array."""
    if isinstance(stored, float) and not math.isfinite(stored):
        return stored
    number = Fraction(stored)
    return number / TICKS_PER_SECOND[time_unit(type)] if kind_of(type) in TEMPORAL else number


def exact_literal(value: Any, type: pa.DataType) -> Exact:
    """The exact value of a user's literal that is to be compared with a column of `type`."""
    if isinstance(value, int) and comparable(pa.int64(), type):
        return Fraction(value)
    if kind_of(type) == "time" and isinstance(value, np.timedelta64):
        # NumPy has no time of day, so that is how the edges of such a column are given out.
        type = pa.duration("s")
    scalar = as_scalar(value)
    if not scalar.is_valid or not comparable(scalar.type, type):
        raise ColumnTypeError(f"{value!r} cannot be compared with values of type {type}")
    if isinstance(value, datetime.datetime) and (value.tzinfo is None) != (getattr(type, "tz", None) is None):
        raise ColumnTypeError(f"of {value!r} and {type}, only one has a time zone: give both one, or neither")
    return exact(scalar.value if kind_of(scalar.type) in TEMPORAL else scalar.as_py(), scalar.type)


def narrowed(value: Any, type: pa.DataType) -> Any:
    """The NumPy scalar of a float type that is nearest to a number."""
    if isinstance(value, int) and value.bit_length() > 1023:
        value = math.inf if value > 0 else -math.inf
    with np.errstate(over="ignore"):
        return storage_dtype(type).type(value)


def compared_as(value: Any, type: pa.DataType) -> Exact:
    """Like `exact_literal`, but a float is rounded to a float type: 0.1 finds the float32 that prints as 0.1."""
    number = exact_literal(value, type)
    if kind_of(type) == "float" and isinstance(value, float) and np.isfinite(near := narrowed(value, type)):
        return exact_literal(float(near), type)
    return number


def ceiling(number: Exact, type: pa.DataType) -> Any:
    """The least stored value of `type` that is not below `number`, as a Python number, or None."""
    dtype = storage_dtype(type)
    if number != number:
        return None
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        if not -largest <= number <= largest:
            return math.inf if number > 0 else -math.inf if number == -math.inf else -largest
        near = dtype.type(float(number))
        return float(near if exact(float(near), type) >= number else np.nextafter(near, dtype.type(np.inf)))
    if kind_of(type) in TEMPORAL:
        number = number * TICKS_PER_SECOND[time_unit(type)]
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return None if number > high else math.ceil(max(number, low))


def equal_value(number: Exact, type: pa.DataType) -> Any:
    """The stored value of `type` that equals `number`, or None."""
    stored = ceiling(number, type)
    return stored if stored is not None and exact(stored, type) == number else None


def texts(values: pa.Array) -> list[str | None]:
    """None for a null. Floats have the fewest digits that tell them apart in their own type."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    type = values.type
    if pa.types.is_floating(type):
        numbers, present = values.to_numpy(zero_copy_only=False), values.is_valid().to_pylist()
        return [str(number) if is_present else None for number, is_present in zip(numbers, present, strict=True)]
    if pa.types.is_duration(type):
        return [None if ticks is None else f"{ticks} {type.unit}" for ticks in values.cast(pa.int64()).to_pylist()]
    if pa.types.is_temporal(type):
        # Python's own times have no nanoseconds, and no years past 9999.
        return [text and _without_zero_fraction(text) for text in values.cast(pa.string()).to_pylist()]
    if type in (pa.string(), pa.large_string(), pa.string_view()):
        # A file can hold text that is not UTF-8.
        found = values.cast(pa.large_binary()).to_pylist()
        return [None if text is None else text.decode(errors="replace") for text in found]
    return [None if value is None else str(value) for value in values.to_pylist()]


def _without_zero_fraction(time: str) -> str:
    return re.sub(r"\.0+\b", "", time)
