"""Read, verify and decompress the next pages of some column chunks, and describe them in a page table."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import DataError
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.paths import CODECS, WHOLE_CHUNK_BYTES, Chunk, IrregularError
from coltile.io.ranges import Ranges, pooled_bytes
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain import page_bodies, page_headers
from coltile.kernels.cpu.plain.page_table import CHUNK, DICTIONARY, NO_CHECKSUM, OVERSIZED, PAGE, TABLE
from coltile.ops.entries import Entries
from coltile.types.dtypes import label_type

_DECOMPRESS: dict[str, Callable[[Any, Any], int]] = {
    "SNAPPY": cramjam.snappy.decompress_raw_into,
    "ZSTD": cramjam.zstd.decompress_into,
    "GZIP": cramjam.gzip.decompress_into,
    "BROTLI": cramjam.brotli.decompress_into,
}
_HEADER_BYTES = 1 << 10
"""Read beyond a page, so that the size of the next one is usually known."""
_PLAUSIBLE_PAGE_BYTES = 1 << 26
"""Not all writers get the size of a chunk right, so only a page above this size is held to it."""
_LEAST_STORED_BYTES = 4
_PAGES_PER_CHUNK = 4
_RAW_BYTES_PER_PAGE = 512
_SPARE_PAGES = 1024


class Load(NamedTuple):
    """Decompressed pages."""

    data: NDArray[np.uint8]
    pages: NDArray[Any]
    plain: list[Entries]
    """The entries of its plain pages, in the order in which the pages number them."""
    stop: int
    """Its pages hold no row from here on."""


class Loader:
    """Goes through chunks of one codec: small ones at once, or one large one a window at a time."""

    def __init__(self, ranges: Ranges, chunks: Sequence[Chunk], group_rows: int, stop_row: int) -> None:
        self._ranges, self._chunks, self._stop_row = ranges, chunks, stop_row
        self._records = np.array([_record(chunk, group_rows) for chunk in chunks], CHUNK)
        self._unused = np.empty(0, np.uint8)
        """Bytes of a single chunk that have been read, and belong to later pages."""
        self.is_windowed = chunks[0].size > WHOLE_CHUNK_BYTES
        if self.is_windowed:
            self._room_bytes, self._read_bytes = PAGE_BYTES, PAGE_BYTES * len(chunks[0].place) // chunks[0].size
        else:
            self._room_bytes, self._read_bytes = sum(chunk.size for chunk in chunks) + PAGE_BYTES, WHOLE_CHUNK_BYTES
        self.dictionaries: list[Entries | None] = [None] * len(chunks)
        self.row = 0
        """All pages before this row have been loaded or passed over."""

    @property
    def nullable(self) -> list[int]:
        """For each chunk, whether a page so far has had a null."""
        flags: list[int] = self._records["has_nulls"].tolist()
        return flags

    def load(self, first_row: int) -> Load | None:
        """The next pages that reach `first_row`. None if there is only a dictionary so far, or not even that."""
        raw = self._read()
        pages = np.empty(
            _PAGES_PER_CHUNK * len(self._chunks) + len(raw) // _RAW_BYTES_PER_PAGE + _SPARE_PAGES, PAGE
        )
        count = page_headers.list_pages(
            raw, self._records, range(first_row, self._stop_row), self._room_bytes, pages
        )
        if count == OVERSIZED:
            raise DataError(
                f"{self._ranges.source.location} is damaged: a page claims to be larger than its column"
            )
        if count < 0:
            raise IrregularError
        rows = self._records["row"].tolist()
        self.row = min(rows)
        if len(self._chunks) == 1:
            self._unused = raw[self._records["raw_at"][0] :].copy() if count else raw[self._records["raw_at"][0] :]
        if count == 0:
            return None
        pages.resize(count, refcheck=False)
        data, tables = self._unpacked(raw, pages)
        del raw
        plain, data_at = [], address(data)
        for number, kind, at, end, size in tables:
            entries = _entries(self._chunks[number], kind == DICTIONARY, data[at:end], data_at + at, size)
            if entries.is_dictionary:
                self.dictionaries[number] = entries
            else:
                plain.append(entries)
        return Load(data, pages, plain, max(rows)) if count > len(tables) - len(plain) else None

    def _read(self) -> NDArray[np.uint8]:
        records, unused = self._records, self._unused
        starts = records["position"]
        sizes = np.maximum(records["wanted_bytes"] + _HEADER_BYTES, max(self._read_bytes, len(unused)))
        sizes = np.minimum(sizes, records["end"] - starts)
        records["raw_end"] = ends = sizes.cumsum()
        records["raw_at"] = ends - sizes
        fresh = self._ranges.read(list(map(range, (starts + len(unused)).tolist(), (starts + sizes).tolist())))
        return np.concatenate([unused, fresh]) if len(unused) else fresh

    def _unpacked(self, raw: NDArray[np.uint8], pages: NDArray[Any]) -> tuple[NDArray[np.uint8], list[Any]]:
        """The bodies of the pages, and the `TABLE`s of entries among them."""
        _verify(raw, pages)
        data = pooled_bytes(page_bodies.buffer_bytes(pages))
        if codec := self._chunks[0].codec:
            _decompress(_DECOMPRESS[CODECS[codec]], raw, pages, data)
        tables = np.empty(len(pages), TABLE)
        if (count := page_bodies.arrange_pages(raw, data, self._records, pages, tables)) < 0:
            raise IrregularError
        return data, tables[:count].tolist()


def _record(chunk: Chunk, rows: int) -> tuple[int, ...]:
    item_bytes = 0 if chunk.column.is_text else chunk.column.dtype.itemsize
    given = chunk.place.start, chunk.place.stop, rows, max(chunk.size, _PLAUSIBLE_PAGE_BYTES), chunk.codec
    stored_bytes = item_bytes and max(item_bytes, _LEAST_STORED_BYTES)
    return (*given, chunk.column.is_optional, stored_bytes, item_bytes, 0, 0, 0, 0, 0, 0)


def _verify(raw: NDArray[np.uint8], pages: NDArray[Any]) -> None:
    checksums = pages["checksum"].tolist()
    if max(checksums) == NO_CHECKSUM:
        return
    for checksum, start, stop in zip(checksums, pages["raw_at"].tolist(), pages["raw_end"].tolist(), strict=True):
        if checksum != NO_CHECKSUM and zlib.crc32(raw.data[start:stop]) != checksum:
            raise IrregularError


def _decompress(
    decompress: Callable[[Any, Any], int], raw: NDArray[np.uint8], pages: NDArray[Any], data: NDArray[np.uint8]
) -> None:
    source, target = raw.data, data.data
    places = (pages[name].tolist() for name in ("compressed_at", "raw_end", "at", "end"))
    try:
        for start, stop, at, end in zip(*places, strict=True):
            if start < stop and decompress(source[start:stop], target[at:end]) != end - at:
                raise IrregularError
    except cramjam.DecompressionError as error:
        raise IrregularError from error


def _entries(chunk: Chunk, is_dictionary: bool, stored: NDArray[np.uint8], at: int, count: int) -> Entries:
    column = chunk.column
    if not column.is_text:
        return Entries(column.name, column.type, is_dictionary, stored.view(column.dtype), at)
    buffers = map(pa.py_buffer, page_bodies.split_strings(stored, count))
    labels = pa.Array.from_buffers(label_type(column.type), count, [None, *buffers])
    return Entries(column.name, column.type, is_dictionary, labels, 0)
