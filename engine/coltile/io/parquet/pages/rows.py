"""Expand the rows of Parquet pages, each to the item that its entry stands for."""

from typing import Any

import numpy as np

from coltile.devices import jit
from coltile.devices.intrinsics import item_at, move, set_item, view, word_at
from coltile.devices.jit import Loop, least
from coltile.io.parquet.pages import DICTIONARY, IRREGULAR, OUTPUT, PAGE, PLAIN, STRAY_INDEX, TABLE, Pages, rle

PAGE_RECORD_BYTES = PAGE.itemsize
_BLOCK_ROWS = 2048
"""How many rows are expanded at a time, so that spreading them among their nulls stays in the cache."""
_GROUP = 8
"""How many bytes are written as one word."""
_EVERY_BYTE = 0x0101010101010101


def expand_rows(pages: Pages, outputs: tuple[int, int], rows: range) -> int:
    """Write those of `rows` that the pages have to the outputs. Returns 0 or a fault.

    A null gets the item 0, and is marked as 0 among the valid flags, which the caller has set to 1. A page's
    cursors only move forward, so `rows` must follow those of earlier calls for the same chunks.
    """
    return int(_expanding()(*pages, *outputs, rows.start, rows.stop))


@jit.subroutine
def table_of(page: Any) -> Any:
    return view(page.table, 1, TABLE)[0]


@jit.subroutine
def copy_of(page_at: int, spare_at: int) -> Any:
    """A page with cursors of its own."""
    size = PAGE_RECORD_BYTES
    move(view(spare_at, size, np.uint8), view(page_at, size, np.uint8))
    return view(spare_at, 1, PAGE)[0]


@jit.subroutine
def seek(data: Any, page: Any, row: int) -> bool:
    """Move a page's cursors to one of its rows."""
    passed = row - page.row - page.done
    if passed < 0:
        return False
    page.done += passed
    if page.present < page.rows:
        passed = rle.skip_levels(data, page.levels, passed)
    page.entry += passed
    return bool(passed >= 0 and (page.kind == PLAIN or rle.skip(data, page.indices, passed)))


@jit.subroutine
def _unpack_bytes(data: Any, bit: int, width: int, table: Any, out: Any) -> int:
    """Look up packed indices, eight at a time, where items are bytes. Returns how many, or a fault."""
    # Unsigned places spare Numba's test for negative ones.
    row, items, mask = 0, np.uint64(len(table)), (1 << width) - 1
    while _GROUP * width <= rle.WORD_BITS and row + _GROUP <= len(out):
        word = word_at(data, bit >> 3) >> (bit & 7)
        for place in range(_GROUP):
            index = np.uint64(word & mask)
            if index >= items:
                return STRAY_INDEX
            out[np.uint64(row + place)] = table[index]
            word >>= width
        row, bit = row + _GROUP, bit + _GROUP * width
    while 2 * width <= rle.WORD_BITS and row + _GROUP <= len(out):
        for place in range(0, _GROUP, 2):
            word = word_at(data, bit >> 3) >> (bit & 7)
            index, second = np.uint64(word & mask), np.uint64(word >> width & mask)
            if index >= items or second >= items:
                return STRAY_INDEX
            out[np.uint64(row + place)], out[np.uint64(row + place + 1)] = table[index], table[second]
            bit += 2 * width
        row += _GROUP
    return row


@jit.subroutine
def _present_rows(data: Any, page: Any, out_at: int, rows: int, size: int) -> int:
    """Write a page's next `rows` that are not null. Returns 0 or a fault."""
    table = table_of(page)
    table_at, items = table.out_address, table.entries
    if page.kind == PLAIN:
        move(view(out_at, rows * size, np.uint8), view(table_at, items * size, np.uint8)[page.entry * size :])
        page.entry += rows
        return 0 if page.entry <= items else IRREGULAR
    indices, done, out = page.indices, 0, view(out_at, rows, np.uint8)
    while done < rows:
        if indices.left == 0 and not rle.next_run(data, indices):
            return IRREGULAR
        count, bit, width = least(indices.left, rows - done), indices.bit, indices.width
        if bit >= 0:
            quick = (
                _unpack_bytes(data, bit, width, view(table_at, items, np.uint8), out[done : done + count])
                if size == 1
                else 0
            )
            if quick < 0:
                return STRAY_INDEX
            for row in range(quick, count):
                index = rle.bits_at(data, bit + row * width, width)
                if index >= items:
                    return STRAY_INDEX
                set_item(
                    out_at, rows, size, np.uint64(done + row), item_at(table_at, items, size, np.uint64(index))
                )
        elif indices.repeated < items:
            item = item_at(table_at, items, size, np.uint64(indices.repeated))
            _fill(out_at, rows, size, done, count, item)
        else:
            return STRAY_INDEX
        rle.advance(indices, count)
        done += count
    return 0


@jit.subroutine
def _fill(out_at: int, rows: int, size: int, first: int, count: int, item: Any) -> None:
    """Repeat an item in `count` of some rows. The rows after them may be overwritten too."""
    word = item * np.uint64(
        _EVERY_BYTE if size == 1 else 0x0001000100010001 if size == 2 else 0x100000001 if size == 4 else 1
    )
    whole_words = (rows - first) * size >> 3
    words = least((count * size + 7) >> 3, whole_words)
    out = view(out_at + first * size, whole_words, np.uint64)
    for place in range(np.uint64(words)):
        out[place] = word
    for row in range(8 * words // size if 8 * words < count * size else count, count):
        set_item(out_at, rows, size, np.uint64(first + row), item)


@jit.subroutine
def _spread(data: Any, bit: int, present: int, out_at: int, rows: int, size: int) -> None:
    """Move the first `present` items to the rows whose packed level is 1, and zero the others."""
    for row in range(rows - 1, -1, -1):
        level = (data[np.uint64((bit + row) >> 3)] >> ((bit + row) & 7)) & 1
        present -= level
        set_item(
            out_at, rows, size, np.uint64(row), item_at(out_at, rows, size, np.uint64(present)) * np.uint64(level)
        )


@jit.subroutine
def _rows(data: Any, page: Any, out_at: int, rows: int, size: int, valid: Any) -> int:
    """Write a page's next `rows`, and mark the nulls in `valid` unless that is empty."""
    levels, done = page.levels, 0
    while done < rows:
        count, bit = rows - done, -1
        present = count
        if page.present < page.rows:
            if levels.left == 0 and not rle.next_run(data, levels):
                return IRREGULAR
            count, bit = least(least(count, levels.left), _BLOCK_ROWS), levels.bit
            present = rle.skip_levels(data, levels, count)
        part_at, flags = out_at + done * size, valid[done : done + count]
        fault = IRREGULAR if present < 0 else _present_rows(data, page, part_at, present, size)
        if fault:
            return fault
        if present == 0:
            _fill(out_at, rows, size, done, count, np.uint64(0))
            for row in range(len(flags)):
                flags[row] = 0
        elif present < count:
            _spread(data, bit, present, part_at, count, size)
            for row in range(len(flags)):
                flags[row] = (data[np.uint64((bit + row) >> 3)] >> ((bit + row) & 7)) & 1
        done += count
    page.done += rows
    return 0


@jit.kernel
def _expanding() -> Loop:
    def expand(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        outputs_at: int,
        num_outputs: int,
        start: int,
        stop: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        outputs = view(outputs_at, num_outputs, OUTPUT)
        for number in range(num_pages):
            page = pages[number]
            output = outputs[page.column]
            first, last = start if start > page.row else page.row, least(stop, page.row + page.rows)
            if page.kind == DICTIONARY or first >= last:
                continue
            size, rows = output.item_bytes, last - first
            valid = view(output.valid_address + first - start, rows if output.valid_address else 0, np.uint8)
            out_at = output.address + (first - start) * size
            if not seek(data, page, first):
                return IRREGULAR
            fault: int = _rows(data, page, out_at, rows, size, valid)
            if fault:
                return fault
        return 0

    return expand
