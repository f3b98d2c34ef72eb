"""What the launch code needs from a GPU, and the kernels that it asks one to run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Protocol

from numpy.typing import NDArray

from coltile.devices.backend import Array
from coltile.devices.cuda.parcels import Parcel

BLOCK_THREADS = 256
"""The block size that the kernels are tuned for. They are correct with any smaller one."""


@dataclass(frozen=True)
class Kernel:
    """An entry point of a .cu file, with the macros that specialise it."""

    file: str
    name: str
    macros: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        """The whole translation unit. It is joined here because NVRTC has no include path."""
        macros = (("BLOCK_THREADS", BLOCK_THREADS), *self.macros)
        parts = [f"#define {name} {value}" for name, value in macros]
        for file in ("devices/cuda/common.cu", self.file):
            parts += [f'#line 1 "{file}"', files("coltile").joinpath(file).read_text("utf-8")]
        return "\n".join(parts)


class Delivery(Protocol):
    """Bytes that are being copied to the device, beside the work of tasks."""

    def taken(self) -> AbstractContextManager[Array]:
        """Once only. Work that is queued inside the block comes after the copy, and may read the bytes."""


class Runtime(Protocol):
    """One GPU. Copies, launches and the reuse of freed arrays all happen in the order of the calls."""

    index: int
    xp: Any
    block_threads: int
    max_blocks: int
    """The largest grid worth launching. Each kernel strides over whatever work is left."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the current device. The outermost block ends with a wait for the current stream."""

    def task(self) -> AbstractContextManager[object]:
        """`activate`, on a stream that no other running task has. It ends with a wait for that stream."""

    def trim(self, task_bytes: int) -> None:
        """Give the pool's free blocks back if they carry the running tasks past `task_bytes` each."""

    def upload(self, array: NDArray[Any]) -> Array:
        """A C-ordered copy on the device. The caller may change `array` as soon as this returns."""

    def send(self, parcel: Parcel) -> Array:
        """`upload` for the bytes of a parcel."""

    def send_aside(self, parcel: Parcel) -> Delivery:
        """`send` on a stream that only copies, and without a wait. Any thread can call it, activated or not."""

    def stage_within(self, ring_bytes: int) -> None:
        """Set how much pinned memory this thread's uploads go through from now on."""

    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host, made after all earlier work."""

    def synchronize(self) -> None:
        """Wait for all earlier work."""

    def address(self, array: Array) -> int:
        """Where the first item is, for a table of pointers."""

    def launch(self, kernel: Kernel, blocks: int, shared_bytes: int, args: Sequence[Array | int]) -> None:
        """Queue a one-dimensional grid. An array is passed as a pointer and an int as 64 bits."""

    def memory_bytes(self) -> int:
        """The card's total memory."""
