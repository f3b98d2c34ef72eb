"""Offer a few rows of Parquet pages to the fitting samples. The rows between them are not unpacked.

The loop moves a page's cursors up to the first of `rows` and goes on with a copy, so the rows can be read again.
"""

from typing import Any, NamedTuple

import numpy as np

from coltile.binning.fitting.sample_kernels import take_offer
from coltile.binning.fitting.samplers import SAMPLE
from coltile.binning.fitting.tallies import TALLY
from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, item_at, on_stack, set_item, view
from coltile.devices.jit import Loop
from coltile.io.parquet.pages import hybrid
from coltile.io.parquet.pages.rows import PAGE_RECORD_BYTES, copy_of, seek, table_of
from coltile.io.parquet.pages.table import DICTIONARY, IRREGULAR, PAGE, PLAIN, STRAY_INDEX, Pages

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
    """Lower the thresholds as `ops.sample.thresholds` would, and offer the rows from `first_page` on.

    Returns 0 or a fault, and -1. Or it stops at a sample that has no room, or whose threshold is beyond the draw's
    reach, and returns the page to go on from and that sample's column.
    """
    stop: tuple[int, int] = _sampling()(*pages, first_page, samples_at, *tallies, *outlook, *draw)
    return stop


@jit.subroutine
def _lower(sample: Any, counted: int, sample_rows: int, total_rows: int, seen_rows: int) -> None:
    rows = counted if counted > sample.least_rows else sample.least_rows
    foreseen: Any = np.int64(counted * (total_rows / seen_rows))
    rows = foreseen if foreseen > rows else rows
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
            present += hybrid.ones_in(data, bit, stop - row) if bit >= 0 else (stop - row) * repeated
            if not hybrid.next_run(data, levels):
                return False
            row, stop, bit, repeated = stop, stop + levels.left, levels.bit, levels.repeated
        if bit >= 0:
            present += hybrid.ones_in(data, bit, wanted - row)
            bit += wanted - row
            level = hybrid.bits_at(data, bit, np.int64(1))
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
            if not hybrid.next_run(data, indices):
                return False
            start, stop, bit, repeated = stop, stop + indices.left, indices.bit, indices.repeated
        if wanted != _NULL:
            picks[place] = hybrid.bits_at(data, bit + (wanted - start) * width, width) if bit >= 0 else repeated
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
