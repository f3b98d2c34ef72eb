"""The ring of pinned memory that lets an upload return before the device has its bytes."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from coltile.devices.cuda.parcels import Parcel
from tileplan import align_up

STAGING_BYTES = 16 * 2**20
"""The most pinned host memory of one ring. There are as many rings as threads have ever uploaded at once."""
SENDERS = 3
"""How many of a task's reading threads upload at once. One alone cannot fill the bus."""
_RINGS_IN_A_BUDGET = 64
_LEAST_RING_BYTES = 2**10

# An array goes in pieces, so that the host fills one while the device drains another.
_PIECES_PER_RING = 8
_PIECE_ALIGNMENT = 64
_MAX_PENDING_COPIES = 512


def ring_bytes_of(budget: int) -> int:
    """A power of two, to which CuPy would round it up."""
    return min(1 << max(budget // _RINGS_IN_A_BUDGET, _LEAST_RING_BYTES).bit_length() - 1, STAGING_BYTES)


class Event(Protocol):
    def synchronize(self) -> None:
        """Wait until the copy has ended."""


class StagingRing:
    """Reuses a buffer, waiting only for the copies that it is about to overwrite. One thread at a time.

    ``start_copy(staged, target, offset)`` queues a copy of part of the buffer to a byte offset in `target`.
    """

    def __init__(
        self, buffer: NDArray[np.uint8], start_copy: Callable[[NDArray[np.uint8], Any, int], Event]
    ) -> None:
        self._buffer = buffer
        self._start_copy = start_copy
        # Positions only grow: position p is byte p % len(buffer).
        self._head = 0
        self._pending: deque[tuple[int, Event]] = deque()

    @property
    def nbytes(self) -> int:
        return len(self._buffer)

    def drain(self) -> None:
        """Wait until the buffer can be freed."""
        while self._pending:
            self._pending.popleft()[1].synchronize()

    def send(self, parcel: Parcel, target: Any) -> None:
        """Queue the copy of a parcel to `target`. On return, its arrays are no longer needed."""
        capacity = len(self._buffer)
        piece_bytes = capacity // _PIECES_PER_RING
        for offset in range(0, parcel.size, piece_bytes):
            size = min(piece_bytes, parcel.size - offset)
            position = self._reserve(size)
            staged = self._buffer[position % capacity :][:size]
            parcel.read_into(staged, offset)
            self._pending.append((position, self._start_copy(staged, target, offset)))

    def _reserve(self, size: int) -> int:
        capacity = len(self._buffer)
        start = align_up(self._head, _PIECE_ALIGNMENT)
        if start % capacity + size > capacity:
            start = align_up(start, capacity)
        self._head = start + size
        pending = self._pending
        while pending and (pending[0][0] + capacity < self._head or len(pending) >= _MAX_PENDING_COPIES):
            pending[0][1].synchronize()
            pending.popleft()
        return start
