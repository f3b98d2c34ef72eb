"""Find each value's bin among a feature's edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array, Backend
from coltile.devices.addresses import array_at
from coltile.devices.cuda import CudaBackend
from coltile.devices.forms import Kernels

RUN_FIELDS = "column", "address", "entries", "out_address"
"""How a record of int64 begins that stands for some values of a column, and the memory for their codes."""

_KERNELS = Kernels("coltile.binning.search.kernels", compile_seconds=2)
_PLAIN_ROWS = 1 << 12


@dataclass(eq=False)
class Search:
    """Host edges of any integer type, float32 or float64, in order and without NaN. Threads can share it."""

    edges: NDArray[Any]
    cpu_index: Any = None
    gpu_index: Any = None
    """What each kernel makes of the edges when it first meets them."""


class BinJob(NamedTuple):
    """One column to bin."""

    values: Array
    valid: Array | None
    """One bool per row, or None when no row is null."""
    search: Search
    """Its edges have the dtype of `values`."""
    zero_as_missing: bool
    out: Array
    """uint8, uint16 or uint32, wide enough for `len(edges) + 1`."""


class ColumnSearch(NamedTuple):
    search: Search
    zero_as_missing: bool
    code_dtype: np.dtype[Any]


@dataclass(eq=False)
class RunSearches:
    columns: Sequence[ColumnSearch | None]
    compiled: Any = None
    """What the kernels make of them."""


def bin_columns(backend: Backend, jobs: Sequence[BinJob]) -> None:
    """Write ``1 + searchsorted(edges, x, side="right")``, or 0 where x is missing.

    Null and NaN are missing, and so are 0 and -0.0 under `zero_as_missing`. On a GPU, all jobs have one length.
    """
    if isinstance(backend, CudaBackend):
        from coltile.binning.search.cuda import bin_on_gpu

        bin_on_gpu(backend, jobs)
    else:
        _bin_on_cpu(jobs)


def run_binner(columns: Sequence[ColumnSearch | None]) -> Callable[[int, int, int], None]:
    """A function of the address, the number and the stride of some host runs. It bins those that have a search."""
    return partial(_bin_runs, RunSearches(columns))


@_KERNELS.plain_form
def _bin_on_cpu(jobs: Sequence[BinJob]) -> None:
    for job in jobs:
        _bin(job)


@_KERNELS.plain_form
def _bin_runs(searches: RunSearches, runs_at: int, count: int, stride_bytes: int) -> None:
    for number in range(count):
        run = array_at(runs_at + number * stride_bytes, len(RUN_FIELDS), np.dtype(np.int64))
        column, values_at, entries, out_at = run.tolist()
        if (found := searches.columns[column]) and entries:
            values, out = (
                array_at(values_at, entries, found.search.edges.dtype),
                array_at(out_at, entries, found.code_dtype),
            )
            _bin(BinJob(values, None, found.search, found.zero_as_missing, out))


def _bin(job: BinJob) -> None:
    for start in range(0, len(job.values), _PLAIN_ROWS):
        rows = slice(start, start + _PLAIN_ROWS)
        values = job.values[rows]
        present = values == values
        if job.zero_as_missing:
            present &= values != 0
        if job.valid is not None:
            present &= job.valid[rows]
        job.out[rows] = (job.search.edges.searchsorted(values, side="right") + 1) * present
