"""What stands for `cupy.cuda` and `cupy.RawKernel`. It refuses launches that a GPU would refuse or misread."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np

from coltile.devices.cuda import BLOCK_THREADS
from tests.support.shim.arrays import DeviceArray
from tests.support.shim.card import (
    CudaError,
    Event,
    OutOfMemoryError,
    Pool,
    Stream,
    card,
    current_stream,
    default_pool,
    get_allocator,
    thread,
    using_allocator,
)
from tests.support.shim.compiler import load
from tests.support.shim.functions import xp

_MAX_GRID_BLOCKS = 2**31 - 1
_MAX_SHARED_BYTES = 48 * 2**10
_SAMPLED_ITEMS = 4096

_addressed = threading.local()


class LaunchError(AssertionError):
    """The launch code or the kernel broke a rule of CUDA."""


class Device:
    """As in CuPy, a block ends by selecting the card that was current, and selecting a card opens a context."""

    def __init__(self, index):
        self.index, self.attributes = index, {"MultiProcessorCount": 1}
        self.mem_info = card.total_bytes - card.used_bytes, card.total_bytes

    def use(self):
        card.check_process()
        thread.context = self.index
        card.contexts.add(self.index)

    def __enter__(self):
        previous = thread.context or 0
        self.use()
        thread.devices.append(previous)
        return self

    def __exit__(self, *error):
        thread.context = thread.devices.pop()
        card.contexts.add(thread.context)


def alloc_pinned_memory(size):
    card.count(pinned_bytes=size)
    return memoryview(np.empty(size, np.uint8))


def address(array):
    """The pointer to an array, which is taken to be for this thread's next launch."""
    if not isinstance(array, DeviceArray):
        raise LaunchError(f"a kernel was given a {type(array).__name__}, which is not on the card")
    if not (array.host.flags.c_contiguous and array.host.flags.aligned):
        raise LaunchError("a kernel was given an array that is strided or off its item's alignment")
    vars(_addressed).setdefault("arrays", []).append((array.host, weakref.ref(array.memory)))
    return array.data.ptr


class RawKernel:
    def __init__(self, code, name):
        self._name, self._library = name, load(code, name)

    def compile(self):
        """It has been compiled already."""

    def __call__(self, grid, block, args, *, shared_mem=0):
        name, (blocks,), (threads,) = self._name, grid, block
        if not (1 <= blocks <= _MAX_GRID_BLOCKS and 1 <= threads <= BLOCK_THREADS):
            raise LaunchError(f"{name}: cannot launch {blocks} blocks of {threads} threads")
        if not 0 <= shared_mem <= _MAX_SHARED_BYTES:
            raise LaunchError(f"{name}: cannot have {shared_mem} bytes of shared memory")
        signature = self._library.shim_signature().decode()
        if len(args) != len(signature) or not all(map(_fits, signature, args)):
            given = ", ".join(type(arg).__name__ for arg in args)
            raise LaunchError(f"{name}: arguments ({given}) do not fit the signature {signature!r}")
        words = np.array([arg if isinstance(arg, np.int64) else address(arg) for arg in args], np.int64)
        addressed = [(host, owner()) for host, owner in vars(_addressed).pop("arrays", [])]
        # A pointer does not say whether it is written through, so the contents tell.
        arrays = [(host, memory, _sample(host)) for host, memory in addressed if memory is not None]
        if problem := self._library.shim_launch(blocks, threads, shared_mem, words.ctypes.data):
            raise LaunchError(f"{name}: {problem.decode()}")
        changed = [memory for host, memory, before in arrays if _sample(host) != before]
        card.queue(name, [memory for _, memory, _ in arrays], changed)


def _sample(host):
    return host.reshape(-1)[:: host.size // _SAMPLED_ITEMS + 1].tobytes()


def _fits(parameter, arg):
    if isinstance(arg, np.int64):
        return parameter == "i" or (parameter == "p" and arg == 0)
    return parameter == "p" and isinstance(arg, DeviceArray)


xp.get_default_memory_pool = lambda: default_pool
xp.RawKernel = RawKernel
xp.cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    MemoryPool=Pool,
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    get_current_stream=current_stream,
    get_elapsed_time=lambda start, stop: 1000 * (stop.seconds - start.seconds),
    alloc_pinned_memory=alloc_pinned_memory,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(CUDARuntimeError=CudaError),
    driver=SimpleNamespace(CUDADriverError=CudaError, ctxGetCurrent=lambda: int(thread.context is not None)),
)
