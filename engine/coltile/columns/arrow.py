"""Columns to and from Arrow arrays, and the operations on labels that go through Arrow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.devices import Array, Backend, backend_for
from coltile.errors import DataError
from coltile.types.dtypes import STRINGS, arrow_type, dictionary_type, is_ordered, kind_of, storage_dtype
from coltile.types.text import listed

EXACT_FLOAT = 2**53
"""Up to here, float64 has every whole number."""
_SAMPLED_LABELS = 4096


def _bits(buffer: pa.Buffer, offset: int, rows: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 :]
    return np.unpackbits(packed, count=offset % 8 + rows, bitorder="little")[offset % 8 :].view(np.bool_)


def _bitmap(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def host_values(array: pa.Array) -> NDArray[Any]:
    """The stored values of an array of a fixed-width type, without a copy unless they are bits."""
    dtype = storage_dtype(array.type)
    if len(array) == 0:
        return np.empty(0, dtype)
    if dtype == np.bool_:
        return _bits(array.buffers()[1], array.offset, len(array))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def host_array(values: NDArray[Any], valid: NDArray[Any] | None = None, type: Any = None) -> pa.Array:
    """The inverse of `host_values`. Unlike `pyarrow.array`, it does not import pandas."""
    data = _bitmap(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    buffers = [None if valid is None else _bitmap(valid), data]
    return pa.Array.from_buffers(arrow_type(values.dtype) if type is None else type, len(values), buffers)


def _conform(array: pa.Array, type: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == type:
        return array
    if pa.types.is_time64(array.type) and pa.types.is_duration(type):
        # fastparquet stores a duration as a time of day.
        array = array.view(pa.duration(array.type.unit))
    elif pa.types.is_decimal(array.type):
        array = _from_decimals(array, type)
    return array.cast(type)


def whole_ends(decimals: pa.Array) -> tuple[int, ...]:
    """The least and the greatest without their fractions, or nothing if all are null."""
    ends = pc.min_max(decimals.cast(pa.decimal256(decimals.type.precision, decimals.type.scale))).as_py()
    return tuple(int(end) for end in ends.values() if end is not None)


def _from_decimals(decimals: pa.Array, type: pa.DataType) -> pa.Array:
    """Integers, or the nearest float64 where that keeps whole numbers apart."""
    if pa.types.is_integer(type):
        with suppress(pa.ArrowInvalid):
            return decimals.cast(pa.decimal256(decimals.type.precision, decimals.type.scale)).cast(type)
    else:
        # Arrow's direct cast can miss the nearest float64; its parser does not.
        floats = decimals.cast(pa.large_string()).cast(pa.float64())
        # Finding the exact ends is slow.
        if (pc.max(pc.abs(floats)).as_py() or 0) < EXACT_FLOAT or max(
            map(abs, whole_ends(decimals))
        ) <= EXACT_FLOAT:
            return floats
    raise pa.ArrowInvalid(
        "float64 would merge such long decimals, and they are not all known to fit int64. Where the data is made, "
        "cast ids to text or int64, and amounts to float64"
    )


def column_from_arrow(array: pa.Array, type: pa.DataType, backend: Backend) -> Column:
    """A column of `type`, which the array's own type widens to. Raises ArrowInvalid if a value would change."""
    rows = len(array)
    if array.null_count == rows and not pa.types.is_dictionary(array.type):
        return Column.nulls(backend, type, rows)
    labels = None
    if (held := dictionary_type(type)) is None:
        array = _conform(array.dictionary_decode() if pa.types.is_dictionary(array.type) else array, type)
        values = host_values(array)
    else:
        if pa.types.is_dictionary(type) and not pa.types.is_dictionary(array.type):
            # The labels of a dictionary must not repeat.
            array = _conform(array, held).dictionary_encode()
        array, labels = _split_labels(array, held)
        values = host_values(array.fill_null(host_array(np.zeros(1, np.int32))[0]) if array.null_count else array)
    valid = _bits(array.buffers()[0], array.offset, rows) if array.null_count else None
    return Column(backend, type, backend.upload(values), None if valid is None else backend.upload(valid), labels)


def single_column(scalar: pa.Scalar, type: pa.DataType) -> Column:
    """A host column of one row."""
    return column_from_arrow(pa.repeat(scalar, 1), type, backend_for("cpu"))


def _split_labels(array: pa.Array, held: pa.DataType) -> tuple[pa.Array, pa.Array]:
    """int32 positions, null where the value is, and the labels without nulls that they point to."""
    if pa.types.is_dictionary(array.type):
        positions, labels = array.indices.cast(pa.int32()), _conform(array.dictionary, held)
    else:
        positions, labels = None, _conform(array, held)
    if positions is not None and not labels.null_count:
        return positions, labels
    present = host_values(labels.is_valid())
    places = host_array(np.cumsum(present, dtype=np.int32) - 1, present if labels.null_count else None)
    return places if positions is None else places.take(positions), labels.drop_null()


def positions_of(column: Column) -> pa.Array:
    """A labelled column's positions, on the host and with its nulls."""
    return host_array(*column.to_backend(backend_for("cpu")).arrays())


def to_arrow(column: Column) -> pa.Array:
    """The column as an Arrow array of its type, sharing host memory where Arrow's layout allows."""
    type = column.type
    if column.labels is None:
        host = column.to_backend(backend_for("cpu"))
        return pa.nulls(len(host)) if pa.types.is_null(type) else host_array(host.values, host.valid, type)
    positions = positions_of(column)
    if not pa.types.is_dictionary(type):
        return column.labels.take(positions).cast(type)
    # Joined dictionaries can outgrow a narrow index.
    indices = positions.cast(type.index_type) if len(column.labels) <= _most_labels(type) else positions
    return pa.DictionaryArray.from_arrays(indices, column.labels.cast(type.value_type), ordered=type.ordered)


def in_schema(records: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The rows with the declared types, in pieces where `to_arrow` had to widen a dictionary's index."""
    columns = records.columns
    for place, type in enumerate(schema.types):
        if (column := columns[place]).type != type:
            used = pc.unique(column.indices).drop_null().sort()
            if len(used) > _most_labels(type):
                for half in (records.slice(0, len(records) // 2), records.slice(len(records) // 2)):
                    yield from in_schema(half, schema)
                return
            indices = pc.index_in(column.indices, used).cast(type.index_type)
            columns[place] = pa.DictionaryArray.from_arrays(
                indices, column.dictionary.take(used), ordered=type.ordered
            )
    yield pa.RecordBatch.from_arrays(columns, schema=schema) if columns else records


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables end to end. As within one of them, a dictionary's index widens if all the labels outgrow it."""
    table = pa.concat_tables(tables, promote_options="permissive")
    for place, field in enumerate(table.schema):
        if pa.types.is_dictionary(type := field.type) and type.index_type.bit_width < 32:
            labels = pa.chunked_array([chunk.dictionary for chunk in table[place].chunks], type.value_type)
            if len(labels) > _most_labels(type) and len(pc.unique(labels)) > _most_labels(type):
                wider = pa.dictionary(pa.int32(), type.value_type, type.ordered)
                table = table.set_column(place, field.name, table[place].cast(wider))
    return table


def _most_labels(type: pa.DictionaryType) -> int:
    return int(np.iinfo(storage_dtype(type.index_type)).max) + 1


def decoded(column: Column) -> Column:
    """A dictionary of numbers or times as a plain column. Any other column as it is."""
    if column.labels is None or kind_of(column.type) in STRINGS:
        return column
    if not len(column.labels):
        return Column.nulls(column.backend, column.labels.type, len(column))
    return Column(column.backend, column.labels.type, column.look_up(host_values(column.labels), 0), column.valid)


def used_places(column: Column, count: int) -> NDArray[np.bool_]:
    """Which of `count` positions some row has."""
    used = column.backend.xp.zeros(count, np.bool_)
    used[column.values if column.valid is None else column.values[column.valid]] = True
    return column.backend.download(used)


def used_labels(column: Column) -> tuple[NDArray[np.bool_], pa.Array]:
    """Which of a column's labels some row has, and those labels."""
    assert column.labels is not None
    flags = used_places(column, len(column.labels))
    return flags, column.labels if flags.all() else column.labels.filter(host_array(flags))


def text_bytes(array: pa.Array) -> int:
    """What some strings take as a column. Views can share their text, or refer to little of a large buffer."""
    if array.type in (pa.string_view(), pa.binary_view()) and len(array):
        # A view is four words, of which the first is its length.
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)
        return int(views[::4].sum()) + 8 * len(array)
    return int(array.nbytes)


def has_plain_text(column: Column) -> bool:
    """Whether `to_arrow` would write out its labels row by row."""
    return column.labels is not None and kind_of(column.type) in STRINGS and not pa.types.is_dictionary(column.type)


def spelled_bytes(column: Column) -> Array:
    """The length of each row's string."""
    return column.look_up(host_values(pc.binary_length(column.labels)), 0)


def deduplicated(column: Column) -> Column:
    """A column of strings with each label once, if a sample shows that most of them are repeats."""
    if column.labels is None or pa.types.is_dictionary(column.type):
        return column
    count = len(column.labels)
    sample = column.labels.take(host_array(np.arange(0, count, max(count // _SAMPLED_LABELS, 1))))
    if 4 * len(pc.unique(sample)) >= len(sample):
        return column
    encoded = pc.dictionary_encode(column.labels)
    positions = column.look_up(host_values(encoded.indices), 0)
    return Column(column.backend, column.type, positions, column.valid, encoded.dictionary)


def seldom_repeats(column: Column) -> bool:
    """Whether a compacted column of strings is about as small when it is spelled out."""
    assert column.labels is not None
    if pa.types.is_dictionary(column.type) or 2 * len(column.labels) <= len(column):
        return False
    return len(column.labels) == len(column) or int(spelled_bytes(column).sum()) <= 2 * column.labels.nbytes


def compacted(column: Column) -> Column:
    """The column without the labels of rows that it has lost.

    A dictionary keeps its unused labels, which are part of its meaning, unless they outnumber the rows
    and the range of a 16-bit index.
    """
    spare = max(len(column), 2**15) if pa.types.is_dictionary(column.type) else len(column) // 2
    if column.labels is None or len(column.labels) <= spare:
        return column
    used, labels = used_labels(column)
    if len(labels) == len(column.labels):
        # A slice of a large Arrow array keeps all of it alive, and pickles all of it.
        return Column(column.backend, column.type, column.values, column.valid, pa.concat_arrays([labels]))
    positions = column.look_up(np.cumsum(used, dtype=np.int32) - 1, 0)
    return Column(column.backend, column.type, positions, column.valid, labels)


def common_order(orders: Sequence[pa.Array]) -> pa.Array:
    """The categories of several ordered dictionaries, in the one order that agrees with all of them."""
    chains = list(dict.fromkeys(tuple(dict.fromkeys(order.to_pylist())) for order in orders))
    categories = {category for chain in chains for category in chain}
    if all(list(chain) == sorted(chain) for chain in chains):
        return pa.array(sorted(categories), orders[0].type)
    neighbours = {pair for chain in chains for pair in pairwise(chain)}
    sorter = TopologicalSorter(dict.fromkeys(categories, ()))
    for lower, higher in neighbours:
        sorter.add(higher, lower)
    with suppress(CycleError):
        if neighbours.issuperset(pairwise(order := list(sorter.static_order()))):
            return pa.array(order, orders[0].type)
    first, second = (listed(chain) for chain in sorted(chains, key=len)[-2:])
    raise DataError(
        f"some rows have the ordered categories {first} and others {second}, which make no one order: "
        "give them all the same categories, or none an order"
    )


def concat_columns(columns: Sequence[Column]) -> Column:
    """Columns of one type, end to end, in new arrays."""
    first, xp = columns[0], columns[0].backend.xp
    valid = None
    if any(column.valid is not None for column in columns):
        valid = xp.concatenate([xp.ones(len(c), np.bool_) if c.valid is None else c.valid for c in columns])
    if first.labels is None:
        return Column(first.backend, first.type, xp.concatenate([c.values for c in columns]), valid)
    columns = [compacted(column) for column in columns]
    parts: list[pa.Array] = [column.labels for column in columns]
    if all(part.equals(parts[0]) for part in parts[1:]):
        return Column(first.backend, first.type, xp.concatenate([c.values for c in columns]), valid, parts[0])
    if is_ordered(first.type):
        order = common_order(parts)
        ranks = [host_values(pc.index_in(part, order)) for part in parts]
        values = xp.concatenate([column.look_up(table, 0) for column, table in zip(columns, ranks, strict=True)])
        return Column(first.backend, first.type, values, valid, order)
    labels = pa.concat_arrays(parts)
    places = np.arange(len(labels), dtype=np.int32)
    if pa.types.is_dictionary(first.type) or 2 * len(labels) <= sum(map(len, columns)):
        encoded = pc.dictionary_encode(labels)
        places, labels = host_values(encoded.indices), encoded.dictionary
    tables = np.split(places, np.cumsum([len(part) for part in parts[:-1]]))
    values = xp.concatenate([column.look_up(table, 0) for column, table in zip(columns, tables, strict=True)])
    return Column(first.backend, first.type, values, valid, labels)
