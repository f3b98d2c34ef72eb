"""The kernels of `tallies` and `samplers`, each of which takes many columns in one call.

Values are bit patterns. An *ordinary* one is neither zero nor NaN, so equal ones have equal patterns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.samplers import OFFER, PRUNE, SAMPLE
from coltile.binning.fitting.tallies import COUNTED, EACH, FLAGGED, PIECE, TALLY
from coltile.devices import jit
from coltile.devices.intrinsics import item_at, set_item, view
from coltile.devices.jit import Loop, address, least

_BLOCK_ITEMS = 512
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def add_pieces(tallies: NDArray[Any], pieces: NDArray[np.int64]) -> None:
    """The hash tables must have room for all that the pieces can add."""
    _adding()(address(tallies), len(tallies), address(pieces), len(pieces))


@jit.subroutine
def is_ordinary(item: Any, magnitude: Any, greatest: Any) -> Any:
    """All three are uint64. Zero wraps around to the greatest number."""
    return (item & magnitude) - np.uint64(1) < greatest


@jit.subroutine
def _count_plainly(items: Any, word: Any, tally: Any) -> tuple[int, int]:
    """The zeros and NaNs of a block. All numbers stay as narrow as a `word`, so that a vector holds many."""
    magnitude, greatest, zeros, nans = word(tally.magnitude), word(tally.greatest), word(0), word(0)
    for place in range(np.uint64(len(items))):
        size = word(items[place] & magnitude)
        zeros, nans = word(zeros + word(size == word(0))), word(nans + word(size > greatest))
    return np.int64(zeros), np.int64(nans)  # type: ignore[return-value]


@jit.subroutine
def _count_weighted(piece: Any, tally: Any, start: int, stop: int) -> tuple[int, int, int]:
    """The rows of some items, and their zeros and NaNs."""
    at, count, size, weights_at = piece.address, piece.items, tally.item_bytes, piece.weights_address
    magnitude, greatest, weight_bytes = np.uint64(tally.magnitude), np.uint64(tally.greatest), piece.kind
    rows, zeros, nans = 0, 0, 0
    for place in range(np.uint64(start), np.uint64(stop)):
        item = item_at(at, count, size, place) & magnitude
        weight: Any = np.int64(item_at(weights_at, count, weight_bytes, place)) if weight_bytes else np.int64(1)
        rows += weight
        zeros += 0 if item else weight
        nans += weight if item > greatest else 0
    return rows, zeros, nans


@jit.subroutine
def _count_block(at: int, count: int, tally: Any) -> tuple[int, int]:
    """The zeros and NaNs among items of four or eight bytes."""
    if tally.item_bytes == 4:
        return _count_plainly(view(at, count, np.uint32), np.uint32, tally)  # type: ignore[no-any-return]
    return _count_plainly(view(at, count, np.uint64), np.uint64, tally)  # type: ignore[no-any-return]


@jit.subroutine
def find_unusual(at: int, count: int, tally: Any, places: Any) -> int:
    """Put down where the items are that are not ordinary. Returns how many, or -1 if `places` is too short."""
    size, found = tally.item_bytes, 0
    magnitude, greatest = np.uint64(tally.magnitude), np.uint64(tally.greatest)
    for start in range(0, count, _BLOCK_ITEMS):
        length = least(_BLOCK_ITEMS, count - start)
        zeros, nans = _count_block(at + start * size, length, tally) if size >= 4 else (length, length)
        for place in range(start, start + length if zeros + nans else start):
            if not is_ordinary(item_at(at, count, size, np.uint64(place)), magnitude, greatest):
                if found == len(places):
                    return -1
                places[found], found = place, found + 1
    return found


@jit.subroutine
def _count(piece: Any, tally: Any) -> tuple[int, int, int]:
    """The rows, and those of them that are zero and NaN. Weights matter only in a block that has either."""
    rows = zeros = nans = 0
    size, kind = tally.item_bytes, piece.kind
    for start in range(0, piece.items, _BLOCK_ITEMS):
        length = least(_BLOCK_ITEMS, piece.items - start)
        is_plain, block_zeros, block_nans = kind != FLAGGED and size >= 4, 0, 0
        if is_plain:
            block_zeros, block_nans = _count_block(piece.address + start * size, length, tally)
        if not is_plain or (kind == COUNTED and block_zeros + block_nans):
            length, block_zeros, block_nans = _count_weighted(piece, tally, start, start + length)
        rows, zeros, nans = rows + length, zeros + block_zeros, nans + block_nans
    return piece.rows if kind == COUNTED else rows, zeros, nans


@jit.subroutine
def _collect(piece: Any, tally: Any, is_trial: bool) -> bool:
    """Put the new values in the table. A trial only returns whether there are none."""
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
        if is_trial:
            return False
        if piece.kind == EACH or item_at(piece.weights_address, count, piece.kind, place):
            tally.found += 1
            if tally.found > tally.limit:
                break
            set_item(table_at, slots, size, slot, item)
    return True


@jit.subroutine
def take_in(piece: Any, tally: Any, is_trial: bool) -> bool:
    """Add a piece, unless on trial. Returns whether any rows of its values can then be counted as ordinary ones."""
    if tally.found <= tally.limit and not _collect(piece, tally, is_trial):
        return False
    rows, zeros, nans = _count(piece, tally)
    ordinary = rows - zeros - nans
    if not is_trial:
        tally.ordinary, tally.zeros, tally.nans = tally.ordinary + ordinary, tally.zeros + zeros, tally.nans + nans
    is_news = (zeros > 0 and tally.zeros == 0) or (nans > 0 and tally.nans == 0)
    return bool(ordinary == rows or (tally.is_rough != 0 and not is_news))


@jit.kernel
def _adding() -> Loop:
    def add(tallies_at: int, num_tallies: int, pieces_at: int, num_pieces: int) -> None:
        tallies, pieces = view(tallies_at, num_tallies, TALLY), view(pieces_at, num_pieces, PIECE)
        for number in range(num_pieces):
            take_in(pieces[number], tallies[pieces[number].column], False)

    return add


def offer_rows(samples: NDArray[Any], offers: NDArray[np.int64], hashes: NDArray[np.uint32]) -> None:
    """Add to each sample the rows that belong there, or none of them. All offers have the same `hashes`."""
    _offering()(address(samples), len(samples), address(offers), len(offers), address(hashes), len(hashes))


def rows_within(
    rows: range | NDArray[np.int64], salt: int, threshold: int
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """The places of the row numbers whose hashes are at most `threshold`, and those hashes.

    A hash is the upper half of `columns.hashing.mix`. A range has the step 1.
    """
    places, hashes = np.empty(len(rows), np.int64), np.empty(len(rows), np.uint32)
    count = write_rows_within(rows, salt, threshold, address(places), address(hashes))
    return places[:count], hashes[:count]


def write_rows_within(
    rows: range | NDArray[np.int64], salt: int, threshold: int, places_at: int, hashes_at: int
) -> int:
    """`rows_within`, into room for all the rows. Returns how many there are."""
    first, rows_at = (rows.start, 0) if isinstance(rows, range) else (0, address(rows))
    signed_salt = salt - (salt >> 63 << 64)
    return int(_hashing()(first, rows_at, len(rows), signed_salt, threshold, places_at, hashes_at))


@jit.inlined
def _hash(row: Any, salt: int) -> Any:
    state = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (state ^ (state >> np.uint64(31))) >> np.uint64(32)


@jit.kernel
def _hashing() -> Loop:
    def keep(
        first: int, rows_at: int, count: int, salt: int, threshold: int, places_at: int, hashes_at: int
    ) -> int:
        rows, places = view(rows_at, count, np.int64), view(places_at, count, np.int64)
        hashes, kept = view(hashes_at, count, np.uint32), np.uint64(0)
        # Hashing has a loop to itself, which the compiler turns into vector code.
        for place in range(count):
            hashes[place] = _hash(rows[place] if rows_at else first + place, salt)
        for place in range(np.uint64(count)):
            hash = hashes[kept] = hashes[place]
            places[kept] = place
            kept += np.uint64(hash <= threshold)
        return np.int64(kept)  # type: ignore[return-value]

    return keep


@jit.subroutine
def _prune(sample: Any) -> None:
    count, size, at, threshold = sample.held, sample.item_bytes, sample.values_address, sample.threshold
    hashes, held = view(sample.hashes_address, count, np.uint32), np.uint64(0)
    # Every row is written and only some are kept, since a branch on a hash cannot be predicted.
    for row in range(np.uint64(count)):
        hash = hashes[held] = hashes[row]
        set_item(at, count, size, held, item_at(at, count, size, row))
        held += np.uint64(hash <= threshold)
    sample.held = held


@jit.subroutine
def _append(sample: Any, at: int, valid_at: int, offered: Any) -> Any:
    """Add the rows that belong to a sample. Returns how many it has then, whether there was room or not."""
    count, size, capacity, to = len(offered), sample.item_bytes, sample.capacity, sample.values_address
    valid, hashes = view(valid_at, count, np.uint8), view(sample.hashes_address, capacity, np.uint32)
    magnitude, greatest, threshold = np.uint64(sample.magnitude), np.uint64(sample.greatest), sample.threshold
    held, last, all_valid = np.uint64(sample.held), np.uint64(capacity - 1), valid_at == 0
    for row in range(np.uint64(count)):
        item, hash, place = item_at(at, count, size, row), offered[row], held if held < last else last
        hashes[place] = hash
        set_item(to, capacity, size, place, item)
        held += np.uint64(
            (hash <= threshold) & is_ordinary(item, magnitude, greatest) & (all_valid or valid[row] != 0)
        )
    return np.int64(held)


@jit.subroutine
def take_offer(sample: Any, at: int, valid_at: int, hashes: Any) -> bool:
    """Add the rows that belong to a sample, pruning it if need be. If they do not fit, add none."""
    for attempt in range(2):
        if attempt or at == PRUNE:
            _prune(sample)
        held = _append(sample, at, valid_at, hashes)
        if held < sample.capacity:
            sample.held, sample.wanted = held, 0
            return True
        sample.wanted = held + 1
    return False


@jit.kernel
def _offering() -> Loop:
    def add(samples_at: int, num_samples: int, offers_at: int, num_offers: int, hashes_at: int, rows: int) -> None:
        samples, offers = view(samples_at, num_samples, SAMPLE), view(offers_at, num_offers, OFFER)
        hashes = view(hashes_at, rows, np.uint32)
        for number in range(num_offers):
            offer = offers[number]
            take_offer(samples[offer.column], offer.address, offer.valid_address, hashes)

    return add
