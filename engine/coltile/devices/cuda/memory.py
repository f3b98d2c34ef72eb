"""A card's memory: the pools that arrays come from, and how they get there.

Many arrays cross in one transfer, through a ring of pinned memory.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from coltile.devices import Array
from tileplan import align_up

ALIGNMENT = 16
"""The widest access of a kernel."""
_MOST_TRANSFER_BYTES = 1 << 28

STAGING_BYTES = 16 * 2**20
"""The most pinned host memory of one ring. There are as many rings as threads have ever copied at once."""
SENDERS = 3
"""How many of a task's reading threads upload at once. One alone cannot fill the bus."""
_RINGS_IN_A_BUDGET = 64
_LEAST_RING_BYTES = 2**10

# An array goes in pieces, so that the host fills one while the device drains another.
_PIECES_PER_RING = 8
_PIECE_ALIGNMENT = 64
_MAX_PENDING_COPIES = 512

_SIZE_BITS = 4
"""Sizes share a pool if they agree in this many leading bits, and so differ by less than an eighth."""


def transfers_of(arrays: Iterable[Array]) -> Iterator[list[Array]]:
    """Runs of arrays for one transfer each. It needs a copy, which must not double a large table."""
    run: list[Array] = []
    run_bytes = 0
    for array in arrays:
        if run and run_bytes + array.nbytes > _MOST_TRANSFER_BYTES:
            yield run
            run, run_bytes = [], 0
        run.append(array)
        run_bytes += array.nbytes
    if run:
        yield run


class StagingBuffer:
    """Flat arrays laid end to end in one array of bytes. It holds those that are `put`, without copying them."""

    def __init__(self) -> None:
        self.size = 0
        self._places: list[tuple[int, int, DTypeLike]] = []
        self._starts: list[int] = []
        self._contents: list[NDArray[np.uint8]] = []

    @classmethod
    def of(cls, arrays: Iterable[NDArray[Any]]) -> "StagingBuffer":
        buffer = cls()
        for array in arrays:
            buffer.put(array)
        return buffer

    def reserve(self, items: int, dtype: DTypeLike) -> int:
        """Make room for an array, and return the offset of its first byte."""
        start = self.size + -self.size % ALIGNMENT
        self.size = start + items * np.dtype(dtype).itemsize
        self._places.append((start, self.size, dtype))
        return start

    def put(self, array: NDArray[Any]) -> int:
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        start = self.reserve(array.size, array.dtype)
        self._starts.append(start)
        self._contents.append(array.reshape(-1).view(np.uint8))
        return start

    def read_into(self, out: NDArray[np.uint8], offset: int) -> None:
        """Copy the bytes from `offset` on. Those between the arrays are left as they are."""
        stop = offset + len(out)
        for number in range(max(bisect_right(self._starts, offset) - 1, 0), bisect_right(self._starts, stop - 1)):
            start, content = self._starts[number], self._contents[number]
            part = content[max(offset - start, 0) : stop - start]
            out[max(start - offset, 0) :][: len(part)] = part

    def arrays(self, data: Array) -> list[Array]:
        """Views of its bytes, on the host or the device."""
        return [data[start:stop].view(dtype) for start, stop, dtype in self._places]


def ring_bytes_of(budget: int) -> int:
    """A power of two, to which CuPy would round it up."""
    return min(1 << max(budget // _RINGS_IN_A_BUDGET, _LEAST_RING_BYTES).bit_length() - 1, STAGING_BYTES)


class Event(Protocol):
    def synchronize(self) -> None:
        """Wait until the copy has ended."""


class StagingRing:
    """Reuses a buffer, waiting only for the copies that it is about to overwrite. One thread at a time.

    ``start_copy(staged, pointer, offset, to_host)`` queues a copy between part of the buffer and the device.
    """

    def __init__(
        self, buffer: NDArray[np.uint8], start_copy: Callable[[NDArray[np.uint8], Any, int, bool], Event]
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

    def send(self, arrays: StagingBuffer, target: Any) -> None:
        """Queue the copy of some arrays to `target`. On return, they are no longer needed."""
        capacity = len(self._buffer)
        piece_bytes = capacity // _PIECES_PER_RING
        for offset in range(0, arrays.size, piece_bytes):
            size = min(piece_bytes, arrays.size - offset)
            position = self._reserve(size)
            staged = self._buffer[position % capacity :][:size]
            arrays.read_into(staged, offset)
            self._pending.append((position, self._start_copy(staged, target, offset, False)))

    def receive(self, source: Any, out: NDArray[np.uint8]) -> None:
        """Copy bytes from the device, after the work that is queued there."""
        capacity = len(self._buffer)
        piece_bytes = capacity // _PIECES_PER_RING
        arriving: deque[tuple[Event, NDArray[np.uint8], int]] = deque()

        def unload() -> None:
            copied, staged, offset = arriving.popleft()
            copied.synchronize()
            out[offset : offset + len(staged)] = staged

        for offset in range(0, len(out), piece_bytes):
            if len(arriving) == _PIECES_PER_RING // 2:
                unload()
            size = min(piece_bytes, len(out) - offset)
            position = self._reserve(size)
            staged = self._buffer[position % capacity :][:size]
            copied = self._start_copy(staged, source, offset, True)
            self._pending.append((position, copied))
            arriving.append((copied, staged, offset))
        while arriving:
            unload()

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


class Transfer:
    """Bytes that are being copied to the device, beside the work of tasks."""

    def __init__(self, cupy: Any, stream: Any, data: Array) -> None:
        self._cupy, self._stream, self._data, self._copied = cupy, stream, [data], stream.record()

    @contextmanager
    def taken(self) -> Iterator[Array]:
        """Once only. Work that is queued inside the block comes after the copy, and may read the bytes."""
        data, current = self._data.pop(), self._cupy.cuda.get_current_stream()
        current.wait_event(self._copied)
        try:
            yield data
        finally:
            # The pool will give its memory to a later copy.
            self._stream.wait_event(current.record())


class Pools:
    """A pool cuts a small array from any free block, and gives a block back only when it is wholly free.

    So a kept result could hold a block a thousand times its size, which dask-cuda neither counts nor spills.
    Kept results therefore come from a pool for each class of sizes. Callers have selected the card.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._default = cupy.cuda, cupy.get_default_memory_pool()
        self._kept: defaultdict[int, Any] = defaultdict(cupy.cuda.MemoryPool)

    def keeping(self) -> AbstractContextManager[object]:
        """A block in which this thread's new arrays are for keeping. Another allocator, such as RMM's, stays."""
        is_default = self._cuda.get_allocator() == self._default.malloc
        block: AbstractContextManager[object] = (
            self._cuda.using_allocator(self._allocate) if is_default else nullcontext()
        )
        return block

    def _allocate(self, size: int) -> Any:
        low_bits = max(size.bit_length() - _SIZE_BITS, 9)
        pool = self._kept[size >> low_bits << low_bits]
        try:
            return pool.malloc(size)
        except self._cuda.memory.OutOfMemoryError:
            self.free_all_blocks()
            return pool.malloc(size)

    def _all(self) -> list[Any]:
        return [self._default, *self._kept.values()]

    def used_bytes(self) -> int:
        return sum(pool.used_bytes() for pool in self._all())

    def free_bytes(self) -> int:
        return sum(pool.free_bytes() for pool in self._all())

    def free_all_blocks(self) -> None:
        for pool in self._all():
            pool.free_all_blocks()
