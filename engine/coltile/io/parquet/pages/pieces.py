"""Cut Parquet pages into pieces that a GPU expands side by side, and gather the bytes that those need.

Only the headers of runs are read here, with the checks of `rows`. The numbers in them stay packed.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, move, record, view
from coltile.devices.jit import Loop, address, least
from coltile.io.parquet.pages.records import DICTIONARY, IRREGULAR, PAGE, PLAIN, RLE_CURSOR, Pages
from coltile.io.parquet.pages.rows import seek, table_of

PIECE = record(
    "chunk",
    "row",  # Among the rows that were asked for.
    "rows",
    "present",
    "is_plain",
    "items_at",  # Of a plain piece its own, and else the dictionary.
    "items",
    "item_bytes",
    # These are for the caller to set. Places above count from `base`.
    "base",
    "out_at",
    "valid_at",
    levels=RLE_CURSOR,
    indices=RLE_CURSOR,
)
"""Some rows of a page. `Piece` in pages.cu is its twin."""

SPARE_BYTES = 4 * WORD_BYTES
"""What a piece can take beyond its share of a page: bytes that it shares with a neighbour, and alignment."""

TARGET = record("item_bytes", "dictionary_at")
"""For each chunk. The place is `NOWHERE` until a piece needs the dictionary."""
NOWHERE = -1

_PROGRESS = record("pieces", "size")


class Packing:
    """The pieces of some rows of some chunks, and their bytes, gathered from one buffer after another."""

    def __init__(self, item_bytes: list[int], most_pieces: int, most_bytes: int, piece_rows: int) -> None:
        self._targets = np.array([(size, NOWHERE) for size in item_bytes], TARGET)
        self._pieces = np.zeros(most_pieces, PIECE)
        self._packed = np.empty(most_bytes + SPARE_BYTES * (most_pieces + len(item_bytes)), np.uint8)
        self._progress, self._piece_rows = np.zeros(1, _PROGRESS), piece_rows

    def add(self, pages: Pages, rows: range) -> bool:
        """Like `expand_rows`, it moves the pages' cursors forward, and is False for irregular pages."""
        given = self._targets, self._pieces, self._packed
        arrays = [number for array in given for number in (address(array), len(array))]
        return bool(
            _cutting()(*pages, *arrays, address(self._progress), rows.start, rows.stop, self._piece_rows) == 0
        )

    def finish(self) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """The pieces, and their bytes with a word of slack."""
        pieces, size = self._progress[0].tolist()
        return self._pieces[:pieces], self._packed[: size + WORD_BYTES]


@jit.subroutine
def _append(packed: Any, progress: Any, source: Any) -> int:
    """Returns the place of the copy, which is aligned."""
    at = progress.size
    move(packed[at:], source)
    progress.size = at + len(source) + -len(source) % WORD_BYTES
    return int(at)


@jit.subroutine
def _note(start: Any, cursor: Any) -> None:
    start.at, start.width, start.left, start.repeated = cursor.at, cursor.width, cursor.left, cursor.repeated
    start.bit = cursor.bit if cursor.left else -1


@jit.subroutine
def _take_runs(data: Any, start: Any, cursor: Any, packed: Any, progress: Any) -> None:
    """Copy the bytes between two places of a cursor, and make `start` point into the copy."""
    low = start.bit >> 3 if start.bit >= 0 else start.at
    high = (cursor.bit + 7) >> 3 if cursor.bit >= 0 else cursor.at
    shift = _append(packed, progress, data[low:high]) - low
    start.at, start.end = start.at + shift, high + shift
    if start.bit >= 0:
        start.bit += 8 * shift


@jit.subroutine
def _cut(data: Any, page: Any, target: Any, piece: Any, packed: Any, progress: Any) -> bool:
    """Complete a piece of a page's next rows."""
    entry, size = page.entry, target.item_bytes
    _note(piece.levels, page.levels)
    _note(piece.indices, page.indices)
    if not seek(data, page, page.row + page.done + piece.rows):
        return False
    piece.present, piece.is_plain, piece.item_bytes = page.entry - entry, page.kind == PLAIN, size
    if piece.present == 0:
        return True
    if piece.present < piece.rows:
        _take_runs(data, piece.levels, page.levels, packed, progress)
    table = table_of(page)
    items = view(table.out_address, table.entries * size, np.uint8)
    if page.kind == PLAIN:
        piece.items_at, piece.items = (
            _append(packed, progress, items[entry * size : page.entry * size]),
            piece.present,
        )
        return bool(page.entry <= table.entries)
    _take_runs(data, piece.indices, page.indices, packed, progress)
    if target.dictionary_at == NOWHERE:
        target.dictionary_at = _append(packed, progress, items)
    piece.items_at, piece.items = target.dictionary_at, table.entries
    return True


@jit.kernel
def _cutting() -> Loop:
    def cut(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        targets_at: int,
        num_targets: int,
        pieces_at: int,
        capacity: int,
        packed_at: int,
        packed_bytes: int,
        progress_at: int,
        start: int,
        stop: int,
        piece_rows: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        targets = view(targets_at, num_targets, TARGET)
        pieces, packed = view(pieces_at, capacity, PIECE), view(packed_at, packed_bytes, np.uint8)
        progress = view(progress_at, 1, _PROGRESS)[0]
        for number in range(num_pages):
            page = pages[number]
            row, last = start if start > page.row else page.row, least(stop, page.row + page.rows)
            if page.kind == DICTIONARY or row >= last:
                continue
            if not seek(data, page, row):
                return IRREGULAR
            while row < last:
                if progress.pieces == capacity:
                    return IRREGULAR
                piece = pieces[progress.pieces]
                piece.chunk, piece.row, piece.rows = page.chunk, row - start, least(piece_rows, last - row)
                is_sound = _cut(data, page, targets[page.chunk], piece, packed, progress)
                if not is_sound or progress.size + WORD_BYTES > len(packed):
                    return IRREGULAR
                progress.pieces += 1
                row += piece.rows
        return 0

    return cut
