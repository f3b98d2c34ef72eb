"""A runtime whose device is the host, and which refuses launches that a GPU would refuse or misread."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cuda.runtime import BLOCK_THREADS, Kernel
from tests.support.shim.compiler import load

_MAX_GRID_BLOCKS = 2**31 - 1
_MAX_SHARED_BYTES = 48 * 2**10


class LaunchError(AssertionError):
    """The launch code or the kernel broke a rule of CUDA."""


class ShimRuntime:
    """By default blocks and grids are tiny: that is quick, and makes every striding loop go round."""

    xp = np

    def __init__(self, index: int = 0, *, block_threads: int = 3, max_blocks: int = 2) -> None:
        self.index = index
        self.block_threads = block_threads
        self.max_blocks = max_blocks

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a device array cannot hold {array.dtype}")
        return np.array(array, order="C")

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.array(array, order="C")

    def synchronize(self) -> None:
        pass

    def address(self, array: NDArray[Any]) -> int:
        if not (array.flags.c_contiguous and array.flags.aligned):
            raise LaunchError("a kernel was given an array that is strided or off its item's alignment")
        return array.ctypes.data

    def launch(self, kernel: Kernel, blocks: int, shared_bytes: int, args: Sequence[Any]) -> None:
        if not (1 <= blocks <= _MAX_GRID_BLOCKS and 1 <= self.block_threads <= BLOCK_THREADS):
            raise LaunchError(f"{kernel.name}: cannot launch {blocks} blocks of {self.block_threads} threads")
        if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise LaunchError(f"{kernel.name}: cannot have {shared_bytes} bytes of shared memory")
        library = load(kernel)
        signature = library.shim_signature().decode()
        if len(args) != len(signature) or not all(map(_fits, signature, args)):
            given = ", ".join(type(arg).__name__ for arg in args)
            raise LaunchError(f"{kernel.name}: arguments ({given}) do not fit the signature {signature!r}")
        words = np.array([arg if isinstance(arg, int) else self.address(arg) for arg in args], np.int64)
        if problem := library.shim_launch(blocks, self.block_threads, shared_bytes, words.ctypes.data):
            raise LaunchError(f"{kernel.name}: {problem.decode()}")

    def memory_bytes(self) -> int:
        return 16 * 2**30


def _fits(parameter: str, arg: object) -> bool:
    if isinstance(arg, int):
        return parameter == "i" or (parameter == "p" and arg == 0)
    return parameter == "p" and isinstance(arg, np.ndarray)
