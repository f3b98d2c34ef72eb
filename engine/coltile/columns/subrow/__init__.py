"""Check row numbers as NumPy does, and copy those rows of many columns into buffers that can be reused."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from coltile.columns.column import Column
from coltile.devices import Array, Backend
from coltile.devices.cuda import RUN_ROWS, CudaBackend, Kernel
from coltile.devices.forms import Kernels
from coltile.errors import RowIndexError
from tileplan import ceil_div

_GATHER_COLUMNS = 32
"""On a GPU, the columns that share one read of the row numbers."""
GATHER, MIX = (
    Kernel.of("columns/subrow/subrow.cu", name, RUN_ROWS=RUN_ROWS, GATHER_COLUMNS=_GATHER_COLUMNS)
    for name in ("gather_rows", "mix_keys")
)
_KERNELS = Kernels("coltile.columns.subrow.kernels", compile_seconds=2)


def as_index(rows: Any) -> Array:
    """A one-dimensional integer or boolean array, on the host unless it is CuPy's."""
    if isinstance(rows, Column):
        rows = rows._exported()
    if isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step)
    if type(rows).__module__.partition(".")[0] != "cupy":
        try:
            rows = np.asarray(rows)
        except (TypeError, ValueError) as error:
            raise RowIndexError(f"rows must be a flat list of integers or booleans: {error}") from error
    if rows.ndim == 1 and not len(rows) and rows.dtype.kind != "b":
        return rows.astype(np.int64)
    if rows.ndim != 1 or rows.dtype.kind not in "biu":
        raise RowIndexError(
            f"rows must be a flat list of integers or booleans, not {rows.dtype} in {rows.ndim} dimensions"
        )
    return rows


def row_numbers(index: Array, length: int) -> Array:
    """What `as_index` returned, as int64 numbers from 0 to `length` - 1."""
    if index.dtype.kind == "b":
        if len(index) != length:
            raise RowIndexError(f"a mask of {len(index):,} booleans does not match {length:,} rows")
        return index.nonzero()[0]
    numbers = index.astype(np.int64, order="C", copy=False)
    # Seen as unsigned, negatives are too large as well, so the usual case takes one pass.
    if not len(index) or int(numbers.view(np.uint64).max()) < length:
        return numbers
    for row in (int(index.min()), int(index.max())):
        if not -length <= row < length:
            raise RowIndexError(f"row {row:,} is out of range for {length:,} rows")
    return numbers + length * (numbers < 0)


def host_index(index: Array) -> Array:
    """What `as_index` returned, on the host."""
    return index if isinstance(index, np.ndarray) else index.get()


def device_rows(index: Array, length: int, backend: Backend) -> Array:
    """The `row_numbers` of an index from anywhere, on a backend's device."""
    if not isinstance(index, np.ndarray) and backend.device == f"cuda:{index.device.id}":
        return row_numbers(index, length)
    return backend.upload(row_numbers(host_index(index), length))


def lie_in(arrays: Sequence[Array], buffers: Sequence[Array]) -> bool:
    """Whether one of the arrays is a view of one of the buffers, even one made by way of another library."""
    views = [array for array in arrays if len(array) and not _owns_memory(array)]
    if not views:
        return False
    fences = sorted(_address(buffer) + size for buffer in buffers for size in (0, len(buffer)))
    return any(bisect_right(fences, _address(view)) % 2 for view in views)


def _owns_memory(array: Array) -> bool:
    # CuPy claims to own what it was handed through DLPack.
    return isinstance(array, np.ndarray) and array.flags.owndata


def _address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def gather(backend: Backend, columns: Sequence[Column], rows: Array, buffers: list[Array]) -> list[Column]:
    """Those rows of every column, in one launch.

    The results lie in `buffers`, a list of byte arrays that is extended or given larger ones as needed.
    """
    sources = [array for column in columns for array in column.arrays()]
    outs = []
    for place, source in enumerate(sources):
        size = len(rows) * source.itemsize
        if place == len(buffers):
            buffers.append(backend.xp.empty(size, np.uint8))
        elif len(buffers[place]) < size:
            # Spare room keeps bags of slightly different sizes from allocating every time.
            buffers[place] = backend.xp.empty(size + size // 8, np.uint8)
        outs.append(buffers[place][:size].view(source.dtype))
    gather_arrays(backend, sources, rows, outs)
    results = iter(outs)
    return [column.with_arrays([next(results) for _ in column.arrays()]) for column in columns]


def gather_arrays(backend: Backend, sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
    """Set ``outs[c][i] = sources[c][rows[i]]`` for all columns.

    Sources have one length and any mix of items of 1, 2, 4 and 8 bytes. `rows` is int64 and in range.
    """
    if not sources or not len(rows):
        return
    if not isinstance(backend, CudaBackend):
        _gather_on_cpu(sources, rows, outs)
        return
    address = backend.address
    records = [(address(source), address(out), source.itemsize) for source, out in zip(sources, outs, strict=True)]
    work = ceil_div(len(rows), backend.block_threads * RUN_ROWS) * ceil_div(len(sources), _GATHER_COLUMNS)
    backend.launch(GATHER, work, 0, backend.table(records), len(sources), rows, len(rows))


@_KERNELS.plain_form
def _gather_on_cpu(sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
    for source, out in zip(sources, outs, strict=True):
        # The default mode would write to a buffer first.
        source.take(rows, out=out, mode="clip")
