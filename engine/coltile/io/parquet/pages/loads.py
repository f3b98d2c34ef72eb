"""Read, verify and decompress the next pages of some column chunks, and describe them in a page table.

Python's share of this holds the GIL, so all that goes page by page is a kernel's but for the calls of a library.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cramjam
from numpy.typing import NDArray

from coltile.devices.buffers import WORD_BYTES
from coltile.devices.jit import address
from coltile.io.filesystem.ranges import joined_runs
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.pages.bodies import arrange_pages
from coltile.io.parquet.pages.chunks import Chunks, Run
from coltile.io.parquet.pages.entries import Load
from coltile.io.parquet.pages.headers import Listing, list_pages
from coltile.io.parquet.pages.room import Block, Records, Room
from coltile.io.parquet.pages.table import COMPRESSED, NO_CHECKSUM, OVERSIZED, PAGE, TABLE, Pages
from coltile.io.parquet.paths import CODECS, IrregularError

_DECOMPRESS: dict[int, Callable[[Any, Any], int]] = {
    CODECS["SNAPPY"]: cramjam.snappy.decompress_raw_into,
    CODECS["ZSTD"]: cramjam.zstd.decompress_into,
    CODECS["GZIP"]: cramjam.gzip.decompress_into,
    CODECS["BROTLI"]: cramjam.brotli.decompress_into,
}
_HEADER_BYTES = 1 << 10
"""Read beyond a page, so that the size of the next one is usually known."""
_PAGES_PER_CHUNK = 4
_RAW_BYTES_PER_PAGE = 512
_SPARE_PAGES = 1024
_COMPRESSED_WORDS = COMPRESSED.itemsize // WORD_BYTES
_BODY_GROWTH = 1.375
"""How many times its chunks' size a load is expected to take at most, with its levels, tables and notes."""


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

    def load(self, first_row: int, room: Room, may_stay: bool) -> Load | None:
        """The next pages that reach `first_row`, and any dictionaries. None if more must be read first.

        If the load `may_stay` in the room, it is good until the room's next use.
        """
        run = self._run
        block, raw_bytes = self._read(room, int(_BODY_GROWTH * run.whole_bytes) if may_stay else 0)
        raw, raw_place = block.view[:raw_bytes], (block.at, raw_bytes)
        records, listing = self._list(raw_place, first_row, room)
        self.row, self._is_begun = listing.least_row, True
        if len(run.columns) == 1:
            self._passed_bytes += listing.passed_bytes
            self._wanted_bytes = listing.wanted_bytes
            self._unused = raw[listing.passed_bytes :].tobytes() if self.row < self._stop_row else b""
        if not listing.pages:
            return None
        page_records, records_at = records.pages, records.pages_at
        if listing.has_checksums:
            _verify(raw, page_records[: listing.pages].view(PAGE).ravel())

        tables_bytes = listing.pages * TABLE.itemsize
        size = listing.data_bytes + tables_bytes + listing.note_bytes
        bodies_at = raw_bytes + WORD_BYTES + -raw_bytes % WORD_BYTES
        if not may_stay or bodies_at + size > len(block.view):
            block, bodies_at, page_records = Block(size), 0, page_records[: listing.pages].copy()
            records_at = address(page_records)
        if listing.compressed:
            places = records.compressed[: listing.compressed * _COMPRESSED_WORDS]
            _decompress(_DECOMPRESS[run.codec], raw, places, block.array[bodies_at:])
        pages = Pages(block.at, bodies_at + listing.data_bytes, records_at, listing.pages)
        tables_at = block.at + pages.data_bytes
        tables = arrange_pages(raw_place, run.records, pages, bodies_at, tables_at, tables_at + tables_bytes)
        if tables < 0:
            raise IrregularError
        return Load(
            pages, (tables_at, tables), listing.greatest_row, listing.longest_dictionary, block.view, page_records
        )

    def _read(self, room: Room, spare_bytes: int) -> tuple[Block, int]:
        """A block that begins with the bytes, and how many they are."""
        run, kept_bytes = self._run, len(self._unused)
        if len(run.columns) == 1:
            rest = run.places[0][self._passed_bytes :]
            wanted: Sequence[range] = [rest[kept_bytes : max(self._wanted_bytes + _HEADER_BYTES, run.read_bytes)]]
        elif self._is_begun:
            wanted = joined_runs(self._chunks.rests(run))
        else:
            wanted = run.places
        raw_bytes = kept_bytes + sum(map(len, wanted))
        block = room.block(raw_bytes + spare_bytes)
        block.view[:kept_bytes] = self._unused
        self._chunks.ranges.read_into(wanted, block.view[kept_bytes:raw_bytes])
        return block, raw_bytes

    def _list(self, raw: tuple[int, int], first_row: int, room: Room) -> tuple[Records, Listing]:
        """Pages that find no room in the table are left for the next load, whose table is longer."""
        run, chunks = self._run, self._chunks
        most_pages = _PAGES_PER_CHUNK * len(run.columns) + raw[1] // _RAW_BYTES_PER_PAGE + _SPARE_PAGES
        capacity = min(chunks.pages_per_chunk * len(run.columns), most_pages)
        records, rows = room.records(capacity), range(first_row, self._stop_row)
        records_place = records.pages_at, records.compressed_at, capacity
        listing = list_pages(raw, run.records, records_place, rows, run.whole_bytes + PAGE_BYTES)
        if listing.pages == OVERSIZED:
            raise chunks.ranges.damage("a page claims to be larger than its column")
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
    decompress: Callable[[Any, Any], int], raw: memoryview, places: memoryview, data: NDArray[Any]
) -> None:
    """`places` has the words of `COMPRESSED`s. On free-threaded Python, cramjam writes to no memoryview."""
    words = iter(places)
    try:
        for start, stop, at, end in zip(words, words, words, words, strict=True):
            if decompress(raw[start:stop], data[at:end]) != end - at:
                raise IrregularError
    except cramjam.DecompressionError as error:
        raise IrregularError from error
