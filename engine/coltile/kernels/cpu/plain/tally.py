"""Count the zeros and the other values of many columns, and collect the distinct ones until they are too many.

Values are bit patterns. An *ordinary* one is neither zero nor NaN, so equal ones have equal patterns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import record, view

TALLY = record(
    "item_bytes",
    "magnitude",  # The bits of a value without the sign of a float,
    "greatest",  # and their greatest pattern that is no NaN.
    "ordinary",
    "zeros",
    "nans",
    "limit",
    "found",  # How many distinct ordinary values there are, up to one more than `limit`.
    "table_address",  # Their hash table, in which 0 marks a free slot.
    "table_bits",
)

EACH, FLAGGED, COUNTED, TRIAL = range(4)
"""A piece's values are each that of one row, or have a byte that says whether they are, or have a uint32 count.

Those of a trial are not added. Its `weights_address` becomes 1 if nothing but their rows' number would matter.
"""

PIECE = record("column", "address", "items", "kind", "weights_address")

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def add_pieces(tallies: NDArray[Any], pieces: NDArray[np.int64]) -> None:
    """The hash tables must have room for all that the pieces can add."""
    _adding()(address(tallies), len(tallies), address(pieces), len(pieces))


@jit.subroutine
def is_ordinary(item: Any, magnitude: Any, greatest: Any) -> Any:
    return ((item & magnitude) != 0) & ((item & magnitude) <= greatest)


@jit.subroutine
def _count(items: Any, magnitude: Any, greatest: Any) -> tuple[Any, Any, Any]:
    """The ordinary values, the zeros and the NaNs. Narrow sums fill more lanes of a vector."""
    nans, zeros = np.uint32(0), np.uint32(0)
    for row in range(len(items)):
        nans = np.uint32(nans + ((items[row] & magnitude) > greatest))
        zeros = np.uint32(zeros + ((items[row] & magnitude) == 0))
    return len(items) - np.int64(nans) - np.int64(zeros), np.int64(zeros), np.int64(nans)


@jit.subroutine
def _weigh(items: Any, weights: Any, magnitude: Any, greatest: Any) -> tuple[Any, Any, Any]:
    rows, ordinary, zeros = np.uint32(0), np.uint32(0), np.uint32(0)
    for row in range(len(items)):
        weight = np.uint32(weights[row])
        rows = np.uint32(rows + weight)
        ordinary = np.uint32(ordinary + (weight if is_ordinary(items[row], magnitude, greatest) else np.uint32(0)))
        zeros = np.uint32(zeros + (weight if (items[row] & magnitude) == 0 else np.uint32(0)))
    return np.int64(ordinary), np.int64(zeros), np.int64(rows) - np.int64(ordinary) - np.int64(zeros)


@jit.subroutine
def _collect(items: Any, piece: Any, tally: Any, table: Any, magnitude: Any, greatest: Any) -> bool:
    """Put the new values in the table. Returns whether a trial has none."""
    # Unsigned slots spare Numba its check for negative indices.
    shift, last_slot, one = np.uint64(64 - tally.table_bits), np.uint64(len(table) - 1), np.uint64(1)
    flags = view(piece.weights_address, len(items), np.uint8)
    counts = view(piece.weights_address, len(items), np.uint32)
    for row in range(len(items)):
        item = items[row]
        slot = (np.uint64(item) * _MULTIPLIER) >> shift
        while table[slot] != item and table[slot] != 0:
            slot = (slot + one) & last_slot
        if table[slot] == item or not is_ordinary(item, magnitude, greatest):
            continue
        if piece.kind == TRIAL:
            return False
        if piece.kind == EACH or (flags[row] != 0 if piece.kind == FLAGGED else counts[row] != 0):
            tally.found += 1
            if tally.found > tally.limit:
                break
            table[slot] = item
    return True


@jit.subroutine
def _add(piece: Any, tally: Any, item: Any) -> None:
    items, magnitude, greatest = view(piece.address, piece.items, item), item(tally.magnitude), item(tally.greatest)
    if piece.kind == FLAGGED:
        ordinary, zeros, nans = _weigh(
            items, view(piece.weights_address, len(items), np.uint8), magnitude, greatest
        )
    elif piece.kind == COUNTED:
        ordinary, zeros, nans = _weigh(
            items, view(piece.weights_address, len(items), np.uint32), magnitude, greatest
        )
    else:
        ordinary, zeros, nans = _count(items, magnitude, greatest)
    is_known = True
    if tally.found <= tally.limit:
        table = view(tally.table_address, 1 << tally.table_bits, item)
        is_known = _collect(items, piece, tally, table, magnitude, greatest)
    if piece.kind == TRIAL:
        piece.weights_address = is_known and ordinary == len(items)
    else:
        tally.ordinary += ordinary
        tally.zeros += zeros
        tally.nans += nans


@jit.kernel
def _adding() -> Loop:
    def add(tallies_at: int, num_tallies: int, pieces_at: int, num_pieces: int) -> None:
        tallies, pieces = view(tallies_at, num_tallies, TALLY), view(pieces_at, num_pieces, PIECE)
        for number in range(num_pieces):
            piece = pieces[number]
            tally = tallies[piece.column]
            if tally.item_bytes == 8:
                _add(piece, tally, np.uint64)
            elif tally.item_bytes == 4:
                _add(piece, tally, np.uint32)
            elif tally.item_bytes == 2:
                _add(piece, tally, np.uint16)
            else:
                _add(piece, tally, np.uint8)

    return add
