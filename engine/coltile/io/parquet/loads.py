"""Read, verify and decompress the next pages of some column chunks, and describe them in a page table.

Python's share of this holds the GIL, so all that goes page by page is a kernel's but for the calls of a library.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import DataError
from coltile.io.parquet.chunks import Chunks, Run
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.paths import CODECS, IrregularError
from coltile.io.ranges import joined_runs
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain.buffers import WORD_BYTES, words_of
from coltile.kernels.cpu.plain.page_bodies import arrange_pages
from coltile.kernels.cpu.plain.page_headers import Listing, list_pages
from coltile.kernels.cpu.plain.page_table import NO_CHECKSUM, OVERSIZED, PAGE, TABLE, Pages
from coltile.ops.entries import Load

_DECOMPRESS: dict[str, Callable[[Any, Any], int]] = {
    "SNAPPY": cramjam.snappy.decompress_raw_into,
    "ZSTD": cramjam.zstd.decompress_into,
    "GZIP": cramjam.gzip.decompress_into,
    "BROTLI": cramjam.brotli.decompress_into,
}
_HEADER_BYTES = 1 << 10
"""Read beyond a page, so that the size of the next one is usually known."""
_PAGES_PER_CHUNK = 4
_RAW_BYTES_PER_PAGE = 512
_SPARE_PAGES = 1024
_PAGE_WORDS = PAGE.itemsize // WORD_BYTES
_COMPRESSED_PLACES = words_of(PAGE, "compressed_at", "end")


class Loader:
    """Goes through a run of chunks: small ones at once, or one large one a window at a time."""

    __slots__ = "_chunks", "_is_begun", "_passed_bytes", "_run", "_stop_row", "_unused", "_wanted_bytes", "row"

    def __init__(self, chunks: Chunks, run: Run, stop_row: int) -> None:
        self._chunks, self._run, self._stop_row = chunks, run, stop_row
        self._is_begun, self._passed_bytes, self._wanted_bytes = False, 0, 0
        self._unused = b""
        """Bytes of a single chunk that have been read, and belong to later pages."""
        self.row = 0
        """All pages before this row have been loaded or passed over."""

    def load(self, first_row: int) -> Load | None:
        """The next pages that reach `first_row`, and any dictionaries. None if more must be read first."""
        run = self._run
        raw, raw_place = self._read()
        records, listing = self._list(raw_place, first_row)
        self.row, self._is_begun = listing.least_row, True
        if len(run.columns) == 1:
            self._passed_bytes += listing.passed_bytes
            self._wanted_bytes = listing.wanted_bytes
            self._unused = raw[listing.passed_bytes :].tobytes() if self.row < self._stop_row else b""
        if not listing.pages:
            return None
        if listing.has_checksums:
            _verify(raw, records[: listing.pages].view(PAGE).ravel())

        tables_bytes = listing.pages * TABLE.itemsize
        memory = pa.allocate_buffer(listing.data_bytes + tables_bytes + listing.note_bytes)
        if run.codec:
            places = records[: listing.pages, _COMPRESSED_PLACES].T.tolist()
            _decompress(_DECOMPRESS[CODECS[run.codec]], raw, places, memoryview(memory))
        pages = Pages(memory.address, listing.data_bytes, address(records), listing.pages)
        tables_at = memory.address + listing.data_bytes
        tables = arrange_pages(raw_place, run.records, pages, tables_at, tables_at + tables_bytes)
        if tables < 0:
            raise IrregularError
        return Load(pages, (tables_at, tables), listing.greatest_row, listing.longest_dictionary, memory, records)

    def _read(self) -> tuple[memoryview, tuple[int, int]]:
        """The bytes, and their address and size."""
        run, kept_bytes = self._run, len(self._unused)
        if len(run.columns) == 1:
            rest = run.places[0][self._passed_bytes :]
            wanted: Sequence[range] = [rest[kept_bytes : max(self._wanted_bytes + _HEADER_BYTES, run.read_bytes)]]
        elif self._is_begun:
            wanted = joined_runs(self._chunks.rests(run))
        else:
            wanted = run.places
        buffer = pa.allocate_buffer(kept_bytes + sum(map(len, wanted)))
        raw = memoryview(buffer).cast("B")
        raw[:kept_bytes] = self._unused
        self._chunks.ranges.read_into(wanted, raw[kept_bytes:])
        return raw, (buffer.address, buffer.size)

    def _list(self, raw: tuple[int, int], first_row: int) -> tuple[NDArray[np.int64], Listing]:
        """Pages that find no room in the table are left for the next load, whose table is longer."""
        run, chunks = self._run, self._chunks
        most_pages = _PAGES_PER_CHUNK * len(run.columns) + raw[1] // _RAW_BYTES_PER_PAGE + _SPARE_PAGES
        capacity = min(chunks.pages_per_chunk * len(run.columns), most_pages)
        records = np.empty((capacity, _PAGE_WORDS), np.int64)
        rows, room_bytes = range(first_row, self._stop_row), run.whole_bytes + PAGE_BYTES
        listing = list_pages(raw, run.records, (address(records), capacity), rows, room_bytes)
        if listing.pages == OVERSIZED:
            raise DataError(
                f"{chunks.ranges.source.location} is damaged: a page claims to be larger than its column"
            )
        if listing.pages < 0:
            raise IrregularError
        if listing.pages == capacity < most_pages:
            chunks.pages_per_chunk *= 4
        return records, listing


def _verify(raw: memoryview, pages: NDArray[Any]) -> None:
    for checksum, start, stop in pages[["checksum", "raw_at", "raw_end"]].tolist():
        if checksum != NO_CHECKSUM and zlib.crc32(raw[start:stop]) != checksum:
            raise IrregularError


def _decompress(
    decompress: Callable[[Any, Any], int], raw: memoryview, places: list[list[int]], data: memoryview
) -> None:
    try:
        for start, stop, at, end in zip(*places, strict=True):
            if start < stop and decompress(raw[start:stop], data[at:end]) != end - at:
                raise IrregularError
    except cramjam.DecompressionError as error:
        raise IrregularError from error
