"""The compiled twins of the functions with the same names in this package and in `bundles`.

They visit the rows that leave a column's dominant code, and pass over 64 of the rest at a time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.intrinsics import WORD_ITEMS, count_ones, highest_bit, lowest_bit, set_item, unequal_at
from coltile.devices.jit import Input, Output

_SUMMED_ROWS = 1 << 15


@jit.loop
def count_unequal(first: Input, second: Input) -> int:
    total = 0
    for start in range(0, len(first), _SUMMED_ROWS):
        # A narrow sum keeps the vectors wide.
        run, other_run, count = first[start : start + _SUMMED_ROWS], second[start:], np.uint16(0)
        for row in range(np.uint64(len(run))):
            count = np.uint16(count + (run[row] != other_run[row]))
        total += int(count)
    return total


@jit.loop
def count_others(codes: Input, code: int) -> tuple[int, int]:
    count = previous = longest = 0
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, code)
        if bits:
            gap = start + lowest_bit(bits) - previous
            longest = gap if gap > longest else longest
            count, previous = count + count_ones(bits), start + highest_bit(bits)
    return count, longest


def list_others(codes: NDArray[Any], code: int, gaps: NDArray[Any], others: NDArray[Any]) -> None:
    _list_others(codes, code, gaps.view(np.uint8), gaps.itemsize, others)


@jit.loop
def _list_others(codes: Input, code: int, gaps: Output, gap_bytes: int, others: Output) -> None:
    place, previous, gaps_at = np.uint64(0), 0, np.int64(gaps.ctypes.data)
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, code)
        while bits:
            row = start + lowest_bit(bits)
            set_item(gaps_at, len(others), gap_bytes, place, row - previous)
            others[place] = codes[np.uint64(row)]
            place, previous, bits = place + np.uint64(1), row, bits & (bits - 1)


@jit.loop
def pair_up(pairs: Input, nibbles: Output) -> None:
    for place in range(np.uint64(len(pairs))):
        nibbles[place] = pairs[place] | pairs[place] >> 4


@jit.loop
def usage(codes: Input, dominant: int, users: Input) -> tuple[Any, Any, Any]:
    low, high, collisions = np.uint8(255), np.uint8(0), np.uint64(0)
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, dominant)
        while bits:
            row, bits = np.uint64(start + lowest_bit(bits)), bits & (bits - 1)
            code, collisions = codes[row], collisions | users[row]
            low, high = code if code < low else low, code if code > high else high
    return low if low <= high else np.uint8(1), high, collisions


def claim(codes: NDArray[np.uint8], dominant: int, users: NDArray[Any], bit: int) -> None:
    # The highest bit would be too large for an int64.
    _claim(codes, dominant, users, bit.bit_length() - 1)


@jit.loop
def _claim(codes: Input, dominant: int, users: Output, position: int) -> None:
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, dominant)
        while bits:
            users[np.uint64(start + lowest_bit(bits))] |= np.uint64(1) << np.uint64(position)
            bits &= bits - 1
