"""Walk the Thrift headers of Parquet pages, and list the pages. Nothing in them is trusted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address, least
from coltile.kernels.cpu.plain.buffers import WORD_BYTES, view
from coltile.kernels.cpu.plain.page_table import (
    CHUNK,
    DICTIONARY,
    INDICES,
    IRREGULAR,
    NO_CHECKSUM,
    OVERSIZED,
    PAGE,
    PLAIN,
)

# The types of Thrift's compact protocol that a page header has.
_STOP, _TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 0, 1, 2, 4, 5, 6, 8, 12
_MAX_DEPTH = 2
_MAX_VARINT_BITS = 63
_CUT_SHORT = -4

# Field n of the header has slot n, and field n of the struct in its field s has slot s * _FIELDS + n.
_FIELDS = 9
_ABSENT = -(1 << 40)
_TYPE, _BYTES, _STORED_BYTES, _CRC = 1, 2, 3, 4
_V1, _ENTRIES, _V2 = 5 * _FIELDS, 7 * _FIELDS, 8 * _FIELDS
_V1_ROWS, _V1_ENCODING, _V1_LEVEL_ENCODING, _V1_REPETITION_ENCODING = range(_V1 + 1, _V1 + 5)
_ENTRIES_COUNT, _ENTRIES_ENCODING = range(_ENTRIES + 1, _ENTRIES + 3)
_V2_VALUES, _V2_NULLS, _V2_ROWS, _V2_ENCODING, _V2_LEVEL_BYTES, _V2_REPETITION_BYTES = range(_V2 + 1, _V2 + 7)
_V2_COMPRESSED = _V2 + 7

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8


def list_pages(
    raw: NDArray[np.uint8], chunks: NDArray[Any], rows: range, room_bytes: int, pages: NDArray[Any]
) -> int:
    """Fill `pages` with those that lie whole in `raw`, move `chunks` past them, and return their number or a fault.

    Only pages that have some of `rows` are listed. The bodies are laid out end to end, and a chunk gets no
    further page that would take them past `room_bytes`.
    """
    fields = np.empty(_FIELDS * _FIELDS, np.int64)
    arrays = address(raw), len(raw), address(chunks), len(chunks), address(pages), len(pages), address(fields)
    return int(_kernel()(*arrays, rows.start, rows.stop, room_bytes))


@jit.subroutine
def _varint(raw: Any, at: int) -> tuple[int, int]:
    """A number and the place after it, which is negative for a fault."""
    number, shift = 0, 0
    while at < len(raw):
        byte: Any = np.int64(raw[at])
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7
        if shift > _MAX_VARINT_BITS:
            return 0, IRREGULAR
    return 0, _CUT_SHORT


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
        if kind == _STOP:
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

        if kind == _STRUCT and depth < _MAX_DEPTH:
            depth += 1
        elif kind == _TRUE or kind == _FALSE:  # noqa: SIM109
            fields[slot if slot == _V2_COMPRESSED else 0] = kind
        elif _I16 <= kind <= _I64 or kind == _BINARY:
            number, at = _varint(raw, at)
            if at >= 0 and kind != _I64 and number >> 32:
                return IRREGULAR
            if at >= 0 and kind == _BINARY:
                at += number
            elif kind == _I32 and slot != _V2_COMPRESSED:
                fields[slot] = (number >> 1) ^ -(number & 1)
        else:
            return IRREGULAR
    return at if at < 0 else _CUT_SHORT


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


@jit.kernel
def _kernel() -> Loop:
    def walk_headers(
        raw_at: int,
        raw_bytes: int,
        chunks_at: int,
        num_chunks: int,
        pages_at: int,
        capacity: int,
        fields_at: int,
        first_row: int,
        stop_row: int,
        room_bytes: int,
    ) -> int:
        raw, fields = view(raw_at, raw_bytes, np.uint8), view(fields_at, _FIELDS * _FIELDS, np.int64)
        chunks, pages = view(chunks_at, num_chunks, CHUNK), view(pages_at, capacity, PAGE)
        count, used_bytes, level_room = 0, 0, 0
        for number in range(num_chunks):
            chunk = chunks[number]
            while chunk.row < stop_row and count < capacity:
                page, bytes_left = pages[count], chunk.end - chunk.position
                body_at = _read_header(raw[: chunk.raw_end], chunk.raw_at, fields)
                if body_at == _CUT_SHORT and chunk.raw_end - chunk.raw_at < bytes_left:
                    chunk.wanted_bytes = 2 * (chunk.raw_end - chunk.raw_at)
                    break
                if body_at < 0 or not _describe(page, fields, chunk):
                    return IRREGULAR

                outside = page.level_bytes if page.level_bytes > 0 else 0
                size, stored_size = fields[_BYTES], fields[_STORED_BYTES]
                whole_bytes = body_at + stored_size - chunk.raw_at
                if size > chunk.most_page_bytes:
                    return OVERSIZED
                if size < outside or stored_size < outside or whole_bytes > bytes_left:
                    return IRREGULAR
                is_bare = fields[_TYPE] == _DATA_PAGE_V2 and fields[_V2_COMPRESSED] == _FALSE
                is_bare = is_bare or not chunk.codec or stored_size == outside
                if is_bare and size != stored_size:
                    return IRREGULAR

                if page.kind == DICTIONARY or chunk.row + page.rows > first_row:
                    if body_at + stored_size > chunk.raw_end or (count and used_bytes + size > room_bytes):
                        chunk.wanted_bytes = whole_bytes
                        break
                    page.chunk, page.row = number, chunk.row
                    page.checksum = NO_CHECKSUM if fields[_CRC] == _ABSENT else fields[_CRC] & 0xFFFFFFFF
                    page.raw_at, page.raw_end = body_at, body_at + stored_size
                    page.compressed_at = page.raw_end if is_bare else body_at + outside
                    page.at, page.end = used_bytes, used_bytes + size - outside
                    used_bytes = page.end + -page.end % WORD_BYTES
                    level_room += _most_level_bytes(page)
                    page.level_room = level_room
                    count += 1
                if page.kind == DICTIONARY:
                    chunk.has_dictionary = 1
                else:
                    chunk.row += page.rows
                chunk.position += whole_bytes
                chunk.raw_at += whole_bytes
                chunk.wanted_bytes = 0
        return count

    return walk_headers
