"""The state of the imitated card: its streams, its memory and what has been asked of it.

Work is really done at once. A stream only numbers it, and remembers how much of it the host has waited for.
"""

import gc
import os
import sys
import threading
import time
import weakref
from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

CARD_BYTES = 16 * 2**30
BLOCK_BYTES = 512


class StreamError(AssertionError):
    """On a card this would be a race, or work on whichever device happens to be current."""


class OutOfMemoryError(MemoryError):
    pass


class CudaError(RuntimeError):
    def __init__(self, status: int, name: str = "") -> None:
        super().__init__(status, name)
        self.status = status


@dataclass(eq=False)
class Counts:
    """What all threads asked of the card."""

    kernels: Counter[str] = field(default_factory=Counter)
    """Launches by name. A call of an array function counts as one, under its own name."""
    uploads: int = 0
    downloads: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    waits: int = 0
    """The times that the host stopped for queued work. A download is one, and so is `int(array)`."""
    peak_bytes: int = 0
    """The most that arrays held at once, beyond what they held at the start."""
    pinned_bytes: int = 0
    """Pinned host memory that was allocated."""
    pageable_bytes: int = 0
    """What was downloaded to memory that is not pinned."""
    streams: set["Stream"] = field(default_factory=set)
    start_bytes: int = 0

    @property
    def launches(self) -> int:
        return self.kernels.total()


class Stream:
    """No stream waits for another by itself, and each thread has its own default one: the strictest setting."""

    ptr = 1

    def __init__(self, null: bool = False, non_blocking: bool = False) -> None:
        self.issued = self.finished = 0
        self.follows: dict[Stream, int] = {}

    def __enter__(self) -> "Stream":
        thread.streams.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        if thread.streams.pop() is not self:
            raise StreamError("a stream was left in another order, or thread, than it was entered")

    @property
    def done(self) -> bool:
        return self.finished == self.issued

    def is_after(self, other: "Stream", work: int) -> bool:
        return other is self or work <= max(other.finished, self.follows.get(other, 0))

    def record(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        for stream, work in event.marks.items():
            self.follows[stream] = max(self.follows.get(stream, 0), work)

    def synchronize(self) -> None:
        self.record().synchronize()


class Event:
    def __init__(self, block: bool = False, disable_timing: bool = False) -> None:
        self.marks: dict[Stream, int] = {}

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self.marks = {**stream.follows, stream: stream.issued}
        self.seconds = time.perf_counter()

    @property
    def done(self) -> bool:
        return all(stream.finished >= work for stream, work in self.marks.items())

    def synchronize(self) -> None:
        with card.lock:
            card.count(waits=int(not self.done))
            for stream, work in self.marks.items():
                stream.finished = max(stream.finished, work)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams = [Stream()]
        self.devices: list[int] = []
        """The card that each open `Device` block will go back to."""
        self.context: int | None = None
        self.allocator = None


def current_stream() -> Stream:
    return thread.streams[-1]


@dataclass(eq=False)
class _Block:
    size: int
    stream: Stream
    room: int

    def entry(self) -> tuple[int, int, "_Block"]:
        return self.room, id(self), self


class Pool:
    """As in CuPy, an array is cut from the tightest free room on its stream, and only whole blocks go back."""

    def __init__(self) -> None:
        self._rooms: defaultdict[Stream, list[tuple[int, int, _Block]]] = defaultdict(list)
        self._held_bytes = self._used_bytes = 0
        self.returned: deque[tuple[_Block, int]] = deque()
        """A finalizer can interrupt any of the methods, so it leaves its work here."""
        card.pools.add(self)

    def malloc(self, nbytes: int) -> "Memory":
        return Memory(nbytes, self)

    def cut(self, stream: Stream, size: int) -> _Block:
        with self._settled():
            rooms = self._rooms[stream]
            if (place := bisect_left(rooms, (size,))) < len(rooms):
                block = rooms[place][2]
            else:
                block = _Block(size, stream, 0)
                self._held_bytes += size
                self._used_bytes += size
                return block
            self._change_room(block, -size)
            return block

    def _change_room(self, block: _Block, size: int) -> None:
        rooms = self._rooms[block.stream]
        if block.room:
            del rooms[bisect_left(rooms, block.entry()[:2])]
        block.room += size
        self._used_bytes -= size
        if block.room:
            insort(rooms, block.entry())

    @contextmanager
    def _settled(self) -> Iterator[None]:
        with card.lock:
            while self.returned:
                self._change_room(*self.returned.popleft())
            yield

    def used_bytes(self) -> int:
        with self._settled():
            return self._used_bytes

    def free_bytes(self) -> int:
        with self._settled():
            return self._held_bytes - self._used_bytes

    def free_all_blocks(self) -> None:
        with self._settled():
            for rooms in self._rooms.values():
                self._held_bytes -= sum(room for room, _, block in rooms if room == block.size)
                rooms[:] = [entry for entry in rooms if entry[0] < entry[2].size]


class Memory:
    """The bytes of an array. Once freed, they serve a later one on the stream that allocated them."""

    size = 0

    def __init__(self, nbytes: int, pool: Pool) -> None:
        self.home = current_stream()
        self.written = self.home, 0
        self.used: dict[Stream, int] = {}
        if size := card.allocate(-(-nbytes // BLOCK_BYTES) * BLOCK_BYTES):
            self.pool, self.block, self.size = pool, pool.cut(self.home, size), size

    def __del__(self) -> None:
        if self.size and card is not None:
            self.pool.returned.append((self.block, self.size))
            card.free(self)


class Card:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.used_bytes = 0
        self.watchers: list[Counts] = []
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.reset()

    def reset(self, total_bytes: int = CARD_BYTES) -> None:
        self.total_bytes = total_bytes
        self.process = os.getpid()
        for pool in list(self.pools):
            pool.free_all_blocks()
        self.freed_early = 0
        self.contexts: set[int] = set()
        self.host_ratios: list[float] = []
        """For each of XGBoost's external-memory matrices, the share that would stay on the host."""

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise CudaError(3, "cudaErrorInitializationError: CUDA does not survive a fork")

    def check_caller(self) -> None:
        self.check_process()
        if not thread.devices and _called_by_product():
            raise StreamError("the card was used outside backend.activate()")

    def count(self, **amounts: int) -> None:
        with self.lock:
            for counts in self.watchers:
                for name, amount in amounts.items():
                    setattr(counts, name, getattr(counts, name) + amount)

    def queue(self, kernel: str | None, reads: Iterable[Memory], writes: Iterable[Memory] = ()) -> None:
        """Put a launch, or a copy, on the current stream."""
        self.check_caller()
        stream, writes = current_stream(), list(writes)
        with self.lock:
            stream.issued += 1
            for memory in (*reads, *writes):
                if not stream.is_after(*memory.written):
                    raise StreamError("an array was used without a wait for the stream or thread that wrote it")
                memory.used[stream] = stream.issued
            for memory in writes:
                if not all(stream.is_after(*use) for use in memory.used.items()):
                    raise StreamError("an array was written without a wait for a stream or thread that reads it")
                memory.written = stream, stream.issued
            for counts in self.watchers:
                counts.streams.add(stream)
                counts.kernels.update([kernel] if kernel else [])

    def allocate(self, size: int) -> int:
        self.check_process()
        if self.used_bytes + size > self.total_bytes:
            gc.collect()
        with self.lock:
            if self.used_bytes + size > self.total_bytes:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            self.used_bytes += size
            for counts in self.watchers:
                counts.peak_bytes = max(counts.peak_bytes, self.used_bytes - counts.start_bytes)
        return size

    def free(self, memory: Memory) -> None:
        with self.lock:
            self.used_bytes -= memory.size
            self.freed_early += not all(memory.home.is_after(*use) for use in memory.used.items())

    def held_bytes(self) -> int:
        """What the pools have taken of the card, in use or not."""
        return sum(pool.used_bytes() + pool.free_bytes() for pool in list(self.pools))

    def check_frees(self) -> None:
        """A finalizer cannot raise, so this is asked afterwards."""
        early, self.freed_early = self.freed_early, 0
        if early:
            raise StreamError(f"{early} arrays went back to the pool while another stream was still using them")


def _called_by_product() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__package__, "numpy")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("coltile")


@contextmanager
def counting() -> Iterator[Counts]:
    """Count what is asked of the card inside the block."""
    counts = Counts(start_bytes=card.used_bytes)
    card.watchers.append(counts)
    try:
        yield counts
    finally:
        card.watchers.remove(counts)


thread = _Thread()
card = Card()
default_pool = Pool()


def get_allocator():
    return thread.allocator or default_pool.malloc


@contextmanager
def using_allocator(allocator) -> Iterator[None]:
    outer, thread.allocator = thread.allocator, allocator
    try:
        yield
    finally:
        thread.allocator = outer
