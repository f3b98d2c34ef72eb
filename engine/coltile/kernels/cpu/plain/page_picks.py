"""What a fit needs of Parquet pages: how often their entries are used, and a few rows.

Both loops move a page's cursors up to the first of `rows` and go on with a copy, so they can be run repeatedly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address, least
from coltile.kernels.cpu.plain import hybrid
from coltile.kernels.cpu.plain.buffers import item_at, move, set_item, view
from coltile.kernels.cpu.plain.page_rows import seek
from coltile.kernels.cpu.plain.page_table import (
    DICTIONARY,
    IRREGULAR,
    LOOKUP,
    OUTPUT,
    PAGE,
    PLAIN,
    STRAY_INDEX,
    USAGE,
)

_NULL = -1
_PAGE_BYTES = PAGE.itemsize
_PAGE_WORDS = _PAGE_BYTES // 8


def count_usage(data: NDArray[np.uint8], pages: NDArray[Any], usages: NDArray[Any], rows: range) -> int:
    """Add those of `rows` that the pages have to the `USAGE` of their tables. Returns 0 or a fault."""
    spare = np.empty(_PAGE_WORDS, np.int64)
    tables = address(data), len(data), address(pages), len(pages), address(usages), len(usages)
    return int(_counting()(*tables, address(spare), rows.start, rows.stop))


def pick_rows(
    data: NDArray[np.uint8],
    pages: NDArray[Any],
    lookups: NDArray[Any],
    outputs: NDArray[Any],
    rows: range,
    places: NDArray[np.int64],
) -> int:
    """Like `expand_rows`, for some rising places among `rows`. The rows between them are not unpacked."""
    spare = np.empty(_PAGE_WORDS + len(places), np.int64)
    tables = address(pages), len(pages), address(lookups), len(lookups), address(outputs), len(outputs)
    wanted = rows.start, address(places), len(places)
    return int(_picking()(address(data), len(data), *tables, address(spare), *wanted))


@jit.subroutine
def _copy(pages_at: int, number: int, spare_at: int) -> Any:
    move(view(spare_at, _PAGE_BYTES, np.uint8), view(pages_at + number * _PAGE_BYTES, _PAGE_BYTES, np.uint8))
    return view(spare_at, 1, PAGE)[0]


@jit.subroutine
def _count_indices(data: Any, indices: Any, rows: int, counts: Any) -> int:
    entries = np.uint64(len(counts))
    while rows > 0:
        if indices.left == 0 and not hybrid.next_run(data, indices):
            return IRREGULAR
        count, bit, width = least(rows, indices.left), indices.bit, indices.width
        if bit >= 0:
            for place in range(count):
                index = np.uint64(hybrid.bits_at(data, bit + place * width, width))
                if index >= entries:
                    return STRAY_INDEX
                counts[index] += 1
        elif indices.repeated < len(counts):
            counts[indices.repeated] += count
        else:
            return STRAY_INDEX
        hybrid.advance(indices, count)
        rows -= count
    return 0


@jit.kernel
def _counting() -> Loop:
    def count(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        usages_at: int,
        num_usages: int,
        spare_at: int,
        start: int,
        stop: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        usages = view(usages_at, num_usages, USAGE)
        for number in range(num_pages):
            page = pages[number]
            first, last = start if start > page.row else page.row, least(stop, page.row + page.rows)
            if page.kind == DICTIONARY or first >= last:
                continue
            if not seek(data, page, first):
                return IRREGULAR
            page, usage, present = _copy(pages_at, number, spare_at), usages[page.table], last - first
            if present == page.rows:
                present = page.present
            elif page.present < page.rows:
                present = hybrid.skip_levels(data, page.levels, present)
            if usage.rows == 0:
                usage.first = page.entry
            usage.rows += present
            if page.kind != PLAIN and usage.counts_address:
                counts = view(usage.counts_address, usage.entries, np.uint32)
                fault: int = _count_indices(data, page.indices, present, counts)
                if fault:
                    return fault
        return 0

    return count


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
    for place in range(np.uint64(len(picks))):
        entry = picks[place]
        if entry >= items:
            return False
        item = np.uint64(0) if entry == _NULL else item_at(table_at, items, size, np.uint64(entry))
        set_item(out_at, len(picks), size, place, item)
    return True


@jit.kernel
def _picking() -> Loop:
    def pick(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        lookups_at: int,
        num_lookups: int,
        outputs_at: int,
        num_outputs: int,
        spare_at: int,
        start: int,
        places_at: int,
        num_places: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        lookups, outputs = view(lookups_at, num_lookups, LOOKUP), view(outputs_at, num_outputs, OUTPUT)
        places = view(places_at, num_places, np.int64)
        for number in range(num_pages):
            page = pages[number]
            output = outputs[page.chunk]
            if page.kind == DICTIONARY or not output.address:
                continue
            low, high = _first_from(places, page.row - start), _first_from(places, page.row + page.rows - start)
            if low == high:
                continue
            first = start if start > page.row else page.row
            if not seek(data, page, first):
                return IRREGULAR
            page, wanted = _copy(pages_at, number, spare_at), places[low:high]
            picks = view(spare_at + _PAGE_BYTES, high - low, np.int64)
            for place in range(len(picks)):
                picks[place] = wanted[place] + start - first
            if page.present < page.rows and not _pass_nulls(data, page.levels, picks):
                return IRREGULAR
            if page.kind != PLAIN and not _read_indices(data, page.indices, picks):
                return IRREGULAR

            lookup, size = lookups[page.table], output.item_bytes
            passed = page.entry if page.kind == PLAIN else 0
            if not _look_up(
                picks, lookup.address + passed * size, lookup.items - passed, output.address + low * size, size
            ):
                return STRAY_INDEX
            if output.valid_address:
                valid = view(output.valid_address + low, len(picks), np.uint8)
                for place in range(len(picks)):
                    valid[place] = picks[place] != _NULL
        return 0

    return pick
