"""Sparse features that never collide, sharing one column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.columns.encoding import ENCODING_KERNELS, Dominant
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


def bundle_features(
    codes_by_name: Mapping[str, NDArray[Any]], dominants: Mapping[str, Dominant | None]
) -> list[tuple[Bundle, NDArray[Any]]]:
    """Share columns among the host features that have one-byte codes and a dominant one.

    Collisions are checked on every row, so nothing is lost. Features that found no company are left out.
    """
    commonest = {
        name: dominant.code
        for name, codes in codes_by_name.items()
        if (dominant := dominants[name]) and codes.itemsize == 1
    }
    if len(commonest) < 2:
        return []
    bundles = [Bundle(slots) for slots in _assigned(codes_by_name, commonest) if len(slots) > 1]
    return [(bundle, _stored_values(bundle, codes_by_name)) for bundle in bundles]


@dataclass(eq=False)
class _OpenBundle:
    bit: int
    slots: dict[str, Slot] = field(default_factory=dict)
    next_value: int = 1


def _assigned(
    codes_by_name: Mapping[str, NDArray[np.uint8]], dominants: Mapping[str, int]
) -> list[dict[str, Slot]]:
    """The slots of each bundle. A feature joins the open bundle that was last added to, of those that it fits."""
    # Each row has the bits of the open bundles that use it.
    word = np.min_scalar_type((1 << min(len(dominants), _OPEN_BUNDLES)) - 1)
    users = np.zeros(len(next(iter(codes_by_name.values()))), word)
    made: list[_OpenBundle] = []
    latest_first: list[_OpenBundle] = []
    for name, dominant in dominants.items():
        low, high, collisions = _usage(codes_by_name[name], dominant, users)
        width = high + 1 - low
        free = (bundle for bundle in latest_first if not bundle.bit & collisions)
        if bundle := next((each for each in free if each.next_value + width <= MAX_STORED_VALUES), None):
            latest_first.remove(bundle)
        elif len(latest_first) < _OPEN_BUNDLES:
            made.append(bundle := _OpenBundle(1 << len(latest_first)))
        else:
            # The one that has been unused for longest is closed, and hands on its bit.
            made.append(bundle := _OpenBundle(latest_first.pop().bit))
            users &= ~word.type(bundle.bit)
        latest_first.insert(0, bundle)
        bundle.slots[name] = Slot(bundle.next_value, bundle.next_value + width - 1, low, dominant)
        bundle.next_value += width
        _claim(codes_by_name[name], dominant, users, bundle.bit)
    return [bundle.slots for bundle in made]


@ENCODING_KERNELS.plain_form
def _usage(codes: NDArray[np.uint8], dominant: int, users: NDArray[Any]) -> tuple[int, int, int]:
    """The least and the greatest of the other codes, and the bits of the bundles that use any of their rows."""
    (rows,) = (codes != dominant).nonzero()
    if not len(rows):
        return 1, 0, 0
    others = codes.take(rows)
    return int(others.min()), int(others.max()), int(np.bitwise_or.reduce(users.take(rows)))


@ENCODING_KERNELS.plain_form
def _claim(codes: NDArray[np.uint8], dominant: int, users: NDArray[Any], bit: int) -> None:
    users[(codes != dominant).nonzero()] |= users.dtype.type(bit)


def _stored_values(bundle: Bundle, codes_by_name: Mapping[str, NDArray[np.uint8]]) -> NDArray[Any]:
    stored = np.zeros(len(next(iter(codes_by_name.values()))), code_dtype(bundle.num_values))
    for name, slot in bundle.slots.items():
        codes = codes_by_name[name]
        rows = np.flatnonzero(codes != slot.most_freq_bin)
        stored[rows] = codes[rows].astype(np.int32) + (slot.min_bin - slot.offset)
    return stored
