"""The ring of pinned memory that lets an upload return before the device has its bytes."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tileplan import align_up

STAGING_BYTES = 16 * 2**20
"""The pinned host memory of one ring. There are as many rings as threads have ever uploaded at once."""

# An array goes in pieces, so that the host fills one while the device drains another.
_PIECES_PER_RING = 8
_PIECE_ALIGNMENT = 64
_MAX_PENDING_COPIES = 512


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

    def send(self, data: NDArray[np.uint8], target: Any) -> None:
        """Queue the copy of `data` to `target`. On return, `data` is no longer needed."""
        capacity = len(self._buffer)
        piece_bytes = capacity // _PIECES_PER_RING
        for offset in range(0, len(data), piece_bytes):
            piece = data[offset : offset + piece_bytes]
            position = self._reserve(len(piece))
            staged = self._buffer[position % capacity :][: len(piece)]
            staged[:] = piece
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
