"""Copy rows that strictly increase, as a sample's or a filter's do, a vector at a time through a bitmap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Loop, address, ir, least, pointer, types
from coltile.devices.vectors import (
    AHEAD_BYTES,
    BIT,
    BYTE,
    CPU_NAME,
    FEATURES,
    INT64,
    STREAMS,
    Emitter,
    Value,
    suffix,
)


def _compress_bytes() -> int:
    """How many bytes one instruction can squeeze, or 0."""
    if "avx512vbmi2" in FEATURES:
        return 64
    # AMD runs pext in microcode before Zen 3, far slower than the plain loop.
    if "bmi2" in FEATURES and CPU_NAME not in ("bdver4", "znver1", "znver2"):
        return 8
    return 0


COMPRESS_BYTES = _compress_bytes()

_WORD_ROWS = 64
_WINDOW_ROWS = 1 << 13
# One instruction beats single fetches when it keeps this many items on average.
_MIN_KEPT = 2


def pays(rows: NDArray[np.int64], item_bytes: int) -> bool:
    """Whether squeezing would beat fetching, should the rows prove to increase."""
    span = int(rows[-1]) - int(rows[0]) + 1
    return span >= len(rows) > _WORD_ROWS and COMPRESS_BYTES // item_bytes * len(rows) >= _MIN_KEPT * span


def mark(rows: NDArray[np.int64]) -> NDArray[np.uint64] | None:
    """A bit for each source row in ``range(rows[0], rows[-1])``, or None unless rows strictly increase."""
    bitmap = np.zeros((int(rows[-1]) - int(rows[0])) // _WORD_ROWS + 1, np.uint64)
    flags = np.zeros(_WINDOW_ROWS, np.uint8)
    return bitmap if _mark_kernel()(address(rows), len(rows), address(flags), address(bitmap)) else None


def squeeze(pairs: NDArray[np.int64], item: Any, rows: NDArray[np.int64], bitmap: NDArray[np.uint64]) -> int:
    """Copy all but the last few rows between pairs of addresses, and return how many."""
    # Whole vectors are read and written. Stopping this far from the end keeps both in bounds.
    words = (int(rows[-_WORD_ROWS]) - int(rows[0])) // _WORD_ROWS
    done: int = _squeeze_kernel(item)(address(pairs), len(pairs), int(rows[0]), address(bitmap), words)
    return done


@jit.intrinsic
def _take_word(_: Any, flags: Any, start: Any) -> Any:
    """Turn 64 bytes into a bit each, and clear them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        emitter, zeros = Emitter(builder), ir.VectorType(BYTE, _WORD_ROWS)(None)
        marked = builder.icmp_unsigned("!=", emitter.load(zeros.type, *arguments), zeros)
        emitter.store(zeros, *arguments)
        return builder.bitcast(marked, INT64)

    return types.int64(flags, types.int64), emit


@jit.kernel
def _mark_kernel() -> Loop:
    def mark_rows(rows_at: int, count: int, flags_at: int, bitmap_at: int) -> bool:
        # A byte for each row of a window comes first, since storing one is cheaper than merging a bit.
        rows, flags, bitmap = (
            pointer(rows_at, np.int64),
            pointer(flags_at, np.uint8),
            pointer(bitmap_at, np.int64),
        )
        first, last = rows[0], rows[count - 1]
        previous, row, index = first - 1, first, 0
        for start in range(first, last, _WINDOW_ROWS):
            stop = least(start + _WINDOW_ROWS, last)
            # The last row ends this loop at the latest.
            while row < stop:
                if row <= previous:
                    return False
                flags[row - start] = 1
                index += 1
                previous, row = row, rows[index]
            for offset in range(0, stop - start, _WORD_ROWS):
                bitmap[(start - first + offset) >> 6] = _take_word(flags, offset)
        return index == count - 1

    return mark_rows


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
            if lane * bits % 512 == 0:
                emitter.prefetch(builder.gep(source, [place]), AHEAD_BYTES)
                emitter.prefetch(builder.gep(out, [done]), AHEAD_BYTES // 4)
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
                kept = emitter.call(f"llvm.x86.avx512.mask.compress.{suffix(vector)}", vector, items, items, mask)
            emitter.store(kept, out, done)
            done = builder.add(done, builder.ctpop(wide))
        return done

    return types.int64(source, types.int64, types.int64, out, types.int64), emit


@jit.kernel
def _squeeze_kernel(item: Any) -> Loop:
    def squeeze_columns(pairs_at: int, columns: int, first: int, bitmap_at: int, words: int) -> int:
        pairs, bitmap = pointer(pairs_at, np.int64), pointer(bitmap_at, np.int64)
        after = left = 0
        while left < columns:
            after, width = 0, least(STREAMS, columns - left)
            for word in range(words):
                done, marks = after, bitmap[word]
                # A constant count unrolls. Each stream then has its own load, whose stride the CPU can learn.
                for stream in range(STREAMS):
                    if stream < width:
                        pair = 2 * (left + stream)
                        source, out = pointer(pairs[pair], item), pointer(pairs[pair + 1], item)
                        after = _squeeze(source, first + word * _WORD_ROWS, marks, out, done)
            left += width
        return after

    return squeeze_columns
