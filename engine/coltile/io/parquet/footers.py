"""Learn from its footer what one Parquet file holds, and what reading each column takes in memory."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.columns.streams import TextSize
from coltile.errors import DataError
from coltile.io.filesystem import Location, SourceFile
from coltile.io.filesystem.ranges import open_ranges
from coltile.io.parquet.file import (
    ChunkOffsets,
    FooterIndex,
    Leaf,
    Leaves,
    Located,
    ParquetFile,
    footer_range,
    numbered,
    open_file,
    read_errors,
)
from coltile.io.parquet.hints import Hints, Keys, hints_of, range_indexes
from coltile.io.parquet.statistics import (
    PAGE_BYTES,
    PHYSICAL_TYPES,
    READ_BUFFER_BYTES,
    Chunk,
    Form,
    as_arrays,
    chunk_table,
    form_of,
    has_few_strings,
    spelled_bytes,
    string_at,
)
from coltile.table.exchange import Reach, is_wide
from coltile.types.dtypes import STRINGS, kind_of, value_type
from coltile.types.schema import flat_types

_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
_PAGE_STEP_ROWS = {"parquet-cpp": 1024, "parquet-rs": 1024, "parquet-mr": 100, "polars": 1}
"""These writers close a page at 1 MiB, but look only every so many rows. DuckDB and fastparquet fill a chunk."""


T = TypeVar("T")
Naming: TypeAlias = Callable[[str], str | None]
"""The table's name for a stored column, or None if it does not count."""
_WIDE_COLUMNS = 512
_MOST_OFFSETS = 1 << 22
"""They take 128 MiB, and indexes of footers 64 more. Tasks read the footers of the files past this many chunks."""


class ColumnSize(NamedTuple):
    open_bytes: int
    """What reading the column holds whatever the batch size: its pages and its dictionary."""
    chunk_bytes: int = 0
    """The largest of its chunks, decompressed."""
    stored: TextSize = TextSize()
    """Its strings as pages hold them, where a dictionary has each once."""
    spelled: TextSize = TextSize()
    """Its strings as pyarrow gives them: one for each row, unless they are few."""
    forms: frozenset[Form] = frozenset()
    is_spelled_out: bool = False
    """Whether some chunk of text has no dictionary."""
    may_hide_text: bool = False
    """Whether pyarrow may spell out long strings of a large dictionary, whose rows the footer does not measure."""

    def joined(self, other: "ColumnSize") -> "ColumnSize":
        """Of the files of both."""
        return ColumnSize(
            max(self.open_bytes, other.open_bytes),
            max(self.chunk_bytes, other.chunk_bytes),
            self.stored.joined(other.stored),
            self.spelled.joined(other.spelled),
            self.forms | other.forms,
            self.is_spelled_out or other.is_spelled_out,
            self.may_hide_text or other.may_hide_text,
        )


def column_sizes(
    file: pq.ParquetFile,
    chunks: NDArray[np.int64],
    group_rows: Sequence[int],
    leaves: Leaves,
    types: Mapping[str, pa.DataType],
) -> dict[str, ColumnSize]:
    """`chunks` has a `Chunk` by row group and leaf. Raises ValueError if they contradict the schema."""
    writer = (file.metadata.created_by or "").lower()
    step_rows = next((rows for name, rows in _PAGE_STEP_ROWS.items() if name in writer), None)
    longest, rows = chunks[group_rows.index(max(group_rows))].tolist(), sum(group_rows)
    all_spelled, has_few = spelled_bytes(as_arrays(chunks)), has_few_strings(as_arrays(chunks))
    sizes = {}
    for name, (leaf, _) in leaves.flat.items():
        chunk = Chunk._make(longest[leaf])
        forms = frozenset([form := form_of(file.schema.column(leaf), chunk, len(group_rows), rows)])
        if chunk.physical != PHYSICAL_TYPES.index(form.physical):
            raise ValueError(f"its footer gives two types for column {name!r}")
        if kind_of(types[name]) in STRINGS:
            each_group = zip(map(Chunk._make, chunks[:, leaf].tolist()), all_spelled[:, leaf].tolist(), strict=True)
            size = reduce(ColumnSize.joined, (_text_size(*each, step_rows, forms) for each in each_group))
            sizes[name] = size._replace(spelled=size.stored) if has_few[:, leaf].all() else size
        else:
            held_bytes = min(chunk.size_bytes, 2 * PAGE_BYTES) if step_rows else chunk.size_bytes
            sizes[name] = ColumnSize(2 * held_bytes + _buffer_bytes(chunk), chunk.size_bytes, forms=forms)
    return sizes


def _text_size(chunk: Chunk, spelled: int, step_rows: int | None, forms: frozenset[Form]) -> ColumnSize:
    size, rows = chunk.size_bytes, max(chunk.values, 1)
    packing = min(chunk.stored_bytes / max(size, 1), 1)
    stored_dictionary = min(chunk.data_at - chunk.dictionary_at, chunk.stored_bytes) if chunk.dictionary_at else 0
    dictionary = max(stored_dictionary, 0) / packing if packing else 0
    page = min(size, max(PAGE_BYTES, step_rows * spelled // rows, dictionary)) if step_rows else size
    # One page as it is stored, two decompressed, and a copy of the dictionary. Small pages are held thrice.
    held_bytes = max(packing * page + min(2 * page, size) + dictionary, 3 * min(size, 2 * PAGE_BYTES))
    has_dictionary = bool(chunk.encodings & _DICTIONARY_ENCODINGS)
    return ColumnSize(
        int(held_bytes) + _buffer_bytes(chunk),
        size,
        TextSize.of(size, rows),
        TextSize.of(spelled, rows),
        forms,
        is_spelled_out=not has_dictionary,
        may_hide_text=has_dictionary and not chunk.text_bytes and size > 2 * PAGE_BYTES,
    )


def _buffer_bytes(chunk: Chunk) -> int:
    return int(min(chunk.stored_bytes, READ_BUFFER_BYTES))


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
            footer_span = footer_range(ranges)
            footer = ranges.read([range(footer_span.start, source.size)])
            # A list is no longer than the footer, whatever it claims.
            file = open_file(pa.BufferReader(footer.data), local=True, thrift_container_size_limit=len(footer))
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
            found = ParquetFile(source.with_digest(), group_rows, keys, footer_span, shape.leaves)
            found = self._with_offsets(found, table, shape.fields, metadata.created_by or "")
        flat, is_encrypted = shape.leaves.flat, chunks.encrypted.any(axis=0).tolist()
        wide = {name: type for name, type in shape.decimals.items() if is_wide(type) and name in flat}
        is_int96 = (chunks.physical == PHYSICAL_TYPES.index("INT96")).any(axis=0).tolist()
        return FileMetadata(
            file=found,
            types=shape.types,
            sizes=sizes,
            # A parsed footer takes about ten times its size on disk.
            held_bytes=10 * len(footer_span),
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

    def _shape(self, file: pq.ParquetFile, location: Location) -> _Shape:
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


def _flat_leaves(file: pq.ParquetFile) -> dict[str, Leaf]:
    """pyarrow's own lookup takes a dot in a name for nesting."""
    paths, column = enumerate(file.reader.column_paths), file.schema.column
    return {path[0]: Leaf(leaf, column(leaf).max_definition_level > 0) for leaf, path in paths if len(path) == 1}


def _check_own_data(chunks: Chunk, footer: NDArray[np.uint8], location: Location) -> None:
    for string in chunks.file[chunks.file != 0].tolist():
        path = string_at(footer, string).decode(errors="replace")
        if posixpath.basename(path) not in ("", location.name):
            raise DataError(f"{location} only describes rows that are in other files, such as {path!r}: read those")


def _check_columns(file: pq.ParquetFile, chunks: Chunk, group_rows: Sequence[int], location: Location) -> None:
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
