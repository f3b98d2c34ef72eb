"""Find each value's bin among a feature's edges. A GPU reads them as integer keys in a breadth-first tree."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array, Backend
from coltile.devices.addresses import array_at
from coltile.devices.cuda import RUN_ROWS, UNSIGNED_NAMES, CudaBackend, Kernel
from coltile.devices.cuda.memory import StagingBuffer
from coltile.devices.forms import Kernels
from tileplan import ceil_div

RUN_FIELDS = "column", "address", "entries", "out_address"
"""How a record of int64 begins that stands for some values of a column, and the memory for their codes."""

_KERNELS = Kernels("coltile.binning.search.kernels", compile_seconds=2)
_PLAIN_ROWS = 1 << 12

CHUNK_ROWS = 2**14
# Well under the 48 KiB limit, so that several blocks fit on a multiprocessor.
_TREE_SHARED_BYTES = 16 * 2**10

BIN = {
    (kind, size): Kernel.of(
        "binning/search/bin.cu",
        "bin_columns",
        BITS=UNSIGNED_NAMES[size],
        KEY=UNSIGNED_NAMES[max(size, 4)],
        KIND=f"'{kind}'",
        RUN_ROWS=RUN_ROWS,
        CHUNK_ROWS=CHUNK_ROWS,
    )
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (4, 8)}.items()
    for size in sizes
}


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
        _bin_on_gpu(backend, jobs)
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


def _bin_on_gpu(gpu: CudaBackend, jobs: Sequence[BinJob]) -> None:
    """One launch for each type of value."""
    if not jobs or not len(jobs[0].values):
        return
    by_type: defaultdict[tuple[str, int], list[BinJob]] = defaultdict(list)
    for job in jobs:
        by_type[job.values.dtype.kind, job.values.itemsize].append(job)
        if job.search.gpu_index is None:
            job.search.gpu_index = _search_tree(job.search.edges)
    # Trees are small beside a batch, so they travel with its tables.
    buffer = StagingBuffer()
    starts = [
        buffer.put(np.array([_record(gpu, job, buffer.put(job.search.gpu_index)) for job in alike], np.uint64))
        for alike in by_type.values()
    ]
    data, rows = gpu.send(buffer), len(jobs[0].values)
    for (value_type, alike), start in zip(by_type.items(), starts, strict=True):
        trees = [job.search.gpu_index for job in alike]
        shared_bytes = min(max(tree.nbytes for tree in trees), _TREE_SHARED_BYTES)
        shared_levels = (shared_bytes // trees[0].itemsize).bit_length() - 1
        work = len(alike) * ceil_div(rows, CHUNK_ROWS)
        gpu.launch(BIN[value_type], work, shared_bytes, data[start:], len(alike), data, rows, shared_levels)


def _record(gpu: CudaBackend, job: BinJob, tree_at: int) -> tuple[int, ...]:
    inputs = gpu.address(job.values), 0 if job.valid is None else gpu.address(job.valid), tree_at
    num_edges = len(job.search.edges)
    return (*inputs, gpu.address(job.out), job.out.itemsize, num_edges.bit_length(), num_edges, job.zero_as_missing)


def _order_keys(values: NDArray[Any]) -> NDArray[Any]:
    """Unsigned integers of at least 32 bits that sort as the values do. `key_of` in bin.cu is its twin."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind == "f":
        magnitude = bits & ~sign
        bits = np.where(bits >= sign, sign - magnitude, sign + magnitude)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    return bits.astype(np.uint64 if values.itemsize == 8 else np.uint32)


def _search_tree(edges: NDArray[Any]) -> NDArray[Any]:
    """A full binary tree of the edges' keys: node 1 is the root, and node n has children 2n and 2n + 1.

    Nodes past the last edge hold the largest key. A search of a sorted array strides by powers of two, which
    puts a warp's reads in one bank of shared memory; here the nodes of a level lie side by side.
    """
    keys = _order_keys(edges)
    levels = len(keys).bit_length()
    padded = np.full(2**levels, np.iinfo(keys.dtype).max, keys.dtype)
    padded[1 : 1 + len(keys)] = keys
    tree = padded.copy()
    for level in range(levels):
        stride = 2 ** (levels - level)
        tree[2**level : 2 ** (level + 1)] = padded[stride // 2 :: stride]
    return tree
