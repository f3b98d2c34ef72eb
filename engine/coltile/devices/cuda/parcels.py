"""Many arrays laid end to end in one array of bytes, so that they cross to or from a GPU in one transfer."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from coltile.devices.backend import Array

ALIGNMENT = 16
"""The widest access of a kernel."""
_MOST_LOAD_BYTES = 1 << 28


def loads(arrays: Iterable[Array]) -> Iterator[list[Array]]:
    """Runs of arrays for one parcel each. A parcel is a copy, which must not double a large table."""
    run: list[Array] = []
    run_bytes = 0
    for array in arrays:
        if run and run_bytes + array.nbytes > _MOST_LOAD_BYTES:
            yield run
            run, run_bytes = [], 0
        run.append(array)
        run_bytes += array.nbytes
    if run:
        yield run


class Parcel:
    """The places of flat arrays. It holds the host arrays that are `put`, without copying them."""

    def __init__(self) -> None:
        self.size = 0
        self._places: list[tuple[int, int, DTypeLike]] = []
        self._starts: list[int] = []
        self._contents: list[NDArray[np.uint8]] = []

    @classmethod
    def of(cls, arrays: Iterable[NDArray[Any]]) -> "Parcel":
        parcel = cls()
        for array in arrays:
            parcel.put(array)
        return parcel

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
        """Views of the parcel's bytes, on the host or the device."""
        return [data[start:stop].view(dtype) for start, stop, dtype in self._places]
