"""Deal sparse features of one-byte codes into bundles, in none of which two leave their commonest code in a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.buffers import (
    WORD_BYTES,
    WORD_ITEMS,
    item_at,
    lowest_bit,
    on_stack,
    record,
    set_item,
    unequal_at,
    view,
    word_table,
    words_of,
)
from coltile.devices.jit import Loop, address, least

_OPEN_BUNDLES = 64
_FEATURE = record("address", "dominant", "bundle", "min_bin", "max_bin", "offset")
_FEATURE_WORDS, _DEALT = _FEATURE.itemsize // WORD_BYTES, words_of(_FEATURE, "bundle", "offset")
_OPEN = record("bundle", "next_value", "last_feature")
"""A bundle that can still take features. It has a bit, and each row's word has the bits of those that use it."""
_OPEN_BYTES = _OPEN_BUNDLES * _OPEN.itemsize


def deal(columns: Sequence[NDArray[np.uint8]], dominants: Sequence[int], most_values: int) -> list[Sequence[int]]:
    """For each feature its bundle's number, the least and greatest values that it owns, and the code of the least.

    It joins the open bundle that was last added to, of those that it fits. A new one closes the longest unused.
    """
    words: list[int] = []
    for column, dominant in zip(columns, dominants, strict=True):
        words += address(column), dominant, 0, 0, 0, 0
    features, features_at = word_table(words)
    users = np.zeros(len(columns[0]), np.min_scalar_type((1 << min(len(columns), _OPEN_BUNDLES)) - 1))
    _dealing()(features_at, len(columns), address(users), users.itemsize, len(users), most_values)
    return [features[at + _DEALT.start : at + _DEALT.stop] for at in range(0, len(words), _FEATURE_WORDS)]


@jit.subroutine
def _collisions(codes: Any, dominant: Any, users_at: int, word_bytes: int, open_bits: Any) -> Any:
    """The bits of the open bundles that use any of a feature's rows."""
    found = np.uint64(0)
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, dominant) if found != open_bits else 0
        while bits:
            found |= item_at(users_at, len(codes), word_bytes, np.uint64(start + lowest_bit(bits)))
            bits &= bits - 1
    return found


@jit.subroutine
def _claim(codes: Any, dominant: Any, users_at: int, word_bytes: int, bit: Any) -> None:
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, dominant)
        while bits:
            row, bits = np.uint64(start + lowest_bit(bits)), bits & (bits - 1)
            set_item(users_at, len(codes), word_bytes, row, item_at(users_at, len(codes), word_bytes, row) | bit)


@jit.subroutine
def _other_codes(codes: Any, dominant: Any) -> tuple[Any, Any]:
    """The least of them, and how many lie from there to the greatest."""
    low, high = np.uint8(255), np.uint8(0)
    for row in range(np.uint64(len(codes))):
        code = codes[row]
        lower, higher = (code, code) if code != dominant else (np.uint8(255), np.uint8(0))
        low, high = lower if lower < low else low, higher if higher > high else high
    return (np.int64(low), np.int64(high) + 1 - low) if low <= high else (1, 0)


@jit.subroutine
def _latest_fit(bundles: Any, collisions: Any, most_next_value: int) -> int:
    """The bit of the bundle that a feature is to join, or -1."""
    chosen = -1
    for bit in range(len(bundles)):
        fits = not (collisions >> np.uint64(bit)) & np.uint64(1) and bundles[bit].next_value <= most_next_value
        if fits and (chosen < 0 or bundles[bit].last_feature > bundles[chosen].last_feature):
            chosen = bit
    return chosen


@jit.subroutine
def _close_oldest(bundles: Any, users: Any) -> int:
    """Returns the bit that is then free."""
    oldest = 0
    for bit in range(len(bundles)):
        if bundles[bit].last_feature < bundles[oldest].last_feature:
            oldest = bit
    for row in range(len(users)):
        users[row] &= ~(np.uint64(1) << np.uint64(oldest))
    return oldest


@jit.kernel
def _dealing() -> Loop:
    def choose(features_at: int, count: int, users_at: int, word_bytes: int, rows: int, most_values: int) -> None:
        features, bundles = view(features_at, count, _FEATURE), view(on_stack(_OPEN_BYTES), _OPEN_BUNDLES, _OPEN)
        made, open_bits = 0, np.uint64(0)
        for number in range(count):
            feature = features[number]
            codes, dominant = view(feature.address, rows, np.uint8), np.uint8(feature.dominant)
            collisions = _collisions(codes, dominant, users_at, word_bytes, open_bits)
            low, width = _other_codes(codes, dominant)
            chosen = _latest_fit(bundles[: least(made, _OPEN_BUNDLES)], collisions, most_values - width)
            if chosen < 0:
                chosen = made if made < _OPEN_BUNDLES else _close_oldest(bundles, view(users_at, rows, np.uint64))
                bundles[chosen].bundle, bundles[chosen].next_value = made, 1
                made, open_bits = made + 1, open_bits | np.uint64(1) << np.uint64(chosen)
            bundle = bundles[chosen]
            feature.bundle, feature.offset = bundle.bundle, low
            feature.min_bin, feature.max_bin = bundle.next_value, bundle.next_value + width - 1
            bundle.next_value, bundle.last_feature = bundle.next_value + width, number
            if number + 1 < count:
                _claim(codes, dominant, users_at, word_bytes, np.uint64(1) << np.uint64(chosen))

    return choose
