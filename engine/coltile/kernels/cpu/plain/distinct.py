"""Collect the different items of an array in a hash table, and give up as soon as there are too many."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Input, Output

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
    count = _collect(values, table, bits, found)
    return None if count > limit else found[:count].copy()


@jit.loop
def _collect(values: Input, table: Output, bits: int, found: Output) -> int:
    """Count the different values into `found`, and stop at the first that has no room there."""
    # Unsigned slots spare Numba its check for negative indices.
    shift, last_slot, one = np.uint64(64 - bits), np.uint64(len(table) - 1), np.uint64(1)
    free = found[0] = values[0]
    count = 1
    for row in range(len(values)):
        value = values[row]
        slot = (np.uint64(value) * _MULTIPLIER) >> shift
        while table[slot] != value:
            if table[slot] != free:
                slot = (slot + one) & last_slot
            elif count == len(found):
                return count + 1
            else:
                table[slot] = found[count] = value
                count += 1
    return count
