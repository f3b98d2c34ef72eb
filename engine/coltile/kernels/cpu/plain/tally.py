"""Count the zeros and the other values of many columns, and collect the distinct ones until they are too many.

Values are bit patterns. An *ordinary* one is neither zero nor NaN, so equal ones have equal patterns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import item_at, record, set_item, view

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

EACH, FLAGGED, COUNTED, TRIAL, LOOSE_TRIAL = 0, 1, 4, -1, -2
"""A piece's values are each that of one row, or have a byte that says whether they are, or have a uint32 count.

The kind is the size of that weight. A trial's values are not added. Its `weights_address` becomes 1 if they
are all ordinary and add no distinct value. A loose trial also allows zero and NaN, where some row has had them.
"""

PIECE = record("column", "address", "items", "kind", "weights_address")

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def add_pieces(tallies: NDArray[Any], pieces: NDArray[np.int64]) -> None:
    """The hash tables must have room for all that the pieces can add."""
    _adding()(address(tallies), len(tallies), address(pieces), len(pieces))


@jit.subroutine
def is_ordinary(item: Any, magnitude: Any, greatest: Any) -> Any:
    """All three are uint64. Zero wraps around to the greatest number."""
    return (item & magnitude) - np.uint64(1) < greatest


@jit.subroutine
def _count(piece: Any, tally: Any, weight_bytes: int) -> tuple[Any, Any, Any]:
    """The rows, and those of them that are ordinary and zero."""
    at, count, size, weights_at = piece.address, piece.items, tally.item_bytes, piece.weights_address
    magnitude, greatest = np.uint64(tally.magnitude), np.uint64(tally.greatest)
    rows, ordinary, zeros = 0, 0, 0
    for place in range(np.uint64(count)):
        item = item_at(at, count, size, place)
        weight: Any = np.int64(item_at(weights_at, count, weight_bytes, place)) if weight_bytes else np.int64(1)
        rows += weight
        ordinary += weight if is_ordinary(item, magnitude, greatest) else 0
        zeros += 0 if item & magnitude else weight
    return rows, ordinary, zeros


@jit.subroutine
def _collect(piece: Any, tally: Any, weight_bytes: int) -> bool:
    """Put the new values in the table. Returns whether a trial has none."""
    at, count, size = piece.address, piece.items, tally.item_bytes
    table_at, slots = tally.table_address, 1 << tally.table_bits
    shift, last_slot = np.uint64(64 - tally.table_bits), np.uint64(slots - 1)
    for place in range(np.uint64(count)):
        item = item_at(at, count, size, place)
        slot = (item * _MULTIPLIER) >> shift
        held = item_at(table_at, slots, size, slot)
        while held != item and held:
            slot = (slot + np.uint64(1)) & last_slot
            held = item_at(table_at, slots, size, slot)
        if held == item or not is_ordinary(item, np.uint64(tally.magnitude), np.uint64(tally.greatest)):
            continue
        if piece.kind <= TRIAL:
            return False
        if not weight_bytes or item_at(piece.weights_address, count, weight_bytes, place):
            tally.found += 1
            if tally.found > tally.limit:
                break
            set_item(table_at, slots, size, slot, item)
    return True


@jit.kernel
def _adding() -> Loop:
    def add(tallies_at: int, num_tallies: int, pieces_at: int, num_pieces: int) -> None:
        tallies, pieces = view(tallies_at, num_tallies, TALLY), view(pieces_at, num_pieces, PIECE)
        for number in range(num_pieces):
            piece = pieces[number]
            tally, weight_bytes = tallies[piece.column], 0 if piece.kind <= TRIAL else piece.kind
            rows, ordinary, zeros = _count(piece, tally, weight_bytes)
            is_known = tally.found > tally.limit or _collect(piece, tally, weight_bytes)
            if piece.kind == TRIAL:
                piece.weights_address = is_known and ordinary == rows
            elif piece.kind == LOOSE_TRIAL:
                is_new = (zeros > 0 and tally.zeros == 0) or (ordinary + zeros < rows and tally.nans == 0)
                piece.weights_address = is_known and not is_new
            else:
                tally.ordinary += ordinary
                tally.zeros += zeros
                tally.nans += rows - ordinary - zeros

    return add
