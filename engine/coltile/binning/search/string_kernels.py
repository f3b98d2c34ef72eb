"""Hash, compare and copy strings by their spans."""

from typing import Any

import numpy as np

from coltile.binning.search.strings import STRING_SET
from coltile.devices import jit
from coltile.devices.intrinsics import WORD_BYTES, move, view, word_at
from coltile.devices.jit import Loop

_NUMBER_MASK = 0xFFFFFFFF
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@jit.subroutine
def _piece(text: Any, at: int, left: int) -> Any:
    """Up to a word of the `left` bytes at a place."""
    if left >= WORD_BYTES:
        return word_at(text, at)
    word = 0
    for place in range(left):
        word |= text[np.uint64(at + place)] << 8 * place
    return word


@jit.subroutine
def _are_equal(first: Any, second: Any) -> bool:
    size, passed = len(first), 0
    if size != len(second):
        return False
    while passed < size and _piece(first, passed, size - passed) == _piece(second, passed, size - passed):
        passed += WORD_BYTES
    return passed >= size


@jit.subroutine
def number_in(known: Any, start: int, size: int, adds: int) -> Any:
    """One more than the number of a span's string in a `STRING_SET`, or 0. One that it `adds` to has room."""
    text, hash = view(start, size, np.uint8), np.uint64(known.seed + size)
    for passed in range(0, size + 1, WORD_BYTES):
        hash = (hash ^ (hash >> np.uint64(32)) ^ np.uint64(_piece(text, passed, size - passed))) * _MULTIPLIER
    hash = (hash ^ (hash >> np.uint64(32))) * _MULTIPLIER
    slots = view(known.slots_address, 1 << known.slot_bits, np.int64)
    spans = view(known.spans_address, len(slots), np.int64)
    slot, tag = hash >> np.uint64(64 - known.slot_bits), np.int64(hash) << 32
    while slots[slot]:
        number = slots[slot] & _NUMBER_MASK
        if slots[slot] - number == tag:
            string = view(spans[2 * number - 2], spans[2 * number - 1], np.uint8)
            if _are_equal(text, string):
                return number
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    if not adds:
        return 0
    spans[2 * known.strings], spans[2 * known.strings + 1] = start, size
    known.strings += 1
    slots[slot] = tag + known.strings
    return known.strings


@jit.kernel
def numbering() -> Loop:
    def number(set_at: int, spans_at: int, first: int, count: int, out_at: int, adds: int) -> int:
        """Returns where it has stopped, which is early if the set is full."""
        known = view(set_at, 1, STRING_SET)[0]
        spans, out = view(spans_at, 2 * count, np.int64), view(out_at, count, np.int32)
        for place in range(first, count):
            if adds and 2 * known.strings == 1 << known.slot_bits:
                return place
            out[place] = number_in(known, spans[2 * place], spans[2 * place + 1], adds) - 1
        return count

    return number


@jit.kernel
def copying() -> Loop:
    def copy(spans_at: int, count: int, out_at: int) -> None:
        spans = view(spans_at, 2 * count, np.int64)
        for place in range(count):
            size = spans[2 * place + 1]
            move(view(out_at, size, np.uint8), view(spans[2 * place], size, np.uint8))
            out_at += size

    return copy
