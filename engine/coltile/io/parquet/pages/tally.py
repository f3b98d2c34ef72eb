"""Tally the rows of Parquet pages, from their entries and how often each is used.

The loop moves a page's cursors up to the first of `rows` and goes on with a copy, so the rows can be read again.
"""

from typing import Any

import numpy as np

from coltile.binning.fitting.tallies import COUNTED, EACH, PIECE, TALLY
from coltile.binning.fitting.tally_kernels import find_unusual, take_in
from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, item_at, on_stack, set_item, view
from coltile.devices.jit import Loop, least
from coltile.io.parquet.pages import hybrid
from coltile.io.parquet.pages.rows import PAGE_RECORD_BYTES, copy_of, seek, table_of
from coltile.io.parquet.pages.table import DICTIONARY, IRREGULAR, PAGE, STRAY_INDEX, Pages

_PIECE_BYTES = PIECE.itemsize
_BLOCK_BYTES = hybrid.BLOCK_BYTES
_FEW = 3
"""Two zeros and a NaN."""
_FEW_BYTES = _FEW * WORD_BYTES


def tally_pages(pages: Pages, tallies: tuple[int, int], counts: tuple[int, int], rows: range) -> int:
    """Add those of `rows` that the pages have to the tallies of their columns. `counts` is uint32 scratch space.

    Labels are the caller's to collect. Returns how many tables of them that are not settled have got `rows`, or a
    fault. The notes of such a dictionary then count the rows of each entry.
    """
    return int(_tallying()(*pages, *tallies, *counts, rows.start, rows.stop))


@jit.subroutine
def _count_indices(data: Any, indices: Any, rows: int, entries: int, counts: Any, chosen: Any) -> int:
    """Add to the counts of the `chosen` entries, or else of all. Returns 0 or a fault."""
    block = view(on_stack(_BLOCK_BYTES), hybrid.BLOCK_NUMBERS, np.uint32)
    while rows > 0:
        if indices.left == 0 and not hybrid.next_run(data, indices):
            return IRREGULAR
        count = least(rows, indices.left)
        if indices.bit >= 0:
            numbers, weight = block[: least(count, hybrid.BLOCK_NUMBERS)], 1
            greatest, count = np.int64(hybrid.unpack(data, indices.bit, indices.width, numbers)), len(numbers)
        else:
            numbers, weight = block[:1], count
            greatest = numbers[0] = indices.repeated
        if greatest >= entries:
            return STRAY_INDEX
        for place in range(len(chosen)):
            wanted, found = np.uint32(chosen[place]), np.uint32(0)
            for number in range(np.uint64(len(numbers))):
                found = np.uint32(found + (numbers[number] == wanted))
            counts[place] += found * weight
        for number in range(np.uint64(0 if len(chosen) else len(numbers))):
            counts[numbers[number]] += weight
        hybrid.advance(indices, count)
        rows -= count
    return 0


@jit.subroutine
def _count_page(data: Any, page_at: int, rows: int, table: Any, counts: Any, chosen: Any) -> int:
    """Count a page's next rows in its table. Returns 0 or a fault.

    Those of a dictionary that is not settled also go to `counts`: of the `chosen` entries, or else of all.
    """
    page, present = copy_of(page_at, on_stack(PAGE_RECORD_BYTES)), rows
    if rows == page.rows:
        present = page.present
    elif page.present < page.rows:
        present = hybrid.skip_levels(data, page.levels, rows)
    if table.rows == 0:
        table.first = page.entry
    table.rows += present
    if not _is_open_dictionary(table):
        return 0
    return int(_count_indices(data, page.indices, present, table.entries, counts, chosen))


@jit.subroutine
def _is_open_dictionary(table: Any) -> bool:
    return bool(table.is_dictionary != 0 and table.settled == 0)


@jit.subroutine
def _take_numbers(table: Any, tally: Any, counts_at: int, chosen: Any, is_trial: bool) -> bool:
    """`take_in` for all entries on trial, and else for the rows that have been counted."""
    piece, size = view(on_stack(_PIECE_BYTES), 1, PIECE)[0], tally.item_bytes
    piece.address, piece.items, piece.kind = table.address, table.entries, EACH
    if not table.is_dictionary:
        piece.address, piece.items = table.address + table.first * size, table.rows
    elif not is_trial:
        piece.kind, piece.weights_address, piece.rows = COUNTED, counts_at, table.rows
    if len(chosen):
        piece.address, piece.items = on_stack(_FEW_BYTES), len(chosen)
        for place in range(np.uint64(len(chosen))):
            item = item_at(table.address, table.entries, size, np.uint64(chosen[place]))
            set_item(piece.address, len(chosen), size, place, item)
    return bool(take_in(piece, tally, is_trial))


@jit.kernel
def _tallying() -> Loop:
    def tally_tables(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        tallies_at: int,
        num_tallies: int,
        scratch_at: int,
        scratch_counts: int,
        start: int,
        stop: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        tallies, few = view(tallies_at, num_tallies, TALLY), view(on_stack(_FEW_BYTES), _FEW, np.int64)
        open_labels = number = 0
        while number < num_pages:
            page = pages[number]
            if page.kind == DICTIONARY or page.row >= stop or page.row + page.rows <= start:
                number += 1
                continue
            table_at, table, tally, chosen = page.table, table_of(page), tallies[page.column], few[:0]
            counts_at, room = (table.out_address, table.entries) if table.is_text else (scratch_at, scratch_counts)
            if table.is_text:
                table.settled |= tally.found > tally.limit
            elif _is_open_dictionary(table) and tally.found > tally.limit:
                # The distinct values are too many to matter, so only the rows of zeros and NaNs do.
                unusual = find_unusual(table.address, table.entries, tally, few)
                table.settled, chosen = unusual == 0, few[: unusual if unusual > 0 else 0]
            elif _is_open_dictionary(table):
                table.settled = _take_numbers(table, tally, counts_at, chosen, np.bool_(True))
            counts, table.rows = view(counts_at, room, np.uint32)[: len(chosen) or table.entries], 0
            for entry in range(len(counts) if _is_open_dictionary(table) else 0):
                counts[entry] = 0

            while number < num_pages and pages[number].table == table_at and pages[number].row < stop:
                page = pages[number]
                first = start if start > page.row else page.row
                if not seek(data, page, first):
                    return IRREGULAR
                rows = least(stop, page.row + page.rows) - first
                fault: int = _count_page(data, pages_at + number * PAGE_RECORD_BYTES, rows, table, counts, chosen)
                if fault:
                    return fault
                number += 1

            if table.settled or table.is_text:
                tally.ordinary += table.rows
                open_labels += table.settled == 0 and table.rows > 0
            elif table.rows:
                _take_numbers(table, tally, counts_at, chosen, np.bool_(False))
        return open_labels

    return tally_tables
