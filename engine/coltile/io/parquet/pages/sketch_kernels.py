"""Tally the rows of Parquet pages from their entries, and offer a few of the rows to the fitting samples.

The rows between those are not unpacked. Both loops move a page's cursors up to the first of `rows` and go on with a
copy, so the rows can be read again.
"""

from typing import Any, NamedTuple

import numpy as np

from coltile.binning.fitting.kernels import find_unusual, take_in, take_offer
from coltile.binning.fitting.samplers import SAMPLE
from coltile.binning.fitting.tallies import COUNTED, EACH, PIECE, TALLY
from coltile.devices import jit
from coltile.devices.intrinsics import WORD_BYTES, item_at, on_stack, set_item, view
from coltile.devices.jit import Loop, least
from coltile.io.parquet.pages import DICTIONARY, IRREGULAR, PAGE, PLAIN, STRAY_INDEX, Pages, rle
from coltile.io.parquet.pages.rows import PAGE_RECORD_BYTES, copy_of, seek, table_of

_PIECE_BYTES = PIECE.itemsize
_BLOCK_BYTES = rle.BLOCK_BYTES
_FEW = 3
"""Two zeros and a NaN."""
_FEW_BYTES = _FEW * WORD_BYTES


def tally_pages(pages: Pages, tallies: tuple[int, int], counts: tuple[int, int], rows: range) -> int:
    """Add those of `rows` that the pages have to the tallies of their columns. `counts` is uint32 scratch space.

    Strings are the caller's to collect. Returns how many tables of them that are not settled have got `rows`, or a
    fault. The notes of such a dictionary then count the rows of each entry.
    """
    return int(_tallying()(*pages, *tallies, *counts, rows.start, rows.stop))


@jit.subroutine
def _count_indices(data: Any, indices: Any, rows: int, entries: int, counts: Any, chosen: Any) -> int:
    """Add to the counts of the `chosen` entries, or else of all. Returns 0 or a fault."""
    block = view(on_stack(_BLOCK_BYTES), rle.BLOCK_NUMBERS, np.uint32)
    while rows > 0:
        if indices.left == 0 and not rle.next_run(data, indices):
            return IRREGULAR
        count = least(rows, indices.left)
        if indices.bit >= 0:
            numbers, weight = block[: least(count, rle.BLOCK_NUMBERS)], 1
            greatest, count = np.int64(rle.unpack(data, indices.bit, indices.width, numbers)), len(numbers)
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
        rle.advance(indices, count)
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
        present = rle.skip_levels(data, page.levels, rows)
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
        open_strings = number = 0
        while number < num_pages:
            page = pages[number]
            if page.kind == DICTIONARY or page.row >= stop or page.row + page.rows <= start:
                number += 1
                continue
            table_at, table, tally, chosen = page.table, table_of(page), tallies[page.column], few[:0]
            counts_at, length = (
                (table.out_address, table.entries) if table.is_text else (scratch_at, scratch_counts)
            )
            if table.is_text:
                table.settled |= tally.found > tally.limit
            elif _is_open_dictionary(table) and tally.found > tally.limit:
                # The distinct values are too many to matter, so only the rows of zeros and NaNs do.
                unusual = find_unusual(table.address, table.entries, tally, few)
                table.settled, chosen = unusual == 0, few[: unusual if unusual > 0 else 0]
            elif _is_open_dictionary(table):
                table.settled = _take_numbers(table, tally, counts_at, chosen, np.bool_(True))
            counts, table.rows = view(counts_at, length, np.uint32)[: len(chosen) or table.entries], 0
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
                open_strings += table.settled == 0 and table.rows > 0
            elif table.rows:
                _take_numbers(table, tally, counts_at, chosen, np.bool_(False))
        return open_strings

    return tally_tables


SCRATCH_ROW_BYTES = WORD_BYTES + 4
_NULL = -1
_HASHES = 1 << 32


class Draw(NamedTuple):
    """All rows of a batch whose hashes are at most `reach`."""

    start: int
    """The batch's rows among the pages'."""
    stop: int
    reach: int
    rows: int
    places_at: int
    """Their rising int64 places in the batch."""
    hashes_at: int
    scratch_at: int


class Outlook(NamedTuple):
    """What a sample's threshold follows from, beside its tally."""

    sample_rows: int
    total_rows: int
    seen_rows: int
    """The whole table is taken to have at least `total_rows` ordinary rows for that many in a tally."""


def sample_pages(
    pages: Pages, first_page: int, samples_at: int, tallies: tuple[int, int], outlook: Outlook, draw: Draw
) -> tuple[int, int]:
    """Lower the thresholds as `sample.thresholds` would, and offer the rows from `first_page` on.

    Returns 0 or a fault, and -1. Or it stops at a sample that is full, or whose threshold is beyond the draw's
    reach, and returns the page to go on from and that sample's column.
    """
    stop: tuple[int, int] = _sampling()(*pages, first_page, samples_at, *tallies, *outlook, *draw)
    return stop


@jit.subroutine
def _lower(sample: Any, counted: int, sample_rows: int, total_rows: int, seen_rows: int) -> None:
    foreseen: Any = np.int64(counted * (total_rows / seen_rows))
    rows = foreseen if foreseen > counted else counted
    threshold = sample_rows / (rows if rows else 1) * _HASHES
    if threshold < sample.threshold:
        sample.threshold = np.int64(threshold)


@jit.subroutine
def _first_from(places: Any, place: int) -> int:
    """Where the first of some rising places is that is at least `place`."""
    low, high = 0, len(places)
    while low < high:
        middle = (low + high) >> 1
        if places[middle] < place:
            low = middle + 1
        else:
            high = middle
    return low


@jit.subroutine
def _pass_nulls(data: Any, levels: Any, picks: Any) -> bool:
    """Turn rising distances from the cursor in rows into distances in values, or `_NULL`."""
    row, stop, present = 0, levels.left, 0
    bit, repeated = levels.bit, levels.repeated
    for place in range(len(picks)):
        wanted = picks[place]
        while wanted >= stop:
            present += rle.ones_in(data, bit, stop - row) if bit >= 0 else (stop - row) * repeated
            if not rle.next_run(data, levels):
                return False
            row, stop, bit, repeated = stop, stop + levels.left, levels.bit, levels.repeated
        if bit >= 0:
            present += rle.ones_in(data, bit, wanted - row)
            bit += wanted - row
            level = rle.bits_at(data, bit, np.int64(1))
        else:
            present, level = present + (wanted - row) * repeated, repeated
        row, picks[place] = wanted, present if level else _NULL
    return True


@jit.subroutine
def _read_indices(data: Any, indices: Any, picks: Any) -> bool:
    """Turn rising distances from the cursor into the indices that are there."""
    start, stop = 0, indices.left
    bit, repeated, width = indices.bit, indices.repeated, indices.width
    for place in range(len(picks)):
        wanted = picks[place]
        while wanted >= stop:
            if not rle.next_run(data, indices):
                return False
            start, stop, bit, repeated = stop, stop + indices.left, indices.bit, indices.repeated
        if wanted != _NULL:
            picks[place] = rle.bits_at(data, bit + (wanted - start) * width, width) if bit >= 0 else repeated
    return True


@jit.subroutine
def _look_up(picks: Any, table_at: int, items: int, out_at: int, size: int) -> bool:
    """A null gets the item 0. `out_at` may be where the picks are."""
    for place in range(np.uint64(len(picks))):
        entry = picks[place]
        if entry >= items:
            return False
        item = np.uint64(0) if entry == _NULL else item_at(table_at, items, size, np.uint64(entry))
        set_item(out_at, len(picks), size, place, item)
    return True


@jit.subroutine
def _fetch(data: Any, page: Any, picks: Any, out_at: int, size: int) -> int:
    """Write the items of the rows at some rising distances from a page's cursors. Returns 0 or a fault."""
    if page.present < page.rows and not _pass_nulls(data, page.levels, picks):
        return IRREGULAR
    if page.kind != PLAIN and not _read_indices(data, page.indices, picks):
        return IRREGULAR
    table, passed = table_of(page), page.entry if page.kind == PLAIN else 0
    is_sound = _look_up(picks, table.out_address + passed * size, table.entries - passed, out_at, size)
    return 0 if is_sound else STRAY_INDEX


@jit.kernel
def _sampling() -> Loop:
    def offer_pages(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        first_page: int,
        samples_at: int,
        tallies_at: int,
        num_columns: int,
        sample_rows: int,
        total_rows: int,
        seen_rows: int,
        start: int,
        stop: int,
        reach: int,
        num_drawn: int,
        places_at: int,
        hashes_at: int,
        scratch_at: int,
    ) -> tuple[int, int]:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        samples, tallies = view(samples_at, num_columns, SAMPLE), view(tallies_at, num_columns, TALLY)
        places, hashes = view(places_at, num_drawn, np.int64), view(hashes_at, num_drawn, np.uint32)
        picks = view(scratch_at, num_drawn, np.int64)
        picked_hashes = view(scratch_at + num_drawn * WORD_BYTES, num_drawn, np.uint32)
        spare_at = on_stack(PAGE_RECORD_BYTES)
        for number in range(first_page, num_pages):
            page = pages[number]
            sample = samples[page.column]
            if sample.is_paused or page.kind == DICTIONARY or page.row >= stop or page.row + page.rows <= start:
                continue
            _lower(sample, tallies[page.column].ordinary, sample_rows, total_rows, seen_rows)
            threshold = sample.threshold
            if threshold > reach:
                return number, page.column

            first, count = start if start > page.row else page.row, np.uint64(0)
            low, high = _first_from(places, page.row - start), _first_from(places, page.row + page.rows - start)
            for place in range(np.uint64(low), np.uint64(high)):
                picks[count], picked_hashes[count] = places[place] + start - first, hashes[place]
                count += np.uint64(hashes[place] <= threshold)
            if not seek(data, page, first):
                return IRREGULAR, -1
            copy = copy_of(pages_at + number * PAGE_RECORD_BYTES, spare_at)
            fault = _fetch(data, copy, picks[:count], scratch_at, sample.item_bytes)
            if fault:
                return fault, -1
            if not take_offer(sample, scratch_at, np.int64(0), picked_hashes[:count]):
                return number, page.column
        return 0, -1

    return offer_pages
