"""Let kernels report bad input without a wait of their own: their flags come along with the next download."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices.backend import Array
from coltile.devices.cuda.runtime import Runtime

_FLAGS = 256


class Faults(threading.local):
    """One thread's flags. Nothing leaves the outermost `watching` block before they have been looked at."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._depth = runtime, 0
        self._flags: Array = None
        self._errors: list[Exception] = []

    @contextmanager
    def watching(self, scope: AbstractContextManager[object]) -> Iterator[None]:
        self._depth += 1
        try:
            with scope:
                yield
                if self._depth == 1:
                    self.check()
        finally:
            self._depth -= 1
            if not self._depth:
                self._flags, self._errors = None, []

    def flag(self, error: Exception) -> Array:
        """A byte for a kernel to set, for which `error` is to be raised."""
        if len(self._errors) == _FLAGS:
            self.check()
        if not self._errors:
            self._flags = self._runtime.xp.zeros(_FLAGS, np.uint8)
        self._errors.append(error)
        return self._flags[len(self._errors) - 1 :]

    def check(self) -> None:
        if self._errors:
            self._judge(self._runtime.download(self._flags))

    def download(self, array: Array) -> NDArray[Any]:
        if not (self._errors and array.size and array.flags.c_contiguous):
            self.check()
            return self._runtime.download(array)
        data = self._runtime.xp.empty(_FLAGS + array.nbytes, np.uint8)
        data[:_FLAGS], data[_FLAGS:] = self._flags, array.reshape(-1).view(np.uint8)
        host = self._runtime.download(data)
        self._judge(host[:_FLAGS])
        items: NDArray[Any] = host[_FLAGS:].view(array.dtype)
        return items.reshape(array.shape)

    def _judge(self, flags: NDArray[np.uint8]) -> None:
        errors, self._errors = self._errors, []
        if flags.any():
            raise errors[int(flags.argmax())]
