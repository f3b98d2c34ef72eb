"""Walk the Thrift headers of Parquet pages, and list the pages. Nothing in them is trusted."""

from typing import Any, NamedTuple

import numpy as np

from coltile.devices import jit
from coltile.devices.intrinsics import WORD_BYTES, on_stack, view
from coltile.devices.jit import Loop, least
from coltile.io.parquet.pages import (
    CHUNK,
    COMPRESSED,
    DICTIONARY,
    INDICES,
    IRREGULAR,
    LEAST_ENTRY_BYTES,
    NO_CHECKSUM,
    OVERSIZED,
    PAGE,
    PLAIN,
)
from coltile.io.parquet.thrift import BINARY, FALSE, I16, I32, I64, STOP, STRUCT, TRUE
from coltile.io.parquet.thrift_kernels import CUT_SHORT, varint

_MAX_DEPTH = 2
_PLAUSIBLE_PAGE_BYTES = 1 << 26
"""Not all writers get the size of a chunk right, so only a page above this size is held to it."""

# Field n of the header has slot n, and field n of the struct in its field s has slot s * _FIELDS + n.
_FIELDS = 9
_FIELDS_BYTES = _FIELDS * _FIELDS * WORD_BYTES
_ABSENT = -(1 << 40)
_TYPE, _BYTES, _STORED_BYTES, _CRC = 1, 2, 3, 4
_V1, _ENTRIES, _V2 = 5 * _FIELDS, 7 * _FIELDS, 8 * _FIELDS
_V1_ROWS, _V1_ENCODING, _V1_LEVEL_ENCODING, _V1_REPETITION_ENCODING = range(_V1 + 1, _V1 + 5)
_ENTRIES_COUNT, _ENTRIES_ENCODING = range(_ENTRIES + 1, _ENTRIES + 3)
_V2_VALUES, _V2_NULLS, _V2_ROWS, _V2_ENCODING, _V2_LEVEL_BYTES, _V2_REPETITION_BYTES = range(_V2 + 1, _V2 + 7)
_V2_COMPRESSED = _V2 + 7

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8


class Listing(NamedTuple):
    pages: int
    """How many there are, or a fault."""
    compressed: int
    data_bytes: int
    """Enough for their bodies and their levels, and a word of slack after each."""
    note_bytes: int
    has_checksums: int
    longest_dictionary: int
    """In entries, or -1."""
    least_row: int
    """That any chunk has come to,"""
    greatest_row: int
    passed_bytes: int
    """For a single chunk: how far it has moved,"""
    wanted_bytes: int
    """and how much must be read from there to get further, where that is known."""


def list_pages(
    raw: tuple[int, int], chunks: tuple[int, int], records: tuple[int, int, int], rows: range, most_bytes: int
) -> Listing:
    """List the pages that lie whole in `raw`, and move `chunks` past them. Both are (address, length).

    `raw` has what is left of each chunk in turn, but may stop short. Only pages that have some of `rows` are
    listed. Their bodies are laid out end to end, and none but the first may take them past `most_bytes`.
    `records` are the addresses of `PAGE`s and of `COMPRESSED`s, and how many there are of each.
    """
    return Listing(*_kernel()(*raw, *chunks, *records, rows.start, rows.stop, most_bytes))


@jit.subroutine
def _read_header(raw: Any, at: int, fields: Any) -> int:
    """Put a header's integers and its one flag in their slots. Returns the place after it, or a fault."""
    for slot in range(len(fields)):
        fields[slot] = _ABSENT
    depth, outer, inner = 0, 0, 0
    while 0 <= at < len(raw):
        byte: Any = np.int64(raw[at])
        step, kind = byte >> 4, byte & 0xF
        at += 1
        if kind == STOP:
            if depth == 0:
                return at
            depth -= 1
            continue
        if step == 0:
            return IRREGULAR
        # Slot 0 takes the fields that are of no interest, such as statistics.
        slot = 0
        if depth == 0:
            outer, inner = outer + step, 0
            slot = outer if outer < _FIELDS else 0
        elif depth == 1:
            inner += step
            slot = outer * _FIELDS + inner if outer < _FIELDS and inner < _FIELDS else 0

        if kind == STRUCT and depth < _MAX_DEPTH:
            depth += 1
        elif kind == TRUE or kind == FALSE:  # noqa: SIM109
            fields[slot if slot == _V2_COMPRESSED else 0] = kind
        elif I16 <= kind <= I64 or kind == BINARY:
            number, at = varint(raw, at)
            if at >= 0 and kind != I64 and number >> 32:
                return IRREGULAR
            if at >= 0 and kind == BINARY:
                at += number
            elif kind == I32 and slot != _V2_COMPRESSED:
                fields[slot] = (number >> 1) ^ -(number & 1)
        else:
            return IRREGULAR
    return at if at < 0 else CUT_SHORT


@jit.subroutine
def _describe(page: Any, fields: Any, chunk: Any) -> bool:
    """Set a page's kind, rows and levels from its header. False if that is irregular."""
    page.level_bytes = 0
    if fields[_TYPE] == _DICTIONARY_PAGE:
        page.kind, page.rows, encoding = DICTIONARY, fields[_ENTRIES_COUNT], fields[_ENTRIES_ENCODING]
        is_first = chunk.row == 0 and not chunk.has_dictionary
        return bool(is_first and page.rows >= 0 and (encoding == _PLAIN or encoding == _PLAIN_DICTIONARY))  # noqa: SIM109
    if fields[_TYPE] == _DATA_PAGE:
        page.rows, encoding = fields[_V1_ROWS], fields[_V1_ENCODING]
        if fields[_V1_LEVEL_ENCODING] < 0 or fields[_V1_REPETITION_ENCODING] < 0:
            return False
        if chunk.optional:
            page.level_bytes = -1
            if fields[_V1_LEVEL_ENCODING] != _RLE:
                return False
    elif fields[_TYPE] == _DATA_PAGE_V2:
        page.rows, encoding, page.level_bytes = fields[_V2_VALUES], fields[_V2_ENCODING], fields[_V2_LEVEL_BYTES]
        if fields[_V2_ROWS] != page.rows or not 0 <= fields[_V2_NULLS] <= page.rows:
            return False
        if fields[_V2_REPETITION_BYTES] != 0 or page.level_bytes < 0 or (page.level_bytes and not chunk.optional):
            return False
    else:
        return False
    if encoding == _PLAIN:
        page.kind = PLAIN
    elif chunk.has_dictionary and (encoding == _RLE_DICTIONARY or encoding == _PLAIN_DICTIONARY):  # noqa: SIM109
        page.kind = INDICES
    else:
        return False
    return bool(0 < page.rows <= chunk.rows - chunk.row)


@jit.subroutine
def _most_level_bytes(page: Any) -> int:
    if page.level_bytes >= 0:
        return int(page.level_bytes)
    # Writers spend at most two bytes on eight levels. This is twice that, and the unused part is never touched.
    return int(least(page.rows // 2 + 2 * WORD_BYTES, page.end - page.at))


@jit.subroutine
def _most_note_bytes(page: Any, chunk: Any) -> int:
    entries = 0 if page.kind == INDICES else least(page.rows, (page.end - page.at) // LEAST_ENTRY_BYTES)
    return int(entries * chunk.note_bytes + WORD_BYTES)


@jit.subroutine
def _refusal(fault: Any) -> tuple[int, ...]:
    return fault, 0, 0, 0, 0, 0, 0, 0, 0, 0


@jit.kernel
def _kernel() -> Loop:
    def walk_headers(
        raw_at: int,
        raw_bytes: int,
        chunks_at: int,
        num_chunks: int,
        pages_at: int,
        compressed_at: int,
        capacity: int,
        first_row: int,
        stop_row: int,
        most_bytes: int,
    ) -> Any:
        raw, fields = view(raw_at, raw_bytes, np.uint8), view(on_stack(_FIELDS_BYTES), _FIELDS * _FIELDS, np.int64)
        chunks, pages = view(chunks_at, num_chunks, CHUNK), view(pages_at, capacity, PAGE)
        compressed = view(compressed_at, capacity, COMPRESSED)
        count = jobs = used_bytes = level_bytes = note_bytes = has_checksums = 0
        least_row, greatest_row = chunks[0].rows, 0
        longest = -1
        at = share_end = wanted_bytes = 0
        for number in range(num_chunks):
            chunk = chunks[number]
            at, share_end = share_end, least(share_end + chunk.end - chunk.position, raw_bytes)
            while chunk.row < stop_row and count < capacity:
                page, bytes_left = pages[count], chunk.end - chunk.position
                body_at = _read_header(raw[:share_end], at, fields)
                if body_at == CUT_SHORT and share_end - at < bytes_left:
                    wanted_bytes = 2 * (share_end - at)
                    break
                if body_at < 0 or not _describe(page, fields, chunk):
                    return _refusal(np.int64(IRREGULAR))

                outside = page.level_bytes if page.level_bytes > 0 else 0
                size, stored_size = fields[_BYTES], fields[_STORED_BYTES]
                whole_bytes = body_at + stored_size - at
                if size > chunk.size_bytes and size > _PLAUSIBLE_PAGE_BYTES:
                    return _refusal(np.int64(OVERSIZED))
                is_bare = fields[_TYPE] == _DATA_PAGE_V2 and fields[_V2_COMPRESSED] == FALSE
                is_bare = is_bare or not chunk.codec or stored_size == outside
                if (
                    least(size, stored_size) < outside
                    or whole_bytes > bytes_left
                    or (is_bare and size != stored_size)
                ):
                    return _refusal(np.int64(IRREGULAR))

                if page.kind == DICTIONARY or chunk.row + page.rows > first_row:
                    if body_at + stored_size > share_end or (count and used_bytes + size > most_bytes):
                        wanted_bytes = whole_bytes
                        break
                    page.chunk, page.column, page.row = number, chunk.column, chunk.row
                    page.checksum = NO_CHECKSUM if fields[_CRC] == _ABSENT else fields[_CRC] & 0xFFFFFFFF
                    page.raw_at, page.raw_end, page.is_bare = body_at, body_at + stored_size, is_bare
                    page.at, page.end = used_bytes, used_bytes + size - outside
                    if not is_bare:
                        job, jobs = compressed[jobs], jobs + 1
                        job.raw_at, job.raw_end, job.at, job.end = (
                            body_at + outside,
                            page.raw_end,
                            page.at,
                            page.end,
                        )
                    used_bytes = page.end + -page.end % WORD_BYTES
                    level_bytes += _most_level_bytes(page)
                    note_bytes += _most_note_bytes(page, chunk)
                    has_checksums |= page.checksum != NO_CHECKSUM
                    count += 1
                if page.kind == DICTIONARY:
                    chunk.has_dictionary, longest = 1, page.rows if page.rows > longest else longest
                else:
                    chunk.row += page.rows
                chunk.position += whole_bytes
                at += whole_bytes
            least_row = least(least_row, chunk.row)
            greatest_row = chunk.row if chunk.row > greatest_row else greatest_row
        data_bytes = used_bytes + level_bytes + -level_bytes % WORD_BYTES + 2 * WORD_BYTES
        return (
            count,
            jobs,
            data_bytes,
            note_bytes,
            has_checksums,
            longest,
            least_row,
            greatest_row,
            at,
            wanted_bytes,
        )

    return walk_headers
