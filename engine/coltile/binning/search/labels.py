"""Number and copy strings where they lie. Arrow's own hash tables copy the text, and do so for each call.

A string's *span* is its address and its length. Whoever has spans keeps their memory alive.
"""

import secrets
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, move, record, view, word_at
from coltile.devices.jit import Loop, address

Spans: TypeAlias = NDArray[np.int64]

LABEL_SET = record(
    "labels",
    "spans_address",
    "slots_address",  # A hash table, at most half full, of half a hash and one more than a label's number.
    "slot_bits",
    "seed",  # Random, so that no file can be made to collide.
)
_FIRST_LABELS = 512
_NUMBER_MASK = 0xFFFFFFFF
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def spans_of(labels: pa.Array) -> Spans:
    """Of large strings or large binaries without nulls."""
    spans = np.empty((len(labels), 2), np.int64)
    if len(labels):
        _, offsets, text = labels.buffers()
        ends = np.frombuffer(offsets, np.int64, len(labels) + 1, WORD_BYTES * labels.offset)
        spans[:, 0], spans[:, 1] = ends[:-1] + (text.address if text else 0), np.diff(ends)
    return spans


def copied(spans: Spans, type: pa.DataType) -> pa.Array:
    """An array of large strings or large binaries."""
    offsets = np.zeros(len(spans) + 1, np.int64)
    np.cumsum(spans[:, 1], out=offsets[1:])
    text = pa.allocate_buffer(int(offsets[-1]))
    _copying()(address(spans), len(spans), text.address)
    return pa.Array.from_buffers(type, len(spans), [None, pa.py_buffer(offsets), text])


def taken(labels: pa.ChunkedArray, places: NDArray[Any]) -> pa.Array:
    """Arrow's `take` would first join the chunks."""
    spans = np.concatenate([np.empty((0, 2), np.int64), *map(spans_of, labels.chunks)])
    return copied(spans.take(places, axis=0), labels.type)


class LabelSet:
    """Distinct labels, numbered as they come. An array whose labels are all new is shared, not copied."""

    nbytes: int
    _count: int
    _is_indexed: bool

    def __init__(self, type: pa.DataType, expected: int = _FIRST_LABELS) -> None:
        self._type = type
        self._record = np.array([(0, 0, 0, 0, secrets.randbits(63))], LABEL_SET)
        self.record_at = address(self._record)
        self._clear(expected, is_indexed=True)

    def __len__(self) -> int:
        return self._count

    @property
    def labels(self) -> pa.ChunkedArray:
        return pa.chunked_array(self._parts, self._type)

    def find(self, labels: pa.Array) -> NDArray[np.int32]:
        """The number of each, or -1."""
        return self._numbers(spans_of(labels), adds=False)

    def add(self, labels: pa.Array, wanted: NDArray[np.bool_] | None = None) -> NDArray[np.int32]:
        """Take in those that are new and `wanted`. Returns the number of each, or -1 where it is not wanted."""
        places = np.arange(len(labels)) if wanted is None else np.flatnonzero(wanted)
        new, numbers = spans_of(labels).take(places, axis=0), np.full(len(labels), -1, np.int32)
        if self._is_indexed:
            numbers[places] = self._numbers(new, adds=True)
            new = self._spans[self._count : self._record["labels"][0]]
        else:
            numbers[places] = np.arange(self._count, self._count + len(new))
        if len(new):
            # A slice would keep all of its array alive.
            if len(new) < len(labels) or labels.get_total_buffer_size() > labels.nbytes + len(labels) + WORD_BYTES:
                labels = copied(new, labels.type)
                new[:] = spans_of(labels)
            self._parts.append(labels.view(self._type))
            self._count, self.nbytes = self._count + len(new), self.nbytes + labels.get_total_buffer_size()
        return numbers

    def add_all(self, parts: list[pa.Array], wanted: NDArray[np.bool_]) -> NDArray[np.int32]:
        """`add` for arrays end to end. The list is emptied, so that each can be freed before the next is copied."""
        numbers = [np.empty(0, np.int32)]
        while parts:
            own, wanted = np.split(wanted, [len(parts[0])])
            numbers.append(self.add(parts.pop(0), own))
        return np.concatenate(numbers)

    def keep(self, wanted: NDArray[np.bool_], is_indexed: bool) -> NDArray[np.int32]:
        """Let go of the others, and return the new numbers. Without its index, it takes every label for new."""
        parts = self._parts
        self._clear(int(wanted.sum()) if is_indexed else 0, is_indexed)
        return self.add_all(parts, wanted)

    def _clear(self, expected: int, is_indexed: bool) -> None:
        self._parts: list[pa.Array] = []
        self._count, self.nbytes, self._is_indexed = 0, 0, is_indexed
        self._index(np.empty((0, 2), np.int64), expected)

    def _index(self, spans: Spans, expected: int) -> None:
        slot_bits = (2 * max(expected, 1) - 1).bit_length()
        self._spans, self._slots = np.empty((1 << slot_bits - 1, 2), np.int64), np.zeros(1 << slot_bits, np.int64)
        self._record[0] = 0, address(self._spans), address(self._slots), slot_bits, self._record["seed"][0]
        self._numbers(spans, adds=True)

    def _numbers(self, spans: Spans, adds: bool) -> NDArray[np.int32]:
        numbers, done = np.empty(len(spans), np.int32), 0
        while done < len(spans):
            if adds and self._record["labels"][0] == len(self._spans):
                self._index(self._spans, 2 * len(self._spans))
            done = _numbering()(self.record_at, address(spans), done, len(spans), address(numbers), adds)
        return numbers


@jit.subroutine
def _piece(text: Any, at: int, left: int) -> Any:
    """Up to a word of the `left` bytes at a place."""
    if left >= WORD_BYTES:
        return word_at(text, at)
    word = 0
    for place in range(left):
        word |= text[np.uint64(at + place)] << 8 * place
    return word


@jit.subroutine
def _are_equal(first: Any, second: Any) -> bool:
    size, passed = len(first), 0
    if size != len(second):
        return False
    while passed < size and _piece(first, passed, size - passed) == _piece(second, passed, size - passed):
        passed += WORD_BYTES
    return passed >= size


@jit.subroutine
def number_in(known: Any, start: int, size: int, adds: int) -> Any:
    """One more than the number of a span's string in a `LABEL_SET`, or 0. One that it `adds` to has room."""
    text, hash = view(start, size, np.uint8), np.uint64(known.seed + size)
    for passed in range(0, size + 1, WORD_BYTES):
        hash = (hash ^ (hash >> np.uint64(32)) ^ np.uint64(_piece(text, passed, size - passed))) * _MULTIPLIER
    hash = (hash ^ (hash >> np.uint64(32))) * _MULTIPLIER
    slots = view(known.slots_address, 1 << known.slot_bits, np.int64)
    spans = view(known.spans_address, len(slots), np.int64)
    slot, tag = hash >> np.uint64(64 - known.slot_bits), np.int64(hash) << 32
    while slots[slot]:
        number = slots[slot] & _NUMBER_MASK
        if slots[slot] - number == tag:
            label = view(spans[2 * number - 2], spans[2 * number - 1], np.uint8)
            if _are_equal(text, label):
                return number
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    if not adds:
        return 0
    spans[2 * known.labels], spans[2 * known.labels + 1] = start, size
    known.labels += 1
    slots[slot] = tag + known.labels
    return known.labels


@jit.kernel
def _numbering() -> Loop:
    def number(set_at: int, spans_at: int, first: int, count: int, out_at: int, adds: int) -> int:
        """Returns where it has stopped, which is early if the set is full."""
        known = view(set_at, 1, LABEL_SET)[0]
        spans, out = view(spans_at, 2 * count, np.int64), view(out_at, count, np.int32)
        for place in range(first, count):
            if adds and 2 * known.labels == 1 << known.slot_bits:
                return place
            out[place] = number_in(known, spans[2 * place], spans[2 * place + 1], adds) - 1
        return count

    return number


@jit.kernel
def _copying() -> Loop:
    def copy(spans_at: int, count: int, out_at: int) -> None:
        spans = view(spans_at, 2 * count, np.int64)
        for place in range(count):
            size = spans[2 * place + 1]
            move(view(out_at, size, np.uint8), view(spans[2 * place], size, np.uint8))
            out_at += size

    return copy
