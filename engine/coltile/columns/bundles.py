"""Sparse features that never collide, sharing one column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.types.bins import code_dtype

MAX_STORED_VALUES = 1 << 16
_OPEN_BUNDLES = 64


class Slot(NamedTuple):
    """A feature's share of a column.

    A stored value v from `min_bin` to `max_bin` is the code ``v - min_bin + offset``; any other is
    `most_freq_bin`. A constant feature owns no value: its `max_bin` is below its `min_bin`.
    """

    min_bin: int
    max_bin: int
    offset: int
    most_freq_bin: int


@dataclass(frozen=True)
class Bundle:
    """The features that share a column. All of them have one-byte codes, and none owns the stored value 0."""

    slots: Mapping[str, Slot]

    @cached_property
    def num_values(self) -> int:
        return 1 + max(slot.max_bin for slot in self.slots.values())

    @cached_property
    def _table(self) -> NDArray[np.int32]:
        """For each stored value, 256 times the `min_bin` of its owner plus its code.

        It stays on the host, since tasks on other streams share the bundle.
        """
        table = np.zeros(self.num_values, np.int32)
        for low, high, offset, _ in self.slots.values():
            table[low : high + 1] = 256 * low + offset + np.arange(high + 1 - low)
        return table

    def expand(self, column: Column, names: Sequence[str]) -> list[Column]:
        """The codes of some of the features, with one pass over the shared column."""
        backend, xp, rows = column.backend, column.backend.xp, len(column)
        slots = [self.slots[name] for name in names]
        codes = xp.empty((len(slots), rows), np.uint8)
        codes[:] = backend.upload(np.array([slot.most_freq_bin for slot in slots], np.uint8))[:, None]
        places = np.full(self.num_values, -1, np.int32)
        for place, slot in enumerate(slots):
            places[slot.min_bin : slot.max_bin + 1][:1] = place
        entries = backend.upload(self._table)[column.values]
        owners = backend.upload(places)[entries >> 8]
        owned = xp.flatnonzero(owners >= 0)
        codes[owners[owned], owned] = entries[owned].astype(np.uint8)
        return [Column.of(backend, codes[place]) for place in range(len(slots))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self.slots,)


class Member(NamedTuple):
    """Stands in a store for a feature that has no column of its own."""

    column: Column
    bundle: Bundle


def by_bundle(
    entries: Mapping[str, Column | Member], names: Iterable[str]
) -> tuple[dict[str, Column], list[tuple[Member, list[str]]]]:
    """Those of the names that have a column of their own, and the others by the column that they share."""
    plain: dict[str, Column] = {}
    shared: dict[int, tuple[Member, list[str]]] = {}
    for name in names:
        if isinstance(entry := entries[name], Member):
            shared.setdefault(id(entry.column), (entry, []))[1].append(name)
        else:
            plain[name] = entry
    return plain, list(shared.values())


@dataclass
class _Draft:
    slots: dict[str, Slot] = field(default_factory=dict)
    next_value: int = 1


class _OpenDrafts:
    """The drafts that can still take features, each with a bit. A row's word has the bits of those that use it."""

    def __init__(self, rows: int, capacity: int) -> None:
        self._capacity = capacity
        self._word = np.min_scalar_type((1 << capacity) - 1).type
        self._users = np.zeros(rows, self._word)
        self._by_bit: dict[int, _Draft] = {}
        """From the least to the most recently used."""
        self.made: list[_Draft] = []

    def claim(self, rows: NDArray[np.intp], width: int) -> _Draft:
        """A draft that uses none of `rows` and has room for `width` more values. The rows are then its own."""
        bit = self._fitting_bit(rows, width)
        if bit is None:
            bit = self._free_bit()
            draft = _Draft()
            self.made.append(draft)
        else:
            draft = self._by_bit.pop(bit)
        self._by_bit[bit] = draft
        self._users[rows] |= self._word(1 << bit)
        return draft

    def _fitting_bit(self, rows: NDArray[np.intp], width: int) -> int | None:
        # One pass over the rows tests the feature against every open draft.
        collisions = int(np.bitwise_or.reduce(self._users.take(rows)))
        for bit, draft in reversed(self._by_bit.items()):
            collides = collisions & (1 << bit)
            if not collides and draft.next_value + width <= MAX_STORED_VALUES:
                return bit
        return None

    def _free_bit(self) -> int:
        """An unused bit, or else that of the least recently used draft, which is closed."""
        if len(self._by_bit) < self._capacity:
            return len(self._by_bit)
        oldest = next(iter(self._by_bit))
        del self._by_bit[oldest]
        self._users &= ~self._word(1 << oldest)
        return oldest


def bundle_features(
    codes_by_name: Mapping[str, NDArray[Any]], dominants: Mapping[str, int | None]
) -> list[tuple[Bundle, NDArray[Any]]]:
    """Share columns among the features that have one-byte codes and a `dominant_code`.

    Collisions are checked on every row, so nothing is lost. Features that found no company are left out.
    """
    features = {}
    for name, codes in codes_by_name.items():
        dominant = dominants[name]
        if codes.itemsize == 1 and dominant is not None:
            features[name] = codes, dominant
    if len(features) < 2:
        return []
    length = len(next(iter(codes_by_name.values())))
    drafts = _OpenDrafts(length, min(len(features), _OPEN_BUNDLES))
    for name, (codes, dominant) in features.items():
        rows = np.flatnonzero(codes != dominant)
        others = codes.take(rows)
        low, high = (int(others.min()), int(others.max())) if len(rows) else (1, 0)
        width = high + 1 - low
        draft = drafts.claim(rows, width)
        draft.slots[name] = Slot(draft.next_value, draft.next_value + width - 1, low, dominant)
        draft.next_value += width
    bundles = [Bundle(draft.slots) for draft in drafts.made if len(draft.slots) > 1]
    return [(bundle, _stored_values(bundle, features, length)) for bundle in bundles]


def _stored_values(
    bundle: Bundle, features: Mapping[str, tuple[NDArray[np.uint8], int]], length: int
) -> NDArray[Any]:
    stored = np.zeros(length, code_dtype(bundle.num_values))
    for name, slot in bundle.slots.items():
        codes = features[name][0]
        rows = np.flatnonzero(codes != slot.most_freq_bin)
        stored[rows] = codes[rows].astype(np.int32) + (slot.min_bin - slot.offset)
    return stored
