"""Find the column chunks in a Parquet file's Thrift footer. Nothing in it is trusted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import WORD_BYTES, on_stack, record, view
from coltile.kernels.cpu.plain.page_table import IRREGULAR, PLACE_FIELDS
from coltile.kernels.cpu.plain.thrift import (
    FALSE,
    I32,
    I64,
    LEVEL,
    LEVELS_BYTES,
    LIST,
    MAX_DEPTH,
    STOP,
    STRUCT,
    enter,
    pass_value,
    varint,
)

_PLACE = record(*PLACE_FIELDS)

# The ids of fields in Parquet's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_GROUPS, _CHUNKS, _DESCRIPTION = 4, 1, 3
_CODEC, _VALUES, _BYTES, _STORED_BYTES, _DATA_AT, _DICTIONARY_AT = 4, 5, 6, 7, 9, 11
_FIELDS = _DICTIONARY_AT + 1
_FIELDS_BYTES = _FIELDS * WORD_BYTES
_END = -1
"""In place of an id, leads out of the struct."""
_NO_LIST = -1


def find_chunks(
    data: NDArray[np.uint8], group_rows: NDArray[np.int64], file_bytes: int, out: NDArray[np.int64]
) -> bool:
    """Write the `PLACE_FIELDS` of every chunk to `out`, by row group and leaf. False if the footer is irregular.

    A chunk that does not fit its row group or the file gets no bytes, and the codec `IRREGULAR`.
    """
    groups, leaves, _ = out.shape
    return bool(_finding()(address(data), len(data), address(group_rows), groups, leaves, file_bytes, address(out)))


@jit.subroutine
def _find_field(data: Any, at: int, id: int, count: int, numbers: Any) -> int:
    """Walk a struct into a field: one struct, or a list of `count` of them. Negative for a fault.

    The integers on the way go to `numbers` by their ids, which must rise in short steps.
    """
    levels, found_id = view(on_stack(LEVELS_BYTES), MAX_DEPTH, LEVEL), 0
    while 0 <= at < len(data):
        step, kind, at = np.int64(data[at] >> 4), np.int64(data[at] & 0xF), at + 1
        found_id += step  # type: ignore[assignment]
        if kind == STOP:
            return at if id == _END else IRREGULAR
        if step == 0:
            break
        if found_id == id and count == _NO_LIST:
            return at if kind == STRUCT else IRREGULAR
        if found_id == id:
            at, items = enter(data, at, kind, levels[0]), levels[0]
            return at if kind == LIST and items.left == count and (items.kind == STRUCT or not count) else IRREGULAR
        if found_id < len(numbers) and kind == (I32 if found_id == _CODEC else I64):
            number, at = varint(data, at)
            numbers[found_id] = (number >> 1) ^ -(number & 1)
        elif kind > FALSE:
            at = pass_value(data, at, kind, levels)
    return IRREGULAR


@jit.subroutine
def _note_place(place: Any, numbers: Any, rows: int, file_bytes: int) -> None:
    start, stored_bytes = numbers[_DATA_AT], numbers[_STORED_BYTES]
    # Some writers give 0 for a dictionary that is not there.
    if numbers[_DICTIONARY_AT] and numbers[_DICTIONARY_AT] < start:
        start = numbers[_DICTIONARY_AT]
    if numbers[_VALUES] == rows and numbers[_BYTES] > 0 and start > 0 and 0 < stored_bytes <= file_bytes - start:
        place.position, place.end = start, start + stored_bytes
        place.size_bytes, place.codec = numbers[_BYTES], numbers[_CODEC]
    else:
        place.position, place.end, place.size_bytes, place.codec = 0, 0, 0, IRREGULAR


@jit.kernel
def _finding() -> Loop:
    def walk_footer(
        data_at: int, data_bytes: int, rows_at: int, groups: int, leaves: int, file_bytes: int, out_at: int
    ) -> bool:
        data, group_rows = view(data_at, data_bytes, np.uint8), view(rows_at, groups, np.int64)
        places, numbers = view(out_at, groups * leaves, _PLACE), view(on_stack(_FIELDS_BYTES), _FIELDS, np.int64)
        # Numba would compile the subroutine anew for each literal.
        end, no_list = np.int64(_END), np.int64(_NO_LIST)
        at = _find_field(data, np.int64(0), np.int64(_GROUPS), groups, numbers)
        for group in range(groups):
            at = _find_field(data, at, np.int64(_CHUNKS), leaves, numbers)
            for leaf in range(leaves):
                at = _find_field(data, at, np.int64(_DESCRIPTION), no_list, numbers)
                for id in range(_FIELDS):
                    numbers[id] = 0
                at = _find_field(data, at, end, no_list, numbers)
                _note_place(places[group * leaves + leaf], numbers, group_rows[group], file_bytes)
                at = _find_field(data, at, end, no_list, numbers)
            at = _find_field(data, at, end, no_list, numbers)
        return bool(at >= 0)

    return walk_footer
