"""Copy chosen rows of many columns.

Rows that strictly increase, as a sample's or a filter's do, become a bitmap, and each column is squeezed
through it a vector at a time. Any other rows are fetched one by one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import (
    AHEAD_BYTES,
    BIT,
    INT64,
    Emitter,
    Kernel,
    Value,
    address,
    ir,
    pointer,
    prefetch,
    types,
)


def _compress_bytes() -> int:
    """How many bytes one instruction can squeeze, or 0."""
    if "avx512vbmi2" in jit.FEATURES:
        return 64
    # AMD runs pext in microcode before Zen 3, far slower than the plain loop.
    if "bmi2" in jit.FEATURES and jit.CPU_NAME not in ("bdver4", "znver1", "znver2"):
        return 8
    return 0


COMPRESS_BYTES = _compress_bytes()

_WORD_ROWS = 64
# Making the bitmap costs about as much as fetching two columns.
_MIN_BITMAP_COLUMNS = 3
# A squeeze beats single fetches when it keeps this many items on average.
_MIN_KEPT = 2


def gather(sources: Sequence[NDArray[Any]], rows: NDArray[np.int64], outs: Sequence[NDArray[Any]]) -> None:
    if len(rows) == 0:
        return
    by_size: dict[int, list[int]] = {}
    for source, out in zip(sources, outs, strict=True):
        by_size.setdefault(source.itemsize, []).extend((address(source), address(out)))
    tables = {size: np.array(places, np.int64) for size, places in by_size.items()}

    first, span = int(rows[0]), int(rows[-1]) - int(rows[0]) + 1
    dense = [size for size in tables if COMPRESS_BYTES // size * len(rows) >= _MIN_KEPT * span]
    bitmap = None
    if (
        span >= len(rows) > _WORD_ROWS
        and sum(len(tables[size]) // 2 for size in dense) >= _MIN_BITMAP_COLUMNS
    ):
        bitmap = np.zeros(span // _WORD_ROWS + 1, np.uint64)
        if not _mark_kernel()(address(rows), len(rows), address(bitmap)):
            bitmap = None

    for size, table in tables.items():
        item, columns, done = jit.UNSIGNED[size], len(table) // 2, 0
        if bitmap is not None and size in dense:
            # A squeeze reads and writes whole vectors. Stopping this far from the end keeps both in bounds.
            words = (int(rows[-_WORD_ROWS]) - first) // _WORD_ROWS
            done = _squeeze_kernel(item)(address(table), columns, first, address(bitmap), words)
        _fetch_kernel(item)(address(table), columns, address(rows), done, len(rows))


@jit.kernel
def _mark_kernel() -> Kernel:
    def mark(rows_at: int, count: int, bitmap_at: int) -> bool:
        """Set a bit for each row, counted from the first. False if the rows do not strictly increase."""
        rows, bitmap = pointer(rows_at, np.int64), pointer(bitmap_at, np.int64)
        first, last = rows[0], rows[count - 1] - rows[0]
        previous, word, index = -1, 0, 0
        while index < count:
            row = rows[index] - first
            if row <= previous or row > last:
                return False
            # The word stays in a register: reading it back would make each row wait for the last one's store.
            word = word & -np.int64((row ^ previous) < _WORD_ROWS) | 1 << (row & 63)
            bitmap[row >> 6] = word
            previous = row
            index += 1
        return True

    return mark


@jit.intrinsic
def _squeeze(_: Any, source: Any, row: Any, word: Any, out: Any, done: Any) -> Any:
    """Append to `out` those of 64 items that `word` marks, and return its new length. Clobbers 64 items."""
    bits = source.dtype.bitwidth
    lanes = 8 * COMPRESS_BYTES // bits

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        source, row, word, out, done = arguments
        emitter, vector = Emitter(builder), ir.VectorType(ir.IntType(bits), lanes)
        for lane in range(0, _WORD_ROWS, lanes):
            marks = builder.trunc(builder.lshr(word, INT64(lane)), ir.IntType(lanes))
            wide = builder.zext(marks, INT64)
            place = builder.add(row, INT64(lane))
            if COMPRESS_BYTES == 8:
                ones = (1 << bits) - 1
                spread = emitter.call("llvm.x86.bmi.pdep.64", INT64, wide, INT64((2**64 - 1) // ones))
                mask = builder.mul(spread, INT64(ones))
                kept = emitter.call("llvm.x86.bmi.pext.64", INT64, emitter.load(INT64, source, place), mask)
            else:
                # Into a register, since compressing straight to memory is microcoded on AMD.
                items, mask = (
                    emitter.load(vector, source, place),
                    builder.bitcast(marks, ir.VectorType(BIT, lanes)),
                )
                kept = emitter.call(
                    f"llvm.x86.avx512.mask.compress.{jit.suffix(vector)}", vector, items, items, mask
                )
            emitter.store(kept, out, done)
            done = builder.add(done, builder.ctpop(wide))
        return done

    return types.int64(source, types.int64, types.int64, out, types.int64), emit


@jit.kernel
def _squeeze_kernel(item: Any) -> Kernel:
    item_bytes = np.dtype(item).itemsize

    def squeeze(table_at: int, columns: int, first: int, bitmap_at: int, words: int) -> int:
        table, bitmap = pointer(table_at, np.int64), pointer(bitmap_at, np.int64)
        done = 0
        for column in range(columns):
            source_at, out_at = table[2 * column] + first * item_bytes, table[2 * column + 1]
            source, out = pointer(source_at, item), pointer(out_at, item)
            done = 0
            for word in range(words):
                prefetch(source_at + word * _WORD_ROWS * item_bytes + AHEAD_BYTES)
                prefetch(out_at + done * item_bytes + AHEAD_BYTES)
                done = _squeeze(source, word * _WORD_ROWS, bitmap[word], out, done)
        return done

    return squeeze


@jit.kernel
def _fetch_kernel(item: Any) -> Kernel:
    def fetch(table_at: int, columns: int, rows_at: int, start: int, stop: int) -> None:
        table, rows = pointer(table_at, np.int64), pointer(rows_at, np.int64)
        for column in range(columns):
            source, out = pointer(table[2 * column], item), pointer(table[2 * column + 1], item)
            for index in range(start, stop):
                out[index] = source[rows[index]]

    return fetch
