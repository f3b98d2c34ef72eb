"""Turn values into codes by a binary search of the edges."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.backend import BinJob
from coltile.devices.jit import Input, Output

RUN_FIELDS = "column", "address", "entries", "out_address"
"""How a record of int64 begins that stands for some values of a column, and the room for their codes."""


class Search(NamedTuple):
    edges: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.edges.nbytes


class ColumnSearch(NamedTuple):
    search: Any
    zero_as_missing: bool
    code_dtype: np.dtype[Any]


RunBinner: TypeAlias = Callable[[int, int, int], None]
"""Given the address, the number and the stride of some runs, bins those whose column has a search."""


def prepare_search(edges: NDArray[Any]) -> Search:
    return Search(edges.copy())


def bin_columns(jobs: Sequence[BinJob]) -> None:
    for values, valid, search, zero_as_missing, out in jobs:
        _bin(values, search.edges, zero_as_missing, out)
        if valid is not None:
            out[~valid] = 0


def run_binner(columns: Sequence[ColumnSearch | None]) -> RunBinner:
    return partial(_bin_runs, columns)


def _bin_runs(columns: Sequence[ColumnSearch | None], runs_at: int, count: int, stride_bytes: int) -> None:
    for number in range(count):
        run = _array_at(runs_at + number * stride_bytes, len(RUN_FIELDS), np.dtype(np.int64))
        column, values_at, entries, out_at = run.tolist()
        if (found := columns[column]) and entries:
            edges, out = found.search.edges, _array_at(out_at, entries, found.code_dtype)
            _bin(_array_at(values_at, entries, edges.dtype), edges, found.zero_as_missing, out)


def _array_at(address: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(memoryview((ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)), dtype)


@jit.loop
def _bin(values: Input, edges: Input, zero_as_missing: bool, out: Output) -> None:
    for row in range(len(values)):
        value = values[row]
        low, high = 0, len(edges)
        while low < high:
            middle = (low + high) // 2
            if value < edges[middle]:
                high = middle
            else:
                low = middle + 1
        is_nan = value != value
        out[row] = 0 if is_nan or (zero_as_missing and value == 0) else low + 1
