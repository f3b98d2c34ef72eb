"""The devices: where arrays live, how they move, and how kernels are compiled and launched.

A feature keeps its kernels in its own folder. They only loop: their callers validate and allocate. Their arrays
are one-dimensional and contiguous unless stated, need no alignment beyond their item size, and may be read-only or
empty. Numba and CuPy are imported only when they are needed.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError, DeviceError

Array: TypeAlias = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""


class Backend:
    """The arrays of one device, which here is the CPU. Safe to call from several threads."""

    device = "cpu"
    """"cpu" or "cuda:N"."""
    xp: Any = np
    """The array module, NumPy or CuPy, for elementwise work and allocation."""
    card_bytes: int | None = None
    """A GPU's total memory."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the current device. Callers hold it around every use of `xp` and of the kernels.

        A thread's outermost block waits for its work as it ends, so what it made can go to any thread or stream.
        It also turns a lack of device memory into a BudgetError.
        """
        return nullcontext()

    def task(self) -> AbstractContextManager[object]:
        """`activate` for a whole task, whose work can then overlap with that of other tasks."""
        return nullcontext()

    def keeping(self) -> AbstractContextManager[object]:
        """Inside `activate`, for making arrays that outlive their task. They hold little beyond their own bytes."""
        return nullcontext()

    def trim(self, task_bytes: int) -> None:
        """Give back freed device memory, if keeping it would carry the running tasks past `task_bytes` each."""

    def synchronize(self) -> None:
        """Wait until all earlier work on the device is over."""

    def upload(self, array: NDArray[Any]) -> Array:
        """A host array on this device. The CPU returns its argument, and a GPU a C-ordered copy."""
        return array

    def download(self, array: Array) -> NDArray[Any]:
        """A device array on the host, after all earlier work. The CPU returns its argument."""
        host: NDArray[Any] = array
        return host

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """Host arrays on this device, in one transfer. The results may be views of one allocation."""
        return list(arrays)

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """The reverse of `upload_all`."""
        return list(arrays)

    def concatenate(self, runs: Sequence[Sequence[Array]]) -> list[Array]:
        """For each run of one or more arrays of one dtype, a new array that has them end to end."""
        return [np.concatenate(run) for run in runs]

    def select(self, mask: Array) -> Array:
        """The rising int64 numbers of the rows where a bool is true."""
        return mask.nonzero()[0]


def check_device(device: str) -> str:
    """Return a well-formed device name, whether or not the device is there."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f"unknown device {device!r}: use 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return device


def has_gpu(device: str = "cuda") -> bool:
    """Whether this process can use a CUDA device."""
    try:
        backend_for(device)
    except DeviceError:
        return False
    return True


def sees_gpu(device: str) -> bool:
    """Whether a name stands for a card, without opening it. It is an error if one is asked for and not seen."""
    if check_device(device) == "cpu":
        return False
    from coltile.devices import cuda

    try:
        cuda.check_visible(int(device.partition(":")[2] or 0))
    except DeviceError:
        if device != "auto":
            raise
        return False
    return True


def backend_for(device: str) -> Backend:
    """The one backend of a device in this process. "cuda" is the first visible GPU."""
    if device != "cpu" and check_device(device) == "auto":
        device = "cuda" if has_gpu() else "cpu"
    return _open("cuda:0" if device == "cuda" else device)


@cache
def _open(device: str) -> Backend:
    if device == "cpu":
        return Backend()
    from coltile.devices import cuda

    return cuda.open_gpu(int(device.removeprefix("cuda:")))


def gpu_bytes(device: str) -> int | None:
    """The memory of the card that a device name stands for here, or None for the CPU."""
    return backend_for(device).card_bytes
