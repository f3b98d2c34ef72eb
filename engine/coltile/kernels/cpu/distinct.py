"""Collect the different items of an array in a hash table, and give up as soon as there are too many."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address, pointer

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# A collision is a mispredicted branch, so a table is mostly empty for as long as it fits the cache.
_SLOTS_PER_ITEM = 32
_CACHED_SLOTS = 1 << 16


def distinct(values: NDArray[Any], limit: int) -> NDArray[Any] | None:
    if len(values) == 0:
        return np.empty(0, values.dtype)
    limit = min(limit, len(values), 1 << 8 * values.itemsize)
    if limit < 1:
        return None
    bits = (max(min(_SLOTS_PER_ITEM * limit, _CACHED_SLOTS), 2 * limit) - 1).bit_length()
    # Any bit pattern may be an item, so the first item doubles as the mark of a free slot.
    table = np.full(1 << bits, values[0])
    found = np.empty(limit, values.dtype)
    collect = _kernel(jit.UNSIGNED[values.itemsize])
    count = collect(address(values), len(values), address(table), bits, address(found), limit)
    return None if count > limit else found[:count].copy()


@jit.kernel
def _kernel(item: Any) -> Loop:
    def collect(values_at: int, rows: int, table_at: int, bits: int, found_at: int, limit: int) -> int:
        values, table, found = pointer(values_at, item), pointer(table_at, item), pointer(found_at, item)
        shift, last = np.uint64(64 - bits), (1 << bits) - 1
        free = found[0] = values[0]
        count, row = 1, 1
        while row < rows:
            x = values[row]
            row += 1
            slot = np.int64((np.uint64(x) * _MULTIPLIER) >> shift)
            while table[slot] != x:
                if table[slot] != free:
                    slot = (slot + 1) & last
                elif count == limit:
                    return limit + 1
                else:
                    table[slot] = found[count] = x
                    count += 1
        return count

    return collect
