"""Addresses of host arrays, and the tables in which kernels take them. None of this imports Numba."""

import ctypes
import math
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

WORD_BYTES, LINE_BYTES = 8, 64
UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


def contiguous(array: NDArray[Any]) -> NDArray[Any]:
    if not array.flags.c_contiguous:
        raise ValueError(f"a kernel needs a contiguous array, not one with strides {array.strides}")
    return array


def address(array: NDArray[Any]) -> int:
    """Where a contiguous array starts."""
    # This takes a fifth of the time of `array.ctypes.data`, all of which holds the GIL.
    place: int = pa.py_buffer(contiguous(array)).address
    return place


def addresses(arrays: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    return np.array([address(array) for array in arrays], np.int64)


def array_at(address: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The inverse of `address`. It does not keep the memory alive."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)), dtype)


def aligned(shape: tuple[int, ...], dtype: Any, make: Callable[..., NDArray[Any]] = np.empty) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector straddles two. It may be made of `np.zeros`."""
    spare = make(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, spare, -address(spare) % LINE_BYTES)


def unsigned(array: NDArray[Any]) -> NDArray[Any]:
    """The same bits as unsigned integers, so that a loop which only moves items is compiled once for each size."""
    return array.view(UNSIGNED[array.itemsize])


def record(*names: str, **nested: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a table that Python and the loops share. Its fields are int64, or records of them."""
    return np.dtype([*((name, np.int64) for name in names), *nested.items()])


def words_of(dtype: np.dtype[Any], first: str, last: str) -> slice:
    """Where some neighbouring fields are, in a record that is seen as int64."""
    assert dtype.fields is not None
    return slice(dtype.fields[first][1] // WORD_BYTES, dtype.fields[last][1] // WORD_BYTES + 1)


def word_table(words: Iterable[int]) -> "tuple[array[int], int]":
    """A few records for one call, and their address. With cold caches, NumPy takes several times as long."""
    table = array("q", words)
    return table, table.buffer_info()[0]
