"""A real GPU, reached through CuPy. No other module of the backend touches CuPy by name."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices.backend import Array
from coltile.devices.cuda.parcels import Parcel
from coltile.devices.cuda.runtime import BLOCK_THREADS, Delivery, Kernel, Runtime
from coltile.devices.cuda.staging import STAGING_BYTES, Event, StagingRing
from coltile.errors import BudgetError, DeviceError
from coltile.errors.remedies import Message, Remedy

# Several times what is resident at once, so that the hardware evens out blocks of unequal cost.
_BLOCKS_PER_MULTIPROCESSOR = 32

_SLACK_SHARE = 8

# The status has this number in both the runtime and the driver.
_OUT_OF_MEMORY = 2

_INSTALL = (
    'run `pip install ".[cuda12]"` or `pip install ".[cuda13]"` in a coltile checkout, '
    'whichever matches the NVIDIA driver, or use device="cpu"'
)


def open_runtime(index: int) -> Runtime:
    """Open a visible GPU, or raise a DeviceError that says what is lacking."""
    count, problem = _probe()
    if problem:
        raise DeviceError(f"cannot use cuda:{index}: {problem}")
    if index >= count:
        raise DeviceError(
            f"there is no GPU cuda:{index}: this process sees {count}, numbered from 0. "
            'Check CUDA_VISIBLE_DEVICES, or use device="cpu"'
        )
    import cupy

    try:
        return CupyRuntime(index, cupy)
    except RuntimeError as error:
        raise DeviceError(f'cannot open cuda:{index} ({error}): free it, or use device="cpu"') from error


@cache
def _probe() -> tuple[int, str]:
    """The number of GPUs, or why none can be used. Cached because device="auto" asks for every job."""
    try:
        import cupy
    except (ImportError, OSError, RuntimeError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if absent else f"does not load ({str(error).strip()})"
        return 0, f"CuPy {state}; {_INSTALL}"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except (OSError, RuntimeError) as error:
        return 0, f'there is no GPU with a working driver ({error}); check nvidia-smi, or use device="cpu"'
    try:
        # CuPy loads the compiler late, which would otherwise fail in the middle of a job.
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        return 0, f"CuPy finds no CUDA compiler ({error}); {_INSTALL}"
    return count, ""


class _ThreadState(threading.local):
    active = False
    start_bytes = 0
    """What the pool's arrays held when the thread began its work."""
    ring_bytes = STAGING_BYTES


class _Delivery:
    def __init__(self, cupy: Any, stream: Any, data: Array) -> None:
        self._cupy, self._stream, self._data, self._copied = cupy, stream, [data], stream.record()

    @contextmanager
    def taken(self) -> Iterator[Array]:
        data, current = self._data.pop(), self._cupy.cuda.get_current_stream()
        current.wait_event(self._copied)
        try:
            yield data
        finally:
            # The pool will give its memory to a later copy.
            self._stream.wait_event(current.record())


class CupyRuntime:
    """Queues everything on CuPy's current stream, which in a task is the task's own.

    CuPy's pool hands a freed block only to later work on the stream that allocated it. So an array, also
    one that a kernel reaches through a table of pointers, may be dropped as soon as its launch is queued.
    """

    block_threads = BLOCK_THREADS

    def __init__(self, index: int, cupy: Any) -> None:
        self.index = index
        self.xp = cupy
        with cupy.cuda.Device(index) as device:
            self.max_blocks: int = _BLOCKS_PER_MULTIPROCESSOR * device.attributes["MultiProcessorCount"]
            self._memory_bytes: int = device.mem_info[1]
            self._copy_stream = cupy.cuda.Stream(non_blocking=True)
        self._compiled: dict[Kernel, Any] = {}
        # Rings are lent, not thread-local: a thread that ended would free one with copies still in flight.
        self._idle_rings: deque[StagingRing] = deque()
        # Streams are lent too, since the pool keeps each one's free blocks apart.
        self._idle_streams: deque[Any] = deque()
        self._lent_streams: set[Any] = set()
        self._thread = _ThreadState()
        self._process = os.getpid()

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext() if self._thread.active else self._working(nullcontext())

    def task(self) -> AbstractContextManager[object]:
        return self._working(self._own_stream())

    def trim(self, task_bytes: int) -> None:
        with self.xp.cuda.Device(self.index):
            pool = self.xp.get_default_memory_pool()
            allowed_bytes, free_bytes = task_bytes * max(len(self._lent_streams), 1), pool.free_bytes()
            grown_bytes = max(pool.used_bytes() - self._thread.start_bytes, 0) if self._thread.active else 0
            # Giving blocks back waits for the whole card, so a few are not worth it.
            if free_bytes > max(allowed_bytes - grown_bytes, allowed_bytes // _SLACK_SHARE):
                pool.free_all_blocks()

    def upload(self, array: NDArray[Any]) -> Array:
        array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
        with self.activate():
            out = self.xp.empty(array.shape, array.dtype)
            self._stage(Parcel.of([array]), out)
        return out

    def send(self, parcel: Parcel) -> Array:
        with self.activate():
            return self._stage(parcel, self.xp.empty(parcel.size, np.uint8))

    def send_aside(self, parcel: Parcel) -> Delivery:
        with self._reporting_memory(), self.xp.cuda.Device(self.index), self._copy_stream as stream:
            return _Delivery(self.xp, stream, self._stage(parcel, self.xp.empty(parcel.size, np.uint8)))

    def stage_within(self, ring_bytes: int) -> None:
        self._thread.ring_bytes = ring_bytes

    def download(self, array: Array) -> NDArray[Any]:
        with self.activate():
            host: NDArray[Any] = self.xp.asnumpy(array)
        return host

    def synchronize(self) -> None:
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()

    def address(self, array: Array) -> int:
        pointer: int = array.data.ptr
        return pointer

    def launch(self, kernel: Kernel, blocks: int, shared_bytes: int, args: Sequence[Array | int]) -> None:
        if kernel not in self._compiled:
            self._compiled.setdefault(kernel, self.xp.RawKernel(kernel.source(), kernel.name))
        values = tuple(np.int64(arg) if isinstance(arg, int) else arg for arg in args)
        self._compiled[kernel]((blocks,), (self.block_threads,), values, shared_mem=shared_bytes)

    def memory_bytes(self) -> int:
        return self._memory_bytes

    @contextmanager
    def _working(self, stream: AbstractContextManager[object]) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(
                f'cuda:{self.index} was opened before this process was forked: start it with "spawn" instead'
            )
        with self._reporting_memory(), self.xp.cuda.Device(self.index), stream:
            self._thread.start_bytes = self.xp.get_default_memory_pool().used_bytes()
            was_active, self._thread.active = self._thread.active, True
            try:
                yield
            finally:
                self._thread.active = was_active
                self.xp.cuda.get_current_stream().synchronize()

    @contextmanager
    def _reporting_memory(self) -> Iterator[None]:
        cuda = self.xp.cuda
        try:
            yield
        except (MemoryError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            from_cupy = isinstance(error, cuda.memory.OutOfMemoryError)
            # RMM and Thrust raise a plain MemoryError.
            from_library = type(error) is MemoryError and "bad_alloc" in str(error)
            if not (from_cupy or from_library or getattr(error, "status", None) == _OUT_OF_MEMORY):
                raise
            raise BudgetError(
                Message(
                    f"cuda:{self.index} ran out of memory ({error}): lower ",
                    Remedy("memory"),
                    ", hold less on the card (save a store rather than persist or collect), "
                    "or stop other programs that use it",
                )
            ) from error

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            # A blocking stream overlaps with other tasks', yet keeps its order with stream 0, where PyTorch
            # works. PyTorch does not look at the stream of an array that a user's function hands it.
            stream = self.xp.cuda.Stream()
        if (outer := self.xp.cuda.get_current_stream()).ptr:
            stream.wait_event(outer.record())
        self._lent_streams.add(stream)
        try:
            with stream:
                yield
        finally:
            self._lent_streams.remove(stream)
            self._idle_streams.append(stream)

    def _stage(self, parcel: Parcel, out: Array) -> Array:
        if parcel.size:
            ring = self._borrow_ring(self._thread.ring_bytes)
            try:
                ring.send(parcel, out.data)
            finally:
                self._idle_rings.append(ring)
        return out

    def _borrow_ring(self, size: int) -> StagingRing:
        with suppress(IndexError):
            if (ring := self._idle_rings.pop()).nbytes == size:
                return ring
            ring.drain()
        pinned = self.xp.cuda.alloc_pinned_memory(size)
        return StagingRing(np.frombuffer(pinned, np.uint8, size), self._start_copy)

    def _start_copy(self, staged: NDArray[np.uint8], target: Any, offset: int) -> Event:
        stream = self.xp.cuda.get_current_stream()
        (target + offset).copy_from_host_async(staged.ctypes.data, staged.size, stream)
        # A blocking event sleeps where the default spins, which leaves the core to threads that decode.
        event = self.xp.cuda.Event(block=True, disable_timing=True)
        recorded: Event = stream.record(event)
        return recorded
