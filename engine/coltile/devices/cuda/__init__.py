"""A GPU, reached through CuPy, which is imported only when one is opened. No other module touches it by name."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array, Backend
from coltile.devices.cuda.memory import (
    STAGING_BYTES,
    Event,
    Pools,
    StagingBuffer,
    StagingRing,
    Transfer,
    transfers_of,
)
from coltile.errors import BudgetError, DeviceError, Message, Remedy
from tileplan import ceil_div

BLOCK_THREADS = 256
"""The block size that the kernels are tuned for. They are correct with any smaller one."""
SUMS_BYTES = 8 * BLOCK_THREADS
"""The shared memory of `sum_over_block` in common.cu."""
RUN_ROWS = 8
"""The consecutive rows that a thread takes at once, as a `Run` of common.cu."""
UNSIGNED_NAMES = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}

# Several times what is resident at once, so that the hardware evens out blocks of unequal cost.
_BLOCKS_PER_MULTIPROCESSOR = 32
_SLACK_SHARE = 8
_FAULT_FLAGS = 256
_COPY_CHUNK_BYTES = 2**16
# Up to this, the wait takes longer than the copy, pinned or not.
_UNPINNED_BYTES = 2**16
_SELECT_CHUNK_ROWS = 2**13
# The status has this number in both the runtime and the driver.
_OUT_OF_MEMORY = 2
_INSTALL = (
    'run `pip install ".[cuda12]"` or `pip install ".[cuda13]"` in a coltile checkout, '
    'whichever matches the NVIDIA driver, or use device="cpu"'
)


@dataclass(frozen=True)
class Kernel:
    """An entry point of a .cu file, with the macros that specialise it."""

    file: str
    name: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, file: str, name: str, **macros: int | str) -> "Kernel":
        """`file` is a path inside the package. Tests compile every kernel that a module has at its top level."""
        return cls(file, name, tuple(macros.items()))

    def source(self) -> str:
        """The whole translation unit. It is joined here because NVRTC has no include path."""
        macros = (("BLOCK_THREADS", BLOCK_THREADS), *self.macros)
        parts = [f"#define {name} {value}" for name, value in macros]
        for file in ("devices/cuda/common.cu", self.file):
            parts += [f'#line 1 "{file}"', files("coltile").joinpath(file).read_text("utf-8")]
        return "\n".join(parts)


_COPY, _COUNT_ROWS, _LIST_ROWS = (
    Kernel.of("devices/cuda/arrays.cu", name, CHUNK_BYTES=_COPY_CHUNK_BYTES, CHUNK_ROWS=_SELECT_CHUNK_ROWS)
    for name in ("copy_arrays", "count_rows", "list_rows")
)


def signed(word: int) -> int:
    """An unsigned 64-bit number as the argument of a launch."""
    return word - (word >> 63 << 64)


def check_visible(index: int) -> None:
    """Raise a DeviceError that says what is lacking, as far as that shows without a context on the card."""
    count, problem = _probe()
    if problem:
        raise DeviceError(f"cannot use cuda:{index}: {problem}")
    if index >= count:
        raise DeviceError(
            f"there is no GPU cuda:{index}: this process sees {count}, numbered from 0. "
            'Check CUDA_VISIBLE_DEVICES, or use device="cpu"'
        )


def open_gpu(index: int) -> "CudaBackend":
    """Open a visible GPU on which kernels compile, or raise a DeviceError that says what is lacking."""
    check_visible(index)
    import cupy

    try:
        if problem := _compile_problem(cupy, index):
            raise DeviceError(
                f"no kernel compiles for cuda:{index} ({problem}). CUDA 13 needs a card of compute capability 7.5 "
                f"or more, and CuPy needs CUDA's headers: {_INSTALL}"
            )
        return CudaBackend(index, cupy)
    except DeviceError:
        raise
    except RuntimeError as error:
        raise DeviceError(f'cannot open cuda:{index} ({error}): free it, or use device="cpu"') from error


@cache
def _compile_problem(cupy: Any, index: int) -> str:
    """An unsupported card or a missing header would otherwise show in the middle of a job."""
    with _selected(cupy, index):
        try:
            cupy.RawKernel(_COPY.source(), _COPY.name).compile()
        except Exception as error:
            # A card that is full may be free later.
            if getattr(error, "status", None) == _OUT_OF_MEMORY:
                raise
            return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""


def _selected(cupy: Any, index: int) -> AbstractContextManager[Any]:
    """A block in which a card is the current one. A further thread that has had none keeps it."""
    device: Any = cupy.cuda.Device(index)
    if threading.current_thread() is not threading.main_thread() and not cupy.cuda.driver.ctxGetCurrent():
        # The block would end by selecting card 0, which opens a context there.
        device.use()
    block: AbstractContextManager[Any] = device
    return block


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
    copy_stream: Any = None
    """That of the task that it is running."""
    faults: tuple[Exception, ...] = ()
    """What is to be raised for each of `fault_flags` that a kernel sets."""
    fault_flags: Array = None


class CudaBackend(Backend):
    """Queues everything on CuPy's current stream, which in a task is the task's own. `download` waits for it.

    CuPy's pool hands a freed block only to later work on the stream that allocated it. So an array, also
    one that a kernel reaches through a table of pointers, may be dropped as soon as its launch is queued.
    """

    block_threads = BLOCK_THREADS

    def __init__(self, index: int, cupy: Any) -> None:
        self.index, self.device = index, f"cuda:{index}"
        self.xp = cupy
        with _selected(cupy, index) as device:
            self.max_blocks: int = _BLOCKS_PER_MULTIPROCESSOR * device.attributes["MultiProcessorCount"]
            self.card_bytes = device.mem_info[1]
            self._copy_stream = cupy.cuda.Stream(non_blocking=True)
        self.pools = Pools(cupy)
        self._compiled: dict[Kernel, Any] = {}
        # Rings are lent, not thread-local: a thread that ended would free one with copies still in flight.
        self._idle_rings: deque[StagingRing] = deque()
        # Streams are lent too, since the pool keeps each one's free blocks apart.
        self._idle_streams: deque[tuple[Any, Any]] = deque()
        self._lent_streams: set[Any] = set()
        self._thread = _ThreadState()
        self._process = os.getpid()

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext() if self._thread.active else self._working(nullcontext())

    def task(self) -> AbstractContextManager[object]:
        return self._working(self._own_stream())

    def keeping(self) -> AbstractContextManager[object]:
        return self.pools.keeping()

    def trim(self, task_bytes: int) -> None:
        with _selected(self.xp, self.index):
            allowed_bytes, free_bytes = task_bytes * max(len(self._lent_streams), 1), self.pools.free_bytes()
            grown_bytes = max(self.pools.used_bytes() - self._thread.start_bytes, 0) if self._thread.active else 0
            # Giving blocks back waits for the whole card, so a few are not worth it.
            if free_bytes > max(allowed_bytes - grown_bytes, allowed_bytes // _SLACK_SHARE):
                self.pools.free_all_blocks()

    def synchronize(self) -> None:
        self._check_faults()
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()

    def upload(self, array: NDArray[Any]) -> Array:
        array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
        with self.activate():
            return self._stage(StagingBuffer.of([array]), self.xp.empty(array.shape, array.dtype))

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        buffers = map(StagingBuffer.of, transfers_of(arrays))
        return [array for buffer in buffers for array in buffer.arrays(self.send(buffer))]

    def send(self, buffer: StagingBuffer) -> Array:
        """A buffer's bytes on the device."""
        with self.activate():
            return self._stage(buffer, self.xp.empty(buffer.size, np.uint8))

    def copy_stream(self) -> Any:
        """A stream that only copies. Each task has its own, since its copies wait for its kernels to free room."""
        return self._thread.copy_stream or self._copy_stream

    def send_aside(self, buffer: StagingBuffer, stream: Any) -> Transfer:
        """`send` on a `copy_stream`, and without a wait. Any thread can call it, activated or not."""
        with self._reporting_memory(), _selected(self.xp, self.index), stream:
            return Transfer(self.xp, stream, self._stage(buffer, self.xp.empty(buffer.size, np.uint8)))

    def stage_within(self, ring_bytes: int) -> None:
        """Set how much pinned memory this thread's transfers go through from now on."""
        self._thread.ring_bytes = ring_bytes

    def download(self, array: Array) -> NDArray[Any]:
        if not (self._thread.faults and array.size and array.flags.c_contiguous):
            self._check_faults()
            return self._fetch(array)
        # The flags come along, and so need no wait of their own.
        data = self.xp.empty(_FAULT_FLAGS + array.nbytes, np.uint8)
        data[:_FAULT_FLAGS], data[_FAULT_FLAGS:] = self._thread.fault_flags, array.reshape(-1).view(np.uint8)
        host = self._fetch(data)
        self._raise_flagged(host[:_FAULT_FLAGS])
        items: NDArray[Any] = host[_FAULT_FLAGS:].view(array.dtype)
        return items.reshape(array.shape)

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        return [host for run in transfers_of(arrays) for host in self._download_together(run)]

    def _download_together(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        if len(arrays) == 1:
            return [self.download(arrays[0])]
        buffer = StagingBuffer()
        starts = [buffer.reserve(len(array), array.dtype) for array in arrays]
        data = self.xp.empty(buffer.size, np.uint8)
        self._copy(arrays, [self.address(data) + start for start in starts])
        return buffer.arrays(self.download(data))

    def concatenate(self, runs: Sequence[Sequence[Array]]) -> list[Array]:
        outs = [self.xp.empty(sum(map(len, run)), run[0].dtype) for run in runs]
        targets = [
            address
            for run, out in zip(runs, outs, strict=True)
            for address in accumulate((array.nbytes for array in run[:-1]), initial=self.address(out))
        ]
        self._copy([array for run in runs for array in run], targets)
        return outs

    def _copy(self, sources: Sequence[Array], targets: Sequence[int]) -> None:
        pairs = zip(sources, targets, strict=True)
        if records := [(self.address(source), target, source.nbytes) for source, target in pairs if len(source)]:
            chunks = ceil_div(max(size for _, _, size in records), _COPY_CHUNK_BYTES)
            self.launch(_COPY, len(records) * chunks, 0, self.table(records), len(records), chunks)

    def select(self, mask: Array) -> Array:
        if not len(mask):
            return self.xp.empty(0, np.int64)
        counts = self.xp.empty(ceil_div(len(mask), _SELECT_CHUNK_ROWS), np.int64)
        self.launch(_COUNT_ROWS, len(counts), SUMS_BYTES, mask, len(mask), counts)
        rows = self.xp.empty(int(self.download(counts).sum()), np.int64)
        if len(rows):
            self.launch(_LIST_ROWS, len(counts), SUMS_BYTES, mask, len(mask), counts, rows)
        return rows

    def address(self, array: Array) -> int:
        """Where the first item is, for a `table`."""
        pointer: int = array.data.ptr
        return pointer

    def table(self, records: Sequence[int] | Sequence[tuple[int, ...]]) -> Array:
        """An array of structs whose fields are all 64 bits wide."""
        return self.upload(np.array(records, np.uint64))

    def launch(self, kernel: Kernel, work: int, shared_bytes: int, *args: Array | int) -> None:
        """Queue `work` blocks' worth on a grid that may be smaller, over which the kernel must stride.

        An array is passed as a pointer and an int as 64 bits. A 0 is also the null pointer.
        """
        if kernel not in self._compiled:
            self._compiled.setdefault(kernel, self.xp.RawKernel(kernel.source(), kernel.name))
        values = tuple(np.int64(arg) if isinstance(arg, int | np.integer) else arg for arg in args)
        blocks = int(min(work, self.max_blocks))
        self._compiled[kernel]((blocks,), (self.block_threads,), values, shared_mem=shared_bytes)

    def fault_flag(self, error: Exception) -> Array:
        """A byte that a kernel sets to have `error` raised, at the next download or at the end of `activate`."""
        thread = self._thread
        if len(thread.faults) == _FAULT_FLAGS:
            self._check_faults()
        if not thread.faults:
            thread.fault_flags = self.xp.zeros(_FAULT_FLAGS, np.uint8)
        thread.faults += (error,)
        return thread.fault_flags[len(thread.faults) - 1 :]

    def _check_faults(self) -> None:
        if self._thread.faults:
            self._raise_flagged(self._fetch(self._thread.fault_flags))

    def _raise_flagged(self, flags: NDArray[np.uint8]) -> None:
        faults, self._thread.faults = self._thread.faults, ()
        if flags.any():
            raise faults[int(flags.argmax())]

    def _fetch(self, array: Array) -> NDArray[Any]:
        with self.activate():
            if array.nbytes <= _UNPINNED_BYTES:
                host: NDArray[Any] = self.xp.asnumpy(array)
                return host
            host, source = np.empty(array.shape, array.dtype), self.xp.ascontiguousarray(array)
            with self._ring() as ring:
                ring.receive(source.data, host.reshape(-1).view(np.uint8))
        return host

    @contextmanager
    def _working(self, stream: AbstractContextManager[object]) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(
                f'cuda:{self.index} was opened before this process was forked: start it with "spawn" instead'
            )
        with self._reporting_memory(), _selected(self.xp, self.index), stream:
            self._thread.start_bytes = self.pools.used_bytes()
            was_active, self._thread.active = self._thread.active, True
            try:
                yield
                if not was_active:
                    self._check_faults()
            finally:
                self._thread.active = was_active
                self.xp.cuda.get_current_stream().synchronize()
                if not was_active:
                    self._thread.faults, self._thread.fault_flags = (), None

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
            stream, copy_stream = self._idle_streams.pop()
        except IndexError:
            # A blocking stream overlaps with other tasks', yet keeps its order with stream 0, where PyTorch
            # works. PyTorch does not look at the stream of an array that a user's function hands it.
            stream, copy_stream = self.xp.cuda.Stream(), self.xp.cuda.Stream(non_blocking=True)
        if (outer := self.xp.cuda.get_current_stream()).ptr:
            stream.wait_event(outer.record())
        self._lent_streams.add(stream)
        outer_copy_stream, self._thread.copy_stream = self._thread.copy_stream, copy_stream
        try:
            with stream:
                yield
        finally:
            self._thread.copy_stream = outer_copy_stream
            self._lent_streams.remove(stream)
            self._idle_streams.append((stream, copy_stream))

    def _stage(self, buffer: StagingBuffer, out: Array) -> Array:
        if buffer.size:
            with self._ring() as ring:
                ring.send(buffer, out.data)
        return out

    @contextmanager
    def _ring(self) -> Iterator[StagingRing]:
        ring = self._borrow_ring(self._thread.ring_bytes)
        try:
            yield ring
        finally:
            self._idle_rings.append(ring)

    def _borrow_ring(self, size: int) -> StagingRing:
        with suppress(IndexError):
            if (ring := self._idle_rings.pop()).nbytes == size:
                return ring
            ring.drain()
        pinned = self.xp.cuda.alloc_pinned_memory(size)
        return StagingRing(np.frombuffer(pinned, np.uint8, size), self._start_copy)

    def _start_copy(self, staged: NDArray[np.uint8], pointer: Any, offset: int, to_host: bool) -> Event:
        stream, place = self.xp.cuda.get_current_stream(), pointer + offset
        copy = place.copy_to_host_async if to_host else place.copy_from_host_async
        copy(staged.ctypes.data, staged.size, stream)
        # A blocking event sleeps where the default spins, which leaves the core to threads that decode.
        event = self.xp.cuda.Event(block=True, disable_timing=True)
        recorded: Event = stream.record(event)
        return recorded
