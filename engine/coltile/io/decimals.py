"""Decimals are read as float64. Find those whose whole numbers it would merge, such as long ids."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from coltile.types.dtypes import value_type

_SAFE_DIGITS = 15
_EXACT_FLOAT = 2**53
_INT64 = range(-(2**63), 2**63)


class Reach(NamedTuple):
    """How far a column's values go in one file or table."""

    scale: int
    ends: tuple[Decimal, ...] | None
    """Values that all the others lie between, or None if that is not known."""


def is_wide(type: pa.DataType) -> bool:
    values = value_type(type)
    return bool(pa.types.is_decimal(values) and values.precision - values.scale > _SAFE_DIGITS)


def reach_of(column: pa.ChunkedArray) -> Reach:
    type, ends = value_type(column.type), []
    for chunk in column.chunks:
        values = chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk
        ends += pc.min_max(values.cast(pa.decimal256(type.precision, type.scale))).as_py().values()
    return Reach(type.scale, tuple(end for end in ends if end is not None))


def settle(
    types: dict[str, pa.DataType], reaches: Mapping[str, Sequence[Reach]], fractional: Collection[str] = ()
) -> dict[str, str]:
    """Make those columns int64 that need it and fit it. Returns a warning for each other one that needs more.

    `fractional` names columns that have fractions in a file where they are no wide decimal.
    """
    doubts = {}
    for name, found in reaches.items():
        ends = [int(end) for reach in found for end in reach.ends or ()]
        whole = name not in fractional and all(reach.scale <= 0 for reach in found)
        if abs(largest := max(ends, key=abs, default=0)) <= _EXACT_FLOAT:
            if any(reach.ends is None and reach.scale <= 0 for reach in found):
                doubts[name] = _doubt(name, f"may have more than {_SAFE_DIGITS} digits")
        elif whole and all(end in _INT64 for end in ends):
            coded = pa.types.is_dictionary(type := types[name])
            types[name] = pa.dictionary(type.index_type, pa.int64(), type.ordered) if coded else pa.int64()
        else:
            doubts[name] = _doubt(name, f"reaches {largest}")
    return doubts


def _doubt(name: str, finding: str) -> str:
    return (
        f"decimal column {name!r} {finding}, and as float64 such neighbours become one value: if they are ids, "
        "cast them to text or int64 where the data is made"
    )
