"""Thrift's compact protocol, in which Parquet describes itself. Nothing in it is trusted."""

from typing import Any

import numpy as np

from coltile.devices import jit
from coltile.io.parquet.pages.table import IRREGULAR

STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
"""The types that Parquet uses."""
LONG_LIST = 15
"""In the place of a list's length, says that it follows."""
CUT_SHORT = -4

_MAX_VARINT_BITS = 63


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
