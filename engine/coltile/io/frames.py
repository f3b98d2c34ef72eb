"""The columns of pandas and cuDF frames, and their types where a Dask frame's metadata does not tell them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.errors import DataError
from coltile.table.decimals import Reach, reaches_of, settle
from coltile.table.frames import frame_to_arrow
from coltile.types.dtypes import admit, common_type, kind_of, with_wide_index

_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


class Seen(NamedTuple):
    """What one partition holds in a column."""

    type: pa.DataType
    reaches: list[Reach]


def seen_in(labels: Sequence[Any], frame: Any) -> dict[str, Seen]:
    """Of those columns that have values of one type. The others are refused if they are ever read."""
    seen = {}
    for label in labels:
        with suppress(KeyError, *_UNCONVERTIBLE):
            table = frame_to_arrow(frame[[label]])
            if table[0].null_count < len(table):
                seen[str(label)] = Seen(
                    with_wide_index(admit(table[0].type)), reaches_of(table).get(str(label), [])
                )
    return seen


def seen_types(partitions: Sequence[Mapping[str, Seen]]) -> dict[str, pa.DataType]:
    """For the columns that have turned out not to be text. Where types conflict, the first stands."""
    types: dict[str, pa.DataType] = {}
    reaches: dict[str, list[Reach]] = {}
    for name, seen in (item for partition in partitions for item in partition.items()):
        types[name] = common_type(types.setdefault(name, seen.type), seen.type) or types[name]
        reaches.setdefault(name, []).extend(seen.reaches)
    settle(types, reaches)
    return {name: type for name, type in types.items() if kind_of(type) != "text"}


def measured(names: Collection[str], frame: Any) -> tuple[int, dict[str, int]]:
    """A partition's rows, and the bytes in a row of each of some columns."""
    columns = {str(label): frame.iloc[:, place] for place, label in enumerate(frame.columns) if str(label) in names}
    sizes = {name: int(column.memory_usage(index=False, deep=True)) for name, column in columns.items()}
    return len(frame), {name: size // max(len(frame), 1) for name, size in sizes.items()}


def partition_to_arrow(frame: Any, rows: range, types: Mapping[str, pa.DataType]) -> pa.Table:
    """Some rows and columns of a Dask frame's partition. Text is never made of other values, nor they of text."""
    places = {str(label): place for place, label in enumerate(frame.columns)}
    try:
        table = frame_to_arrow(frame.iloc[rows.start : rows.stop, [places[name] for name in types]])
    except (KeyError, *_UNCONVERTIBLE) as error:
        raise DataError(f"a partition of the Dask frame lacks a column, or mixes types in one: {error}") from error
    for (name, type), column in zip(types.items(), table.columns, strict=True):
        if (kind_of(type) == "text") != (kind_of(admit(column.type)) == "text") and column.null_count < len(column):
            raise DataError(
                f"column {name!r} of the Dask frame is {type}, but {column.type} in one partition: give it one "
                "dtype with astype()"
            )
    return table
