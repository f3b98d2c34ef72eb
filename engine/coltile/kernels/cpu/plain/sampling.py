"""Keep the ordinary values (see `tally`) of many columns whose rows hash to at most a falling threshold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import record, view
from coltile.kernels.cpu.plain.tally import is_ordinary

SAMPLE = record(
    "item_bytes",
    "magnitude",
    "greatest",
    "threshold",
    "values_address",
    "hashes_address",
    "capacity",
    "held",  # Rows above the threshold stay until their room is needed.
    "wanted",  # The capacity that would have taken an offer that did not fit, or 0.
)

OFFER = record("column", "address", "valid_address")
PRUNE = 0
"""In the place of an offer's address, asks to drop the rows above the threshold now."""


def offer_rows(samples: NDArray[Any], offers: NDArray[np.int64], hashes: NDArray[np.uint32]) -> None:
    """Add to each sample the rows that belong there, or none of them. All offers have the same `hashes`."""
    _offering()(address(samples), len(samples), address(offers), len(offers), address(hashes), len(hashes))


def hash_rows(rows: range, salt: int) -> NDArray[np.uint32]:
    """The upper half of `ops.hashing.mix` for consecutive row numbers."""
    hashes = np.empty(len(rows), np.uint32)
    _hashing()(address(hashes), rows.start, len(rows), salt - (salt >> 63 << 64))
    return hashes


@jit.kernel
def _hashing() -> Loop:
    def fill(hashes_at: int, first: int, rows: int, salt: int) -> None:
        hashes = view(hashes_at, rows, np.uint32)
        for row in range(rows):
            state = np.uint64(first + row) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
            state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            hashes[row] = (state ^ (state >> np.uint64(31))) >> np.uint64(32)

    return fill


@jit.subroutine
def _prune(sample: Any, values: Any, hashes: Any) -> None:
    # Every row is written and only some are kept, since a branch on a hash cannot be predicted.
    held, threshold = np.uint64(0), sample.threshold
    for row in range(sample.held):
        hash = hashes[row]
        values[held], hashes[held] = values[row], hash
        held += np.uint64(hash <= threshold)
    sample.held = held


@jit.subroutine
def _offer(offer: Any, sample: Any, offered: Any, item: Any) -> None:
    values, hashes = (
        view(sample.values_address, sample.capacity, item),
        view(sample.hashes_address, sample.capacity, np.uint32),
    )
    if offer.address == PRUNE:
        _prune(sample, values, hashes)
        return
    items, valid = view(offer.address, len(offered), item), view(offer.valid_address, len(offered), np.uint8)
    magnitude, greatest, threshold = item(sample.magnitude), item(sample.greatest), np.uint32(sample.threshold)
    all_valid, sample.wanted = offer.valid_address == 0, 0
    if sample.held + len(items) >= sample.capacity:
        count = 0
        for row in range(len(items)):
            count += (
                (offered[row] <= threshold)
                & is_ordinary(items[row], magnitude, greatest)
                & (all_valid or valid[row] != 0)
            )
        if sample.held + count >= sample.capacity:
            _prune(sample, values, hashes)
        if sample.held + count >= sample.capacity:
            sample.wanted = sample.held + count + 1
            return
    held = np.uint64(sample.held)
    for row in range(len(items)):
        value, hash = items[row], offered[row]
        values[held], hashes[held] = value, hash
        held += np.uint64(
            (hash <= threshold) & is_ordinary(value, magnitude, greatest) & (all_valid or valid[row] != 0)
        )
    sample.held = held


@jit.kernel
def _offering() -> Loop:
    def add(samples_at: int, num_samples: int, offers_at: int, num_offers: int, hashes_at: int, rows: int) -> None:
        samples, offers = view(samples_at, num_samples, SAMPLE), view(offers_at, num_offers, OFFER)
        hashes = view(hashes_at, rows, np.uint32)
        for number in range(num_offers):
            offer = offers[number]
            sample = samples[offer.column]
            if sample.item_bytes == 8:
                _offer(offer, sample, hashes, np.uint64)
            elif sample.item_bytes == 4:
                _offer(offer, sample, hashes, np.uint32)
            elif sample.item_bytes == 2:
                _offer(offer, sample, hashes, np.uint16)
            else:
                _offer(offer, sample, hashes, np.uint8)

    return add
