"""Outside tables as they come in: the columns of a pandas or cuDF frame, and the type of decimals.

Decimals are read as float64, unless that would merge whole numbers such as long ids. This only chooses the type.
Each value is checked as it is read, and one that the type would change is refused.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.columns.arrow import EXACT_FLOAT, whole_ends
from coltile.types.dtypes import kind_of, value_type

_SAFE_DIGITS = 15


def frame_to_arrow(frame: Any) -> pa.Table:
    """A pandas or cuDF frame's columns, without its index."""
    if hasattr(type(frame), "to_arrow"):
        return frame.to_arrow(preserve_index=False)
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False, nthreads=1)


def with_named_index(frame: Any) -> Any:
    """A pandas or cuDF frame with the named levels of its index as its last columns, unless it has such columns."""
    index, columns = frame.index, [str(key) for key in frame.columns]
    names = [name for name in index.names if name is not None and str(name) not in columns]
    if not names:
        return frame
    levels = {str(name): index.get_level_values(name) if index.nlevels > 1 else index for name in names}
    # Under columns of several levels, a name would be filled up to a tuple.
    return (frame.set_axis(columns, axis=1) if frame.columns.nlevels > 1 else frame).assign(**levels)


class Reach(NamedTuple):
    """How far a column's values go in one file or table."""

    scale: int
    ends: tuple[int, ...] | None
    """Values that all the others lie between, or None if that is not known."""


def is_wide(type: pa.DataType) -> bool:
    values = value_type(type)
    return bool(pa.types.is_decimal(values) and values.precision - values.scale > _SAFE_DIGITS)


def reaches_of(table: pa.Table) -> dict[str, list[Reach]]:
    return {
        field.name: [Reach(value_type(field.type).scale, _ends(chunk)) for chunk in column.chunks]
        for field, column in zip(table.schema, table.columns, strict=True)
        if is_wide(field.type)
    }


def _ends(array: pa.Array) -> tuple[int, ...]:
    return whole_ends(array.dictionary if pa.types.is_dictionary(array.type) else array)


def unseen_reaches(schema: pa.Schema) -> dict[str, list[Reach]]:
    """For values that have yet to come."""
    return {field.name: [Reach(value_type(field.type).scale, None)] for field in schema if is_wide(field.type)}


def settle(
    types: dict[str, pa.DataType], reaches: Mapping[str, Sequence[Reach]], fractional: Collection[str] = ()
) -> None:
    """Make those columns int64 that need it, or that are whole and may need it.

    `fractional` names columns that have fractions in a file where they are no wide decimal.
    """
    for name, found in reaches.items():
        is_long = any(abs(end) > EXACT_FLOAT for reach in found for end in reach.ends or ())
        is_whole = name not in fractional and all(reach.scale <= 0 for reach in found)
        if kind_of(type := types[name]) == "float" and (
            is_long or (is_whole and any(r.ends is None for r in found))
        ):
            is_coded = pa.types.is_dictionary(type)
            types[name] = pa.dictionary(type.index_type, pa.int64(), type.ordered) if is_coded else pa.int64()
