"""Memory that one load of pages after another reuses.

A load streams megabytes through the processor's caches, so each library that Python calls next starts cold, and
holds the GIL for tens of microseconds. With a room at hand, a load calls no allocator.
"""

import numpy as np

from coltile.devices.buffers import WORD_BYTES
from coltile.devices.jit import address
from coltile.io.filesystem.ranges import pooled_bytes
from coltile.io.parquet.pages.table import COMPRESSED, PAGE

_GROWTH = 8
"""Loads differ a little, so a room is larger than asked by one part in this many."""


class Block:
    """Unset bytes. Kernels take their address, and libraries the array or a view of it."""

    __slots__ = "array", "at", "view"

    def __init__(self, size: int) -> None:
        self.array = pooled_bytes(size)
        self.at, self.view = address(self.array), self.array.data


class Records:
    """Unset `PAGE`s, and as many `COMPRESSED`s."""

    __slots__ = "capacity", "compressed", "compressed_at", "pages", "pages_at"

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pages = np.empty((capacity, PAGE.itemsize // WORD_BYTES), np.int64)
        compressed = np.empty(capacity * COMPRESSED.itemsize // WORD_BYTES, np.int64)
        self.compressed = compressed.data
        """As words."""
        self.pages_at, self.compressed_at = address(self.pages), address(compressed)


class Room:
    """For one load at a time. What it held is lost when it grows."""

    __slots__ = "_block", "_records"

    def __init__(self) -> None:
        self._block: Block | None = None
        self._records: Records | None = None

    def block(self, size: int) -> Block:
        if self._block is None or len(self._block.view) < size:
            # The old one goes first.
            self._block = None
            self._block = Block(size + size // _GROWTH)
        return self._block

    def records(self, capacity: int) -> Records:
        if self._records is None or self._records.capacity < capacity:
            self._records = Records(capacity)
        return self._records
