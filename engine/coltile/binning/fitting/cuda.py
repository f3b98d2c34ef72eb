"""Launch the kernels of a fit: one counts all columns and collects distinct values, and one picks samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array
from coltile.devices.cuda import SUMS_BYTES, CudaBackend, Kernel, signed
from coltile.devices.cuda.memory import StagingBuffer
from tileplan import ceil_div

_HASHES = 1 << 32
_SPARE_DEVIATIONS = 6

CHUNK_ROWS = 2**14
TALLY, PICK = (
    Kernel.of("binning/fitting/sketch.cu", name, CHUNK_ROWS=CHUNK_ROWS) for name in ("tally_columns", "pick_rows")
)


class Values(NamedTuple):
    """A column. `magnitude` and `greatest` are those of a `TALLY`."""

    items: Array
    valid: Array | None
    magnitude: int
    greatest: int


class Counted(NamedTuple):
    ordinary_rows: int
    zero_rows: int
    nan_rows: int
    distinct: NDArray[Any] | None
    """The ordinary values in any order. None if they are more than the limit, or if there was no limit."""


def tally(gpu: CudaBackend, columns: Sequence[Values], limits: Sequence[int | None]) -> list[Counted]:
    """There is at least one column and one row."""
    rows, buffer = len(columns[0].items), StagingBuffer()
    buffer.reserve(4 * len(columns), np.int64)
    # More slots than the limit, so that a full table is past it.
    bits = [0 if limit is None else max(2 * min(limit, rows) - 1, 1).bit_length() for limit in limits]
    starts = [buffer.reserve(1 << each if each else 0, np.uint64) for each in bits]
    data = gpu.xp.zeros(buffer.size, np.uint8)
    base = gpu.address(data)
    records = [
        (*_record(gpu, column), base + start if each else 0, each, limit or 0)
        for column, start, each, limit in zip(columns, starts, bits, limits, strict=True)
    ]
    gpu.launch(TALLY, _work(columns), SUMS_BYTES, gpu.table(records), len(columns), rows, data)

    counts, *tables = buffer.arrays(gpu.download(data))
    results = []
    for column, limit, table, (*kinds, found) in zip(
        columns, limits, tables, counts.reshape(-1, 4).tolist(), strict=True
    ):
        is_known = limit is not None and found <= limit
        distinct = table[table != 0].astype(f"u{column.items.itemsize}") if is_known else None
        results.append(Counted._make((*kinds, distinct)))
    return results


def pick(
    gpu: CudaBackend,
    columns: Sequence[Values],
    ordinary_rows: Sequence[int],
    thresholds: Sequence[int],
    keys: Array,
    salt: int,
) -> list[tuple[NDArray[np.uint32], NDArray[Any]]]:
    """For each column, the hashes and values of the ordinary rows whose keys hash to at most its threshold."""
    capacities = list(map(_likely_most, ordinary_rows, thresholds))
    while True:
        buffer = StagingBuffer()
        buffer.reserve(len(columns), np.int64)
        starts = [
            (buffer.reserve(capacity, np.uint32), buffer.reserve(capacity, column.items.dtype))
            for column, capacity in zip(columns, capacities, strict=True)
        ]
        data = gpu.xp.zeros(buffer.size, np.uint8)
        base = gpu.address(data)
        records = [
            (*_record(gpu, column), threshold, base + hashes_at, base + values_at, capacity)
            for column, threshold, (hashes_at, values_at), capacity in zip(
                columns, thresholds, starts, capacities, strict=True
            )
        ]
        args = (gpu.table(records), len(columns), keys, len(keys), signed(salt), data)
        gpu.launch(PICK, _work(columns), SUMS_BYTES, *args)
        counts, *arrays = buffer.arrays(gpu.download(data))
        if (counts <= capacities).all():
            picked = zip(arrays[::2], arrays[1::2], counts.tolist(), strict=True)
            return [(hashes[:count], values[:count]) for hashes, values, count in picked]
        # The copies of a row share a hash, so there can be far more than is likely.
        capacities = counts.tolist()


def _likely_most(rows: int, threshold: int) -> int:
    mean = rows * (threshold + 1) / _HASHES
    return min(rows, math.ceil(mean + _SPARE_DEVIATIONS * (math.sqrt(mean) + 1)))


def _record(gpu: CudaBackend, column: Values) -> tuple[int, ...]:
    items, valid, magnitude, greatest = column
    valid_at = 0 if valid is None else gpu.address(valid)
    return gpu.address(items), valid_at, items.itemsize, magnitude % 2**64, greatest % 2**64


def _work(columns: Sequence[Values]) -> int:
    return len(columns) * ceil_div(len(columns[0].items), CHUNK_ROWS)
