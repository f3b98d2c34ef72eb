"""Copy rows that come in no order, where the cost is cache misses.

One-byte columns have two ways to take fewer. Short ones are woven together, four to an item, so that a miss
serves them all. Long ones are fetched in roughly sorted order and then shuffled back inside the cache.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.subrow.fetch import fetch
from coltile.devices import jit
from coltile.devices.jit import Loop, address, least, pointer

# These two hold the scratch space to about 4 MiB.
_CHUNK_ROWS = 1 << 19
_MAX_WOVEN_ROWS = 1 << 20

_WOVEN_COLUMNS = 4
_WOVEN_CHUNK_ROWS = 1 << 11
_BUCKET_BITS = 12
_CACHE_BYTES = 1 << 20
# Both ways read whole columns, so they pay only up to this many source rows for each row taken.
_MAX_WOVEN_SPREAD = 4
_MAX_STAGED_SPREAD = 32
# Narrowing or sorting the rows must be shared by enough columns.
_MIN_NARROW_COLUMNS = 4
_MIN_STAGED_COLUMNS = 8


def fetch_scattered(pairs: NDArray[np.int64], item: Any, rows: NDArray[np.int64], source_rows: int) -> None:
    """Between pairs of (source, out) addresses, copy `rows`."""
    if item is np.uint8 and source_rows <= min(_MAX_WOVEN_ROWS, _MAX_WOVEN_SPREAD * len(rows)):
        woven = len(pairs) - len(pairs) % _WOVEN_COLUMNS
        if woven:
            _fetch_woven(pairs[:woven], rows, source_rows)
            pairs = pairs[woven:]
    if len(pairs) < _MIN_NARROW_COLUMNS or source_rows > 2**32:
        fetch(pairs, item, rows, 0)
        return
    # Every column reads the row numbers again, and at half the size they push less of it out of the cache.
    chunks = -(-len(rows) // _CHUNK_ROWS)
    narrow = np.empty(-(-len(rows) // chunks), np.uint32)
    staged = item is np.uint8 and len(pairs) >= _MIN_STAGED_COLUMNS
    staged = staged and _MAX_WOVEN_ROWS < source_rows <= _MAX_STAGED_SPREAD * len(narrow)
    source_bytes = source_rows * np.dtype(item).itemsize
    preload = source_bytes <= min(_CACHE_BYTES, 64 * len(narrow))
    for start in range(0, len(rows), len(narrow)):
        chunk = rows[start : start + len(narrow)]
        if staged:
            _fetch_staged(pairs, chunk, narrow[: len(chunk)], start, source_rows)
        else:
            narrow[: len(chunk)] = chunk
            fetch(pairs, item, narrow[: len(chunk)], start, preload_bytes=source_bytes if preload else 0)


def _fetch_woven(pairs: NDArray[np.int64], rows: NDArray[np.int64], source_rows: int) -> None:
    woven, taken = np.empty(source_rows, np.uint32), np.empty(_WOVEN_CHUNK_ROWS, np.uint32)
    _woven_kernel()(
        address(pairs), len(pairs), source_rows, address(rows), len(rows), address(woven), address(taken)
    )


@jit.kernel
def _woven_kernel() -> Loop:
    def fetch_woven(
        pairs_at: int, columns: int, source_rows: int, rows_at: int, count: int, woven_at: int, taken_at: int
    ) -> None:
        pairs, woven, taken = (
            pointer(pairs_at, np.int64),
            pointer(woven_at, np.uint32),
            pointer(taken_at, np.uint32),
        )
        for left in range(0, 2 * columns, 2 * _WOVEN_COLUMNS):
            a, b = pointer(pairs[left], np.uint8), pointer(pairs[left + 2], np.uint8)
            c, d = pointer(pairs[left + 4], np.uint8), pointer(pairs[left + 6], np.uint8)
            for row in range(source_rows):
                woven[row] = a[row] | b[row] << 8 | c[row] << 16 | d[row] << 24
            for start in range(0, count, _WOVEN_CHUNK_ROWS):
                rows, length = pointer(rows_at + 8 * start, np.int64), least(_WOVEN_CHUNK_ROWS, count - start)
                for index in range(length):
                    taken[index] = woven[rows[index]]
                for lane in range(_WOVEN_COLUMNS):
                    out = pointer(pairs[left + 2 * lane + 1] + start, np.uint8)
                    for index in range(length):
                        out[index] = taken[index] >> 8 * lane

    return fetch_woven


def _fetch_staged(
    pairs: NDArray[np.int64],
    rows: NDArray[np.int64],
    bucketed: NDArray[np.uint32],
    start: int,
    source_rows: int,
) -> None:
    places, stage = np.empty(len(rows), np.uint32), np.empty(len(rows), np.uint8)
    counts = np.zeros((source_rows >> _BUCKET_BITS) + 1, np.uint32)
    _bucket_kernel()(address(rows), len(rows), address(counts), len(counts), address(bucketed), address(places))
    for source, out in pairs:
        fetch(
            np.array([[source, address(stage)]], np.int64),
            np.uint8,
            bucketed,
            0,
            ahead_rows=4 << _BUCKET_BITS,
        )
        fetch(np.array([[address(stage), out]], np.int64), np.uint8, places, start)


@jit.kernel
def _bucket_kernel() -> Loop:
    def bucket(rows_at: int, count: int, counts_at: int, buckets: int, bucketed_at: int, places_at: int) -> None:
        """A counting sort by the rows' high bits, which also notes where each row went."""
        rows, counts = pointer(rows_at, np.int64), pointer(counts_at, np.uint32)
        bucketed, places = pointer(bucketed_at, np.uint32), pointer(places_at, np.uint32)
        for index in range(count):
            counts[rows[index] >> _BUCKET_BITS] += 1
        total = 0
        for index in range(buckets):
            counts[index], total = total, total + counts[index]
        for index in range(count):
            row = rows[index]
            place = places[index] = counts[row >> _BUCKET_BITS]
            counts[row >> _BUCKET_BITS] = place + 1
            bucketed[place] = row

    return bucket
