"""Learn what one Parquet file holds from its footer."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import DataError
from coltile.io.filesystem.files import Location, SourceFile
from coltile.io.filesystem.ranges import open_ranges
from coltile.io.parquet.excerpt import FooterIndex
from coltile.io.parquet.file import ChunkOffsets, Leaf, Leaves, Located, ParquetFile, numbered
from coltile.io.parquet.hints import Hints, Keys, hints_of, range_indexes
from coltile.io.parquet.opening import OpenFile, footer_range, read_errors
from coltile.io.parquet.sizes import ColumnSize, column_sizes
from coltile.io.parquet.statistics import PHYSICAL_TYPES, Chunk, as_arrays, chunk_table, string_at
from coltile.table.decimals import Reach, is_wide
from coltile.types.dtypes import kind_of, value_type
from coltile.types.schema import flat_types

T = TypeVar("T")
Naming: TypeAlias = Callable[[str], str | None]
"""The table's name for a stored column, or None if it does not count."""
_WIDE_COLUMNS = 512
_MOST_OFFSETS = 1 << 22
"""They take 128 MiB, and indexes of footers 64 more. Tasks read the footers of the files past this many chunks."""


class FileMetadata(NamedTuple):
    file: ParquetFile
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    held_bytes: int
    hints: Hints
    whole_decimals: Collection[str]
    reaches: Mapping[str, Reach]
    """Of the decimals that float64 may be too short for."""
    int96: frozenset[str]
    encrypted: Collection[str]

    def has_fractions(self, name: str) -> bool:
        return name in self.types and kind_of(self.types[name]) == "float" and name not in self.whole_decimals

    def lacking(self, names: Mapping[str, object]) -> set[str]:
        return names.keys() - self.types.keys() - self.file.keys.keys()


class _Shape(NamedTuple):
    schema: pa.Schema
    notes: Mapping[bytes, bytes]
    hints: Hints
    types: dict[str, pa.DataType]
    decimals: dict[str, pa.DataType]
    indexes: dict[str, range]
    leaves: Leaves
    fields: list[pa.Field]
    """Of the flat columns."""


class Footers:
    """Reads footers. Files with one schema, as most are, share one mapping of types."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._known: list[_Shape] = []
        self._spare_offsets = _MOST_OFFSETS

    def read(self, source: SourceFile, keys: Keys) -> FileMetadata:
        with open_ranges(source, checked=False) as ranges, read_errors(ranges):
            place = footer_range(ranges)
            footer = ranges.read([range(place.start, source.size)])
            # A list is no longer than the footer, whatever it claims.
            file = OpenFile(pa.BufferReader(footer.data), local=True, thrift_container_size_limit=len(footer))
            metadata, shape = file.metadata, self._shape(file, source.location)
            # The footer's own total is not to be trusted: some writers leave it at 0.
            group_rows = tuple(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
            table = chunk_table(ranges, footer, len(group_rows), metadata.num_columns)
            chunks = as_arrays(table[1:])
            _check_own_data(chunks, footer, source.location)
            _check_columns(file, chunks, group_rows, source.location)
            group_rows = group_rows if any(group_rows) else ()
            sizes = column_sizes(file, table[1:], group_rows, shape.leaves, shape.types) if group_rows else {}
            keys = {name: index for name, index in shape.indexes.items() if len(index) == sum(group_rows)} | keys
            keys = {name: value for name, value in keys.items() if name not in shape.types}
            found = ParquetFile(source.with_digest(), group_rows, keys, place, shape.leaves)
            found = self._with_offsets(found, table, shape.fields, metadata.created_by or "")
        flat, is_encrypted = shape.leaves.flat, chunks.encrypted.any(axis=0).tolist()
        wide = {name: type for name, type in shape.decimals.items() if is_wide(type) and name in flat}
        is_int96 = (chunks.physical == PHYSICAL_TYPES.index("INT96")).any(axis=0).tolist()
        return FileMetadata(
            file=found,
            types=shape.types,
            sizes=sizes,
            # A parsed footer takes about ten times its size on disk.
            held_bytes=10 * len(place),
            hints=shape.hints,
            whole_decimals=[name for name, type in shape.decimals.items() if type.scale <= 0],
            reaches={name: _reach(table[1:, flat[name].number], footer, type) for name, type in wide.items()},
            int96=frozenset(name for name, leaf in flat.items() if is_int96[leaf.number]),
            encrypted=[name for name, leaf in flat.items() if is_encrypted[leaf.number]],
        )

    def _with_offsets(
        self, file: ParquetFile, table: NDArray[np.int64], fields: Sequence[pa.Field], writer: str
    ) -> ParquetFile:
        flat, groups = file.leaves.flat, range(len(file.group_rows))
        if len(flat) < _WIDE_COLUMNS or not 0 < len(flat) * len(groups) <= self._spare_offsets:
            return file
        self._spare_offsets -= len(flat) * len(groups)
        located = Located.of(as_arrays(table[1:]), file.group_rows, file.source.size)
        spans = file.footer.start + table[:, [leaf.number for leaf in flat.values()], :2]
        footer_index = FooterIndex(numbered(flat), fields, groups, spans, writer) if table[0, :, 1].all() else None
        return replace(file, offsets=ChunkOffsets.of(located, file.leaves, flat, groups), footer_index=footer_index)

    def _shape(self, file: OpenFile, location: Location) -> _Shape:
        schema, notes = file.schema_arrow, file.metadata.metadata or {}
        alike = [shape for shape in self._known[-8:] if schema.equals(shape.schema)]
        if alike and alike[-1].notes == notes:
            return alike[-1]
        stored = flat_types(schema, str(location))
        hints, indexes = hints_of(notes, stored), self._renamed(range_indexes(notes, stored))
        # pandas' notes differ from file to file, if only in the length of the index.
        if same := next((shape for shape in alike if shape.hints == hints), None):
            # Files that are alike share the objects, and so the memory.
            shape = same._replace(notes=notes, indexes=indexes)
        else:
            leaves = Leaves(file.metadata.num_columns, self._renamed(_flat_leaves(file)))
            fields = self._renamed(dict(zip(schema.names, schema, strict=True)))
            types = self._renamed(stored | hints.types)
            values = {name: value_type(field.type) for name, field in fields.items()}
            decimals = {name: type for name, type in values.items() if pa.types.is_decimal(type)}
            shape = _Shape(
                schema, notes, hints, types, decimals, indexes, leaves, [fields[name] for name in leaves.flat]
            )
        self._known = [*self._known[-7:], shape]
        return shape

    def _renamed(self, columns: Mapping[str, T]) -> dict[str, T]:
        return {name: each for stored, each in columns.items() if (name := self._naming(stored)) is not None}


def _flat_leaves(file: OpenFile) -> dict[str, Leaf]:
    """pyarrow's own lookup takes a dot in a name for nesting."""
    paths, column = enumerate(file.reader.column_paths), file.schema.column
    return {path[0]: Leaf(leaf, column(leaf).max_definition_level > 0) for leaf, path in paths if len(path) == 1}


def _check_own_data(chunks: Chunk, footer: NDArray[np.uint8], location: Location) -> None:
    for string in chunks.file[chunks.file != 0].tolist():
        if posixpath.basename(path := string_at(footer, string).decode(errors="replace")) not in (
            "",
            location.name,
        ):
            raise DataError(f"{location} only describes rows that are in other files, such as {path!r}: read those")


def _check_columns(file: OpenFile, chunks: Chunk, group_rows: Sequence[int], location: Location) -> None:
    """Rows are counted and cut by what the row groups say, while pyarrow reads what their columns hold."""
    columns = map(file.schema.column, range(file.metadata.num_columns))
    flat = next((leaf for leaf, column in enumerate(columns) if not column.max_repetition_level), None)
    for number, rows in enumerate(group_rows):
        if (values := max(rows, 0) if flat is None else chunks.values[number, flat]) != rows:
            raise DataError(f"{location} is damaged: row group {number} claims {rows:,} rows and holds {values:,}")


def _reach(chunks: NDArray[np.int64], footer: NDArray[np.uint8], type: pa.DataType) -> Reach:
    """Of a column of decimals, from the statistics of its chunks."""
    ends = []
    for chunk in map(Chunk._make, chunks.tolist()):
        if chunk.nulls == chunk.values:
            continue
        if not (chunk.min and chunk.max):
            return Reach(type.scale, None)
        is_integer = chunk.physical == PHYSICAL_TYPES.index("INT64")
        for end in (chunk.min, chunk.max):
            digits = int.from_bytes(string_at(footer, end), "little" if is_integer else "big", signed=True)
            ends.append(digits // 10 ** max(type.scale, 0))
    return Reach(type.scale, tuple(ends))
