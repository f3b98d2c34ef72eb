"""Move a `RLE_CURSOR` cursor through RLE and bit-packed runs, which hold a page's levels and its indices.

The bytes must be followed by a word of slack, since numbers are cut out of whole words.
"""

from typing import Any

import numpy as np

from coltile.devices import jit
from coltile.devices.intrinsics import count_ones, word_at
from coltile.devices.jit import least
from coltile.io.parquet.pages import IRREGULAR

MAX_WIDTH = 32
WORD_BITS = 56
"""How many bits of a word are there wherever in a byte they begin."""
BLOCK_NUMBERS = 512
BLOCK_BYTES = 4 * BLOCK_NUMBERS
"""Scratch for `unpack`, as uint32."""
_MAX_RUN = (1 << 31) - 1
_MAX_HEADER_BITS = 28


@jit.subroutine
def begin(cursor: Any, at: int, end: int, width: int) -> None:
    cursor.at, cursor.end, cursor.width, cursor.left = at, end, width, 0


@jit.subroutine
def bits_at(data: Any, bit: int, count: int) -> Any:
    """The number in `count` bits, at most `WORD_BITS`, that begin at any bit of the bytes."""
    return (word_at(data, bit >> 3) >> (bit & 7)) & ((1 << count) - 1)


@jit.subroutine
def next_run(data: Any, cursor: Any) -> bool:
    """Enter the next run. False if there is none that holds a number."""
    at, header, shift = cursor.at, 0, 0
    byte: Any = 0x80
    while byte & 0x80:
        if at >= cursor.end or shift > _MAX_HEADER_BITS:
            return False
        byte = np.int64(data[at])
        header |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    is_packed, count = header & 1, header >> 1
    if is_packed:
        cursor.bit, cursor.at, cursor.left = 8 * at, at + count * cursor.width, 8 * count
        if cursor.left > _MAX_RUN or cursor.at - cursor.end >= cursor.width > 0:
            return False
        if cursor.at > cursor.end:
            # Some writers leave the padding off the last eight numbers.
            cursor.left = 8 * (cursor.end - at) // cursor.width
    else:
        value_bytes = (cursor.width + 7) >> 3
        cursor.bit, cursor.at, cursor.left = -1, at + value_bytes, count
        if cursor.at > cursor.end or count > _MAX_RUN:
            return False
        cursor.repeated = bits_at(data, 8 * at, 8 * value_bytes)
    return bool(cursor.left > 0)


@jit.subroutine
def advance(cursor: Any, count: int) -> None:
    """Pass numbers of the current run."""
    cursor.left -= count
    if cursor.bit >= 0:
        cursor.bit += count * cursor.width


@jit.subroutine
def skip(data: Any, cursor: Any, count: int) -> bool:
    """Pass numbers without reading them. False if there are too few."""
    while count > cursor.left:
        count -= cursor.left
        if not next_run(data, cursor):
            return False
    advance(cursor, count)
    return True


@jit.subroutine
def ones_in(data: Any, bit: int, count: int) -> int:
    """How many of `count` packed levels are 1."""
    ones = 0
    while count > 0:
        # A step that depends on the place keeps LLVM from vector code, which short runs would only pay for.
        step = least(count, WORD_BITS - (bit & 7))
        ones += count_ones(bits_at(data, bit, step))
        bit, count = bit + step, count - step
    return ones


@jit.subroutine
def skip_levels(data: Any, cursor: Any, rows: int) -> int:
    """Pass the levels of some rows, and return how many of them are not null, or a fault."""
    present = 0
    while rows > 0:
        if cursor.left == 0 and not next_run(data, cursor):
            return IRREGULAR
        count = least(rows, cursor.left)
        if cursor.bit >= 0:
            present += ones_in(data, cursor.bit, count)
        elif cursor.repeated <= 1:
            present += count * cursor.repeated
        else:
            return IRREGULAR
        advance(cursor, count)
        rows -= count
    return present


@jit.subroutine
def unpack(data: Any, bit: int, width: int, out: Any) -> Any:
    """Fill a uint32 array with the numbers that are packed from a bit on. Returns the greatest."""
    for place in range(len(out)):
        out[np.uint64(place)] = bits_at(data, bit + place * width, width)
    greatest = np.uint32(0)
    for number in range(np.uint64(len(out))):
        greatest = out[number] if out[number] > greatest else greatest
    return greatest
