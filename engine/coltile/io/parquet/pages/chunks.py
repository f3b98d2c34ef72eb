"""Read, verify and decompress the pages of a row group's column chunks, as their rows are asked for.

Small chunks are read together, and so share Python's cost of each step. A large one is read a window at a time.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.search.strings import Spans, copied
from coltile.columns.arrow import host_values, used_places
from coltile.columns.column import Column
from coltile.devices.jit import address
from coltile.io.filesystem.ranges import Ranges, joined_runs, pooled_bytes
from coltile.io.parquet.file import ChunkOffsets
from coltile.io.parquet.pages import (
    CHUNK,
    COMPRESSED,
    CONSTANT_FIELDS,
    LEAST_ENTRY_BYTES,
    NO_CHECKSUM,
    OFFSET_FIELDS,
    OVERSIZED,
    PAGE,
    STRAY_INDEX,
    TABLE,
    Pages,
)
from coltile.io.parquet.pages.bodies import arrange_pages, string_spans
from coltile.io.parquet.pages.headers import Listing, list_pages
from coltile.io.parquet.statistics import (
    CODECS,
    JOINT_READ_BYTES,
    PAGE_BYTES,
    SCRATCH,
    WHOLE_CHUNK_BYTES,
    IrregularError,
)
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import dictionary_type, storage_dtype

_LONG_STRING_BYTES = 256

_DECOMPRESS: dict[int, Callable[[Any, Any], int]] = {
    CODECS["SNAPPY"]: cramjam.snappy.decompress_raw_into,
    CODECS["ZSTD"]: cramjam.zstd.decompress_into,
    CODECS["GZIP"]: cramjam.gzip.decompress_into,
    CODECS["BROTLI"]: cramjam.brotli.decompress_into,
}
_HEADER_BYTES = 1 << 10
"""Read beyond a page, so that the size of the next one is usually known."""
_USUAL_PAGE_ROWS = 1 << 13
_PAGES_PER_CHUNK = 4
_RAW_BYTES_PER_PAGE = 512
_SPARE_PAGES = 1024


class PagedColumn(NamedTuple):
    """A column that the page reader takes."""

    number: int
    """Its place among all the columns that are read."""
    name: str
    type: pa.DataType
    dtype: np.dtype[Any]
    dictionary_type: pa.DataType | None
    text_width: int
    """The text that is planned for a row."""
    note_bytes: int
    """Beside each entry: for its code if it is binned, and else for the position of a string."""


def paged_columns(
    types: Mapping[str, pa.DataType], paged: Mapping[str, int], bins: Mapping[str, FeatureBins]
) -> dict[str, PagedColumn]:
    """`paged` has the bytes of text that are planned for a row of each. Those with `bins` come as codes."""
    columns = {}
    for number, (name, type) in enumerate(types.items()):
        if name in paged:
            dtype, strings = storage_dtype(type), dictionary_type(type)
            note_bytes = bins[name].dtype.itemsize if name in bins else 0 if strings is None else dtype.itemsize
            columns[name] = PagedColumn(number, name, type, dtype, strings, paged[name], note_bytes)
    return columns


class Entries(NamedTuple):
    """A `TABLE` for Python: a dictionary, or the values of some plain pages. They hold no nulls."""

    column: PagedColumn
    values: Any
    """The `Spans` of strings, or else the numbers."""
    notes: NDArray[np.uint8]
    record: Any


@dataclass(eq=False, slots=True)
class PageBuffer:
    """Decompressed pages, and the tables of entries among them."""

    pages: Pages
    tables: tuple[int, int]
    """The address and the number of the `TABLE`s."""
    stop: int
    """Its pages hold no row from here on."""
    longest_dictionary: int
    """In entries. Unless it is -1, the pages of later buffers refer to this one."""
    memory: NDArray[np.uint8]
    """It begins with the pages' data, and has the tables and their notes."""
    page_records: NDArray[Any]
    is_binned: bool = False
    made: dict[int, Entries] = field(default_factory=dict)
    """By the table's number."""

    @property
    def table_records(self) -> NDArray[Any]:
        tables_at, count = self.tables
        return np.frombuffer(self.memory, TABLE, count, tables_at - self.pages.data_at)

    @property
    def columns(self) -> set[int]:
        return set(self.page_records["column"].tolist())

    def entries(self, columns: Mapping[int, PagedColumn], first_row: int) -> list[Entries]:
        """Those of some columns, given by number, that the rows from `first_row` on may refer to."""
        records, found = self.table_records, []
        for number, (column, is_dictionary) in enumerate(records[["column", "is_dictionary"]].tolist()):
            if column in columns and (is_dictionary or first_row < self.stop):
                if number not in self.made:
                    self.made[number] = self._entries(columns[column], records[number])
                found.append(self.made[number])
            elif column in columns:
                self.made.pop(number, None)
        return found

    def _entries(self, column: PagedColumn, record: Any) -> Entries:
        count, start = int(record["entries"]), self.pages.data_at
        stored = np.frombuffer(self.memory, np.uint8, record["size_bytes"], record["address"] - start)
        notes = np.frombuffer(self.memory, np.uint8, count * column.note_bytes, record["out_address"] - start)
        if column.dictionary_type is None:
            return Entries(column, stored.view(column.dtype), notes, record)
        return Entries(column, string_spans(stored, count), notes, record)


def with_strings(column: Column, spans: Spans) -> Column:
    """Host positions among `ColumnChunks.strings`, with a copy of their text, of which pages can hold far more."""
    type, positions = dictionary_type(column.type), column.values
    is_much = len(spans) > 2 * len(column) or spans[:, 1].sum() > _LONG_STRING_BYTES * len(spans)
    if is_much and not pa.types.is_dictionary(column.type):
        used = used_places(column, len(spans))
        spans, positions = spans.compress(used, axis=0), (np.cumsum(used, dtype=np.int32) - 1).clip(0)[positions]
    return Column(column.backend, column.type, positions, column.valid, copied(spans, type))


class Scratch:
    """Memory that one read of pages leaves to the next, for any thread. A build takes a sixth longer without it."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=1)

    def take(self, size: int) -> NDArray[np.uint8]:
        """At least that many unset bytes, and at most twice as many."""
        with suppress(IndexError):
            if size <= len(spare := self._spare.pop()) <= 2 * size:
                return spare
            del spare
        # Reads differ a little.
        return pooled_bytes(size + size // 16)

    def give(self, memory: NDArray[np.uint8]) -> None:
        if len(memory) <= 2 * JOINT_READ_BYTES:
            self._spare.append(memory)


class RowGroups:
    """The paged columns of an open file."""

    def __init__(
        self, ranges: Ranges, offsets: ChunkOffsets, columns: Mapping[str, PagedColumn], memo: dict[str, Any]
    ) -> None:
        """`memo` keeps scratch memory from file to file."""
        self._ranges, self._offsets = ranges, offsets
        self._scratch = memo.setdefault(SCRATCH, (Scratch(), Scratch()))
        self._columns = [columns[name] for name in offsets.numbers]
        self._constants = np.zeros(len(self._columns), CHUNK)
        self._constants[list(CONSTANT_FIELDS)] = list(map(_constants, self._columns, offsets.optional.tolist()))

    def chunks(self, group: int, rows: int, stop_row: int) -> list["ColumnChunks"]:
        """Of a row group with that many `rows`, to be read up to `stop_row`. Raises `IrregularError`."""
        records, offsets = self._constants.copy(), self._offsets.chunks[group - self._offsets.groups.start]
        records["rows"] = rows
        for name, values in zip(OFFSET_FIELDS, offsets.T, strict=True):
            records[name] = values
        return [
            ColumnChunks(self._ranges, self._columns[run], records[run], stop_row, self._scratch)
            for run in _read_together(offsets.tolist())
        ]


def _constants(column: PagedColumn, is_optional: bool) -> tuple[int, ...]:
    entry_bytes = column.dtype.itemsize if column.dictionary_type is None else 0
    stored_bytes = entry_bytes and max(entry_bytes, LEAST_ENTRY_BYTES)
    return column.number, is_optional, stored_bytes, entry_bytes, column.note_bytes


def _read_together(offsets: Sequence[Sequence[int]]) -> Iterator[slice]:
    """Cut a row group's chunks into runs of small ones with one codec, and single large ones."""
    first, free_bytes, run_codec = 0, 0, None
    for number, (start, stop, size_bytes, codec) in enumerate(offsets):
        held_bytes = max(stop - start, size_bytes) if size_bytes <= WHOLE_CHUNK_BYTES else JOINT_READ_BYTES + 1
        if held_bytes > free_bytes or codec != run_codec:
            if number:
                yield slice(first, number)
            first, free_bytes, run_codec = number, JOINT_READ_BYTES, codec
        free_bytes -= held_bytes
    if offsets:
        yield slice(first, len(offsets))


class ColumnChunks:
    """Neighbouring chunks whose pages are read together, with the pages that are held of them.

    Rows count from the start of the row group, and are asked for in rising order. Any method may raise
    `IrregularError`.
    """

    def __init__(
        self,
        ranges: Ranges,
        columns: Sequence[PagedColumn],
        records: NDArray[Any],
        stop_row: int,
        scratch: tuple[Scratch, Scratch],
    ) -> None:
        """`records` has the `CHUNK` of each column."""
        self.columns = columns
        self.texts = {column.number: column for column in columns if column.dictionary_type is not None}
        """The columns of strings, by number."""
        self._ranges, self._records, self._stop_row = ranges, records, stop_row
        self._raw_scratch, self._page_scratch = scratch
        self._records_place = address(records), len(records)
        start, stop, size_bytes, self._codec = records[0].tolist()[: len(OFFSET_FIELDS)]
        if self._codec not in CODECS.values():
            raise IrregularError
        is_windowed = size_bytes > WHOLE_CHUNK_BYTES
        self.is_windowed_text = is_windowed and bool(self.texts)
        self._window_bytes = PAGE_BYTES * (stop - start) // size_bytes if is_windowed else WHOLE_CHUNK_BYTES
        """How much of a single chunk to read at once."""
        self._most_bytes = PAGE_BYTES + (0 if is_windowed else int(records["size_bytes"].sum()))
        """How much to decompress at once."""
        self._capacity = len(columns) * (min(stop_row, 1 << 20) // _USUAL_PAGE_ROWS + _PAGES_PER_CHUNK)
        """A guess at the pages of one read."""
        self._unused, self._wanted_bytes = b"", 0
        """Bytes of a single chunk that have been read for later pages, and how many the next page needs."""
        self._row = 0
        """All pages before this row have been read or passed over."""
        self._buffers: list[PageBuffer] = []

    def buffers(self, rows: range) -> list[PageBuffer]:
        """Those that have these rows, and their dictionaries."""
        while self._row < rows.stop:
            self._read_pages(rows.start)
        return self._buffers

    def release(self, row: int) -> None:
        """Let go of all that lies before a row."""
        buffers, self._buffers = self._buffers, []
        for buffer in buffers:
            if row < self._stop_row and (buffer.stop > row or buffer.longest_dictionary >= 0):
                self._buffers.append(buffer)
            else:
                self._page_scratch.give(buffer.memory)

    def nullable(self, rows: range) -> list[int]:
        """For each column, whether these rows may have a null."""
        self.buffers(rows)
        return list(self._records["has_nulls"].tolist())

    def reach(self, rows: range) -> int:
        """Where a batch of `rows` must end for windowed text to be no longer than planned."""
        while self._row < rows.stop:
            sizes = [buffer.pages.data_bytes for buffer in self._buffers if buffer.stop > rows.start]
            if self._row > rows.start and sum(sizes[1:]) > len(rows) * self.columns[0].text_width:
                return self._row
            self._read_pages(rows.start)
        return rows.stop

    def strings(self, rows: range, columns: Mapping[int, PagedColumn], first: int = 0) -> dict[str, Spans]:
        """For some `texts`, strings that these rows are among. Each entry's note is its position, from `first`."""
        tables: dict[str, list[Entries]] = {column.name: [] for column in columns.values()}
        for buffer in self.buffers(rows) if columns else ():
            for entries in buffer.entries(columns, rows.start):
                tables[entries.column.name].append(entries)
        return {name: _number_strings(found, first) for name, found in tables.items()}

    def check(self, fault: int) -> None:
        """Raise the error for what a kernel has returned, if that is negative."""
        if fault == STRAY_INDEX:
            # pyarrow notices this only at some batch sizes.
            raise self._ranges.damage("a page refers to an entry that its dictionary lacks")
        if fault == OVERSIZED:
            raise self._ranges.damage("a page claims to be larger than its column")
        if fault < 0:
            raise IrregularError

    def _read_pages(self, first_row: int) -> None:
        """Read what is left of each chunk, or the next window of a single one."""
        starts, stops = self._records["position"].tolist(), self._records["end"].tolist()
        rests, kept_bytes = list(map(range, starts, stops)), len(self._unused)
        if len(rests) == 1:
            rests = [rests[0][kept_bytes : max(self._wanted_bytes + _HEADER_BYTES, self._window_bytes)]]
        size = kept_bytes + sum(map(len, rests))
        memory = self._raw_scratch.take(size)
        memory.data[:kept_bytes] = self._unused
        self._ranges.read_into(joined_runs(rests), memory.data[kept_bytes:size])
        self._add_buffer(memory[:size], first_row)
        self._raw_scratch.give(memory)

    def _add_buffer(self, raw: NDArray[np.uint8], first_row: int) -> None:
        """Of the pages in `raw` that reach `first_row`, and of any dictionaries, if there are some."""
        raw_place = address(raw), len(raw)
        listing, records, compressed = self._list(raw_place, first_row)
        self._row = listing.least_row
        if len(self.columns) == 1:
            self._wanted_bytes = listing.wanted_bytes
            self._unused = raw[listing.passed_bytes :].tobytes() if self._row < self._stop_row else b""
        if not listing.pages:
            return
        if listing.has_checksums:
            _verify(raw, records)

        tables_bytes = listing.pages * TABLE.itemsize
        data = self._page_scratch.take(listing.data_bytes + tables_bytes + listing.note_bytes)
        if listing.compressed:
            _decompress(_DECOMPRESS[self._codec], raw, compressed, data)
        pages = Pages(address(data), listing.data_bytes, address(records), listing.pages)
        tables_at = pages.data_at + pages.data_bytes
        self.check(
            count := arrange_pages(raw_place, self._records_place, pages, tables_at, tables_at + tables_bytes)
        )
        tables = tables_at, count
        self._buffers.append(
            PageBuffer(pages, tables, listing.greatest_row, listing.longest_dictionary, data, records)
        )

    def _list(self, raw: tuple[int, int], first_row: int) -> tuple[Listing, NDArray[Any], NDArray[Any]]:
        """With the `PAGE`s and the `COMPRESSED`s. Very many small pages are left for the next read."""
        most_pages = _PAGES_PER_CHUNK * len(self.columns) + raw[1] // _RAW_BYTES_PER_PAGE + _SPARE_PAGES
        words = self._records.view(np.int64)
        before = words.copy()
        while True:
            capacity = min(self._capacity, most_pages)
            pages, compressed = np.empty(capacity, PAGE), np.empty(capacity, COMPRESSED)
            out, rows = (address(pages), address(compressed), capacity), range(first_row, self._stop_row)
            listing = list_pages(raw, self._records_place, out, rows, self._most_bytes)
            self.check(listing.pages)
            if listing.pages < capacity or capacity == most_pages:
                return listing, pages[: listing.pages], compressed[: listing.compressed]
            words[:], self._capacity = before, 4 * capacity


def _verify(raw: NDArray[np.uint8], pages: NDArray[Any]) -> None:
    for checksum, start, stop in pages[["checksum", "raw_at", "raw_end"]].tolist():
        if checksum != NO_CHECKSUM and zlib.crc32(raw.data[start:stop]) != checksum:
            raise IrregularError


def _decompress(
    decompress: Callable[[Any, Any], int], raw: NDArray[np.uint8], bodies: NDArray[Any], data: NDArray[np.uint8]
) -> None:
    """`bodies` are `COMPRESSED`s. On free-threaded Python, cramjam writes to no memoryview."""
    source = raw.data
    try:
        for start, stop, at, end in bodies.tolist():
            if decompress(source[start:stop], data[at:end]) != end - at:
                raise IrregularError
    except cramjam.DecompressionError as error:
        raise IrregularError from error


def _number_strings(tables: Sequence[Entries], first: int) -> Spans:
    """Join a column's strings, and note the position of each entry among them."""
    column, strings = tables[0].column, np.concatenate([each.values for each in tables])
    positions = np.arange(first, first + len(strings), dtype=np.int32)
    if pa.types.is_dictionary(column.type):
        # The strings of a dictionary must not repeat, as those of plain pages do.
        encoded = pc.dictionary_encode(copied(strings, column.dictionary_type))
        places, entries, strings = host_values(encoded.indices), strings, strings[: len(encoded.dictionary)].copy()
        positions, strings[places] = places + np.int32(first), entries
    for each in tables:
        each.notes.view(np.int32)[:] = positions[: len(each.values)]
        positions = positions[len(each.values) :]
    return strings
