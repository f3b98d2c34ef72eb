"""Turn columns into codes, a block of rows at a time, and skip the search for rows that need none.

Sorted and heavily tied columns have blocks that lie almost wholly in one bin. When two of a block's values
share a bin, so does all that lies between them, and only the strays outside that range are searched.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address, ir, least, pointer, types
from coltile.kernels.cpu.simd.search import prepare_search, search_scalars, search_vectors
from coltile.kernels.cpu.simd.vectors import (
    AHEAD_BYTES,
    INT64,
    Emitter,
    Value,
    lowest_bit,
)
from coltile.kernels.protocol import BinJob

__all__ = ["bin_columns", "prepare_search"]

_BLOCK_ROWS = 1024
_WORD_ROWS = 64
# A stray costs a few plain searches, so the short cut is dropped once more than one row in this many is one.
_ROWS_PER_STRAY = 4
_MAX_STRAYS = _BLOCK_ROWS // _ROWS_PER_STRAY + 2 * _WORD_ROWS
# A vector search of a tree this shallow already keeps up with memory.
_CHEAP_DEPTH = 5


def bin_columns(jobs: Sequence[BinJob]) -> None:
    scratch = np.empty((3, _MAX_STRAYS), np.int64)
    scratch_at = address(scratch)
    for values, valid, search, zero_as_missing, out in jobs:
        _kernel(values.dtype.type, out.dtype.type, search.vectorised)(
            address(values),
            len(values),
            0 if valid is None else address(valid),
            int(zero_as_missing),
            address(search.table),
            len(search.edges),
            search.depth,
            address(out),
            scratch_at,
        )


@jit.intrinsic
def _outside(_: Any, bits: Any, row: Any, one: Any, other: Any) -> Any:
    """A bit for each of 64 unsigned items from `row` on: whether it lies outside the range of two others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        bits, row, one, other = arguments
        emitter, ascending = Emitter(builder), builder.icmp_unsigned("<", one, other)
        low, high = builder.select(ascending, one, other), builder.select(ascending, other, one)
        for line in range(one.type.width // 8):
            emitter.prefetch(builder.gep(bits, [row]), AHEAD_BYTES + 64 * line)
        items = emitter.load(ir.VectorType(one.type, _WORD_ROWS), bits, row)
        above = builder.sub(items, emitter.splat(low, _WORD_ROWS))
        width = emitter.splat(builder.sub(high, low), _WORD_ROWS)
        return builder.bitcast(builder.icmp_unsigned(">", above, width), INT64)

    return types.int64(bits, types.int64, bits.dtype, bits.dtype), emit


@jit.subroutine
def _sift(bits: Any, rows: int, one: Any, other: Any, strays: Any, places: Any) -> int:
    """Copy out the items that are not between two others, with their rows. Count them: -1 if too many."""
    count, row = 0, 0
    while row < rows:
        word = _outside(bits, row, one, other)
        if word == -1:
            return -1
        while word:
            place = places[count] = row + lowest_bit(word)
            strays[count] = bits[place]
            word &= word - 1
            count += 1
        row += _WORD_ROWS
        if count * _ROWS_PER_STRAY > row + _WORD_ROWS:
            return -1
    return count


@jit.kernel
def _kernel(item: Any, code: Any, vectorised: bool) -> Loop:
    item_bytes, code_bytes = np.dtype(item).itemsize, np.dtype(code).itemsize
    unsigned, sign_bit = jit.UNSIGNED[item_bytes], 8 * item_bytes - 1
    cheap_depth = _CHEAP_DEPTH if vectorised else 0

    def bin_column(
        values_at: int,
        length: int,
        valid_at: int,
        zero_as_missing: int,
        table_at: int,
        edges: int,
        depth: int,
        out_at: int,
        scratch_at: int,
    ) -> None:
        search = search_vectors if vectorised else search_scalars
        strays, stray_bits = pointer(scratch_at, item), pointer(scratch_at, unsigned)
        stray_codes = pointer(scratch_at + 8 * _MAX_STRAYS, code)
        places = pointer(scratch_at + 16 * _MAX_STRAYS, np.int64)
        first = 0
        while first < length:
            rows = least(_BLOCK_ROWS, length - first)
            if rows > _WORD_ROWS:
                rows -= rows % _WORD_ROWS
            values = pointer(values_at + first * item_bytes, item)
            bits = pointer(values_at + first * item_bytes, unsigned)
            out = pointer(out_at + first * code_bytes, code)

            count, common = -1, stray_codes[0]
            if depth > cheap_depth and rows >= _WORD_ROWS:
                stray_bits[0], stray_bits[1], stray_bits[2] = bits[0], bits[rows - 1], bits[rows >> 1]
                search(strays, np.int64(3), table_at, edges, depth, stray_codes)
                one, other = 0, 1
                if stray_codes[0] != stray_codes[1]:
                    one, other = 1 if stray_codes[1] == stray_codes[2] else 0, 2
                # Among values of one sign, bit patterns are in order too, and NaNs lie side by side.
                same_sign = not (stray_bits[one] ^ stray_bits[other]) >> sign_bit
                common = stray_codes[one]
                if same_sign and common == stray_codes[other]:
                    count = _sift(bits, rows, stray_bits[one], stray_bits[other], stray_bits, places)

            if count < 0:
                search(values, rows, table_at, edges, depth, out)
            else:
                search(strays, count, table_at, edges, depth, stray_codes)
                for row in range(rows):
                    out[row] = common
                for stray in range(count):
                    out[places[stray]] = stray_codes[stray]

            if zero_as_missing:
                for row in range(rows):
                    out[row] *= values[row] != 0
            if valid_at:
                valid = pointer(valid_at + first, np.uint8)
                for row in range(rows):
                    out[row] *= valid[row] != 0
            first += rows

    return bin_column
