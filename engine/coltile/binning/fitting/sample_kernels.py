"""Keep the ordinary values (see `tally`) of many columns whose rows hash to at most a falling threshold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.samplers import OFFER, PRUNE, SAMPLE
from coltile.binning.fitting.tally_kernels import is_ordinary
from coltile.devices import jit
from coltile.devices.buffers import item_at, set_item, view
from coltile.devices.jit import Loop, address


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
