"""Number and copy strings where they lie. Arrow's own hash tables copy the text, and do so for each call.

A string's *span* is its address and its length. Whoever has spans keeps their memory alive.
"""

import ctypes
import math
import secrets
import threading
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.arrow import host_array, host_values
from coltile.devices.addresses import WORD_BYTES, address, record
from coltile.devices.forms import Kernels

Spans: TypeAlias = NDArray[np.int64]

STRING_SET = record(
    "strings",
    "spans_address",
    "slots_address",  # A hash table, at most half full, of half a hash and one more than a string's number.
    "slot_bits",
    "seed",  # Random, so that no file can be made to collide.
)
_FIRST_STRINGS = 512
_MOST_PLAIN_BYTES = 1 << 20
_HASHING_SECONDS, _COPYING_SECONDS = 1e-7, 1e-6
"""What the plain forms take for a string."""
_KERNELS = Kernels("coltile.binning.search.string_kernels", compile_seconds=1)
_hashing = threading.Lock()


def spans_of(strings: pa.Array) -> Spans:
    """Of large strings or large binaries without nulls."""
    spans = np.empty((len(strings), 2), np.int64)
    if len(strings):
        _, offsets, text = strings.buffers()
        ends = np.frombuffer(offsets, np.int64, len(strings) + 1, WORD_BYTES * strings.offset)
        spans[:, 0], spans[:, 1] = ends[:-1] + (text.address if text else 0), np.diff(ends)
    return spans


def copied(spans: Spans, type: pa.DataType) -> pa.Array:
    """An array of large strings or large binaries."""
    offsets = np.zeros(len(spans) + 1, np.int64)
    np.cumsum(spans[:, 1], out=offsets[1:])
    text = pa.allocate_buffer(int(offsets[-1]))
    if _KERNELS.pay_off(_COPYING_SECONDS * len(spans)):
        from coltile.binning.search.string_kernels import copying

        copying()(address(spans), len(spans), text.address)
    else:
        for (start, size), offset in zip(spans.tolist(), offsets.tolist(), strict=False):
            ctypes.memmove(text.address + offset, start, size)
    return pa.Array.from_buffers(type, len(spans), [None, pa.py_buffer(offsets), text])


def taken(strings: pa.ChunkedArray, places: NDArray[Any]) -> pa.Array:
    """Arrow's `take` would first join the chunks."""
    spans = np.concatenate([np.empty((0, 2), np.int64), *map(spans_of, strings.chunks)])
    return copied(spans.take(places, axis=0), strings.type)


class StringSet:
    """Distinct strings, numbered as they come. An array whose strings are all new is shared, not copied.

    A small set leaves the numbering to Arrow, and gets its own hash table once the kernels pay off.
    """

    nbytes: int
    _count: int
    _is_indexed: bool

    def __init__(self, type: pa.DataType, expected: int = _FIRST_STRINGS) -> None:
        self._type = type
        self._record = np.array([(0, 0, 0, 0, secrets.randbits(63))], STRING_SET)
        self._has_table = False
        self._clear(expected, is_indexed=True)

    def __len__(self) -> int:
        return self._count

    @property
    def strings(self) -> pa.ChunkedArray:
        return pa.chunked_array(self._parts, self._type)

    @property
    def record_at(self) -> int:
        """The address of its `STRING_SET`, which is up to date from now on."""
        self._make_table()
        return address(self._record)

    def find(self, strings: pa.Array) -> NDArray[np.int32]:
        """The number of each, or -1."""
        if self._uses_table(strings):
            return self._numbers(spans_of(strings), adds=False)
        numbers, _ = self._numbered_by_arrow(strings)
        return np.where(numbers < self._count, numbers, np.int32(-1))

    def add(self, strings: pa.Array, wanted: NDArray[np.bool_] | None = None) -> NDArray[np.int32]:
        """Take in those that are new and `wanted`. Returns the number of each, or -1 where it is not wanted."""
        places = np.arange(len(strings)) if wanted is None else np.flatnonzero(wanted)
        numbers = np.full(len(strings), -1, np.int32)
        if self._is_indexed and not self._uses_table(strings):
            numbers[places], fresh = self._numbered_by_arrow(strings.take(host_array(places)))
            self._append(fresh)
            return numbers
        new = spans_of(strings).take(places, axis=0)
        if self._is_indexed:
            numbers[places] = self._numbers(new, adds=True)
            new = self._spans[self._count : self._record["strings"][0]]
        else:
            numbers[places] = np.arange(self._count, self._count + len(new))
        if len(new):
            # A slice would keep all of its array alive.
            if (
                len(new) < len(strings)
                or strings.get_total_buffer_size() > strings.nbytes + len(strings) + WORD_BYTES
            ):
                strings = copied(new, strings.type)
                new[:] = spans_of(strings)
            self._append(strings)
        return numbers

    def add_all(self, parts: list[pa.Array], wanted: NDArray[np.bool_]) -> NDArray[np.int32]:
        """`add` for arrays end to end. The list is emptied, so that each can be freed before the next is copied."""
        numbers = [np.empty(0, np.int32)]
        while parts:
            own, wanted = np.split(wanted, [len(parts[0])])
            numbers.append(self.add(parts.pop(0), own))
        return np.concatenate(numbers)

    def keep(self, wanted: NDArray[np.bool_], is_indexed: bool) -> NDArray[np.int32]:
        """Let go of the others, and return the new numbers. Without its index, it takes every string for new."""
        parts = self._parts
        self._clear(int(wanted.sum()) if is_indexed else 0, is_indexed)
        return self.add_all(parts, wanted)

    def _clear(self, expected: int, is_indexed: bool) -> None:
        self._parts: list[pa.Array] = []
        self._count, self.nbytes, self._is_indexed = 0, 0, is_indexed
        self._expected = expected
        if self._has_table:
            self._index(np.empty((0, 2), np.int64), expected)

    def _append(self, strings: pa.Array) -> None:
        if len(strings):
            self._parts.append(strings.view(self._type))
            self._count, self.nbytes = self._count + len(strings), self.nbytes + strings.get_total_buffer_size()

    def _numbered_by_arrow(self, strings: pa.Array) -> tuple[NDArray[np.int32], pa.Array]:
        """The numbers that `add` would give, and a copy of the strings that are new."""
        encoded = pa.concat_arrays([*self._parts, strings.view(self._type)]).dictionary_encode()
        return host_values(encoded.indices)[self._count :], pa.concat_arrays([encoded.dictionary[self._count :]])

    def _uses_table(self, strings: pa.Array) -> bool:
        if not self._has_table:
            # No budget has room for Arrow's copies of much text.
            is_small = self.nbytes + strings.nbytes <= _MOST_PLAIN_BYTES
            if _KERNELS.pay_off(_HASHING_SECONDS * (self._count + len(strings)) if is_small else math.inf):
                self._make_table()
        return self._has_table

    def _make_table(self) -> None:
        # Threads may share a set in which they only `find`.
        with _hashing:
            if not self._has_table:
                known = map(spans_of, self._parts if self._is_indexed else [])
                spans = np.concatenate([np.empty((0, 2), np.int64), *known])
                self._index(spans, max(self._expected, len(spans)))
                self._has_table = True

    def _index(self, spans: Spans, expected: int) -> None:
        slot_bits = (2 * max(expected, 1) - 1).bit_length()
        self._spans, self._slots = np.empty((1 << slot_bits - 1, 2), np.int64), np.zeros(1 << slot_bits, np.int64)
        self._record[0] = 0, address(self._spans), address(self._slots), slot_bits, self._record["seed"][0]
        self._numbers(spans, adds=True)

    def _numbers(self, spans: Spans, adds: bool) -> NDArray[np.int32]:
        from coltile.binning.search.string_kernels import numbering

        numbers, done = np.empty(len(spans), np.int32), 0
        while done < len(spans):
            if adds and self._record["strings"][0] == len(self._spans):
                self._index(self._spans, 2 * len(self._spans))
            done = numbering()(address(self._record), address(spans), done, len(spans), address(numbers), adds)
        return numbers
