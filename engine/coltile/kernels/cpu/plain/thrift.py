"""Pass over values in Thrift's compact protocol, in which Parquet describes itself. Nothing in them is trusted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import on_stack, record, view
from coltile.kernels.cpu.plain.page_table import IRREGULAR

STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
"""The types that Parquet uses."""
LONG_LIST = 15
"""In the place of a list's length, says that it follows."""
CUT_SHORT = -4

_MAX_VARINT_BITS = 63
MAX_DEPTH = 32
LEVEL = record("kind", "left")
"""The items that a list still has. A struct has the kind `STOP`."""
LEVELS_BYTES = MAX_DEPTH * LEVEL.itemsize


def value_places(data: NDArray[np.uint8], at: int, kind: int, count: int) -> NDArray[np.int64] | None:
    """Where some values that lie end to end begin, and where the last ends. None if they are irregular."""
    if count > len(data) - at:
        return None
    places = np.empty(count + 1, np.int64)
    return places if _passing()(address(data), len(data), at, kind, address(places), count) else None


@jit.subroutine
def varint(raw: Any, at: int) -> tuple[int, int]:
    """A number and the place after it, which is negative for a fault."""
    number, shift = 0, 0
    while at < len(raw):
        byte: Any = np.int64(raw[at])
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7
        if shift > _MAX_VARINT_BITS:
            return 0, IRREGULAR
    return 0, CUT_SHORT


@jit.subroutine
def enter(data: Any, at: int, kind: int, inner: Any) -> int:
    """Pass a value, or the header of one that has others, which `inner` then describes. Negative for a fault."""
    inner.kind, inner.left = STOP, kind == STRUCT
    if kind == LIST and at < len(data):
        inner.kind, inner.left, at = data[at] & 0xF, data[at] >> 4, at + 1
        if inner.left == LONG_LIST:
            inner.left, at = varint(data, at)
        return at if 0 <= inner.left <= len(data) and (inner.kind != STOP or inner.left == 0) else IRREGULAR
    if I16 <= kind <= I64 or kind == BINARY:
        number, at = varint(data, at)
        if kind == BINARY and at >= 0:
            at = at + number if 0 <= number <= len(data) else IRREGULAR
        return at
    if TRUE <= kind <= BYTE or kind == DOUBLE:
        return at + (8 if kind == DOUBLE else 1)
    return at if kind == STRUCT else IRREGULAR


@jit.subroutine
def pass_value(data: Any, at: int, kind: int, levels: Any) -> int:
    """The place after a value, which is negative for a fault."""
    levels[0].kind, levels[0].left, depth = kind, 1, 0
    while depth >= 0 and at >= 0:
        level = levels[depth]
        if level.left == 0:
            depth -= 1
            continue
        if at >= len(data) or depth + 1 == MAX_DEPTH:
            return IRREGULAR
        kind = level.kind
        if kind != STOP:
            level.left -= 1
        else:
            kind, has_long_id, at = data[at] & 0xF, data[at] >> 4 == 0, at + 1
            level.left = kind != STOP
            if kind != STOP and has_long_id:
                at = varint(data, at)[1]
            # The type of a field that is true or false is all there is of it.
            if kind <= FALSE or at < 0:
                continue
        at, depth = enter(data, at, kind, levels[depth + 1]), depth + 1
    return at if at <= len(data) else IRREGULAR


@jit.kernel
def _passing() -> Loop:
    def pass_values(data_at: int, data_bytes: int, at: int, kind: int, places_at: int, count: int) -> bool:
        data, places = view(data_at, data_bytes, np.uint8), view(places_at, count + 1, np.int64)
        levels, places[0] = view(on_stack(LEVELS_BYTES), MAX_DEPTH, LEVEL), at
        for number in range(count):
            places[number + 1] = pass_value(data, places[number], kind, levels)
            if places[number + 1] < 0:
                return False
        return True

    return pass_values
