"""Count rows and sum weights by code, without expanding bundles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.column import Column, both_valid
from coltile.columns.encoding.bundles import Member, by_bundle
from coltile.devices import Array, Backend
from coltile.devices.cuda import RUN_ROWS, CudaBackend, Kernel
from coltile.devices.forms import Kernels
from coltile.types.bins import FeatureBins
from tileplan import ceil_div

Cells = NDArray[np.float64]
"""A row for each code of each feature: its count, then each weight's sum. Counts are exact below 2**53."""
_FIRST_ROWS = 64
_PLAIN_ROWS = 1 << 14
_KERNELS = Kernels("coltile.binning.histograms.kernels", compile_seconds=1)

GPU_CHUNK_ROWS = 2**15
# Well under the 48 KiB limit, so that several blocks fit on a multiprocessor.
_SHARED_BYTES = 32 * 2**10
_SHARED_COPIES = 8
# A digit has to fit in the low bits of a double, and its sum over all rows in an int64.
_MOST_DIGIT_BITS, _SUM_BITS = 50, 62
SCALE_WEIGHTS, ADD_ROWS, SETTLE_SUMS = (
    Kernel.of("binning/histograms/histogram.cu", name, RUN_ROWS=RUN_ROWS, CHUNK_ROWS=GPU_CHUNK_ROWS)
    for name in ("scale_weights", "add_rows", "settle_sums")
)


def spans_of(sizes: Sequence[int]) -> list[range]:
    """Consecutive ranges of the given lengths."""
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _is_binary(column: Column, values: Array) -> bool:
    if column.null_count:
        return False
    # The first rows settle it for most weights.
    runs = () if column.values.dtype == np.bool_ else (values[:_FIRST_ROWS], values)
    return all(bool(((run == 0) | (run == 1)).all()) for run in runs)


def _as_weight(column: Column) -> Column:
    column = decoded(column)
    if column.values.dtype.kind != "f" or (column.device == "cpu" and not np.isnan(column.values.sum())):
        return column
    return replace(column, valid=both_valid([column.values == column.values, column.valid]))


class Tally:
    """Accumulates the cells of some features over batches."""

    def __init__(self, bins: Mapping[str, FeatureBins], weights: Sequence[str], backend: Backend) -> None:
        sizes = [feature.num_codes for feature in bins.values()]
        self._spans = dict(zip(bins, spans_of(sizes), strict=True))
        self._weights = weights
        self._backend = backend
        self.labels = set(weights)
        """The weights that have been 0 or 1 in every row, so that their sums count events. Known after `cells`."""
        # In a last row a GPU counts each weight's values that are not 0 or 1, so that no batch waits to know.
        self._plain = backend.xp.zeros((sum(sizes) + 1, 1 + len(weights)), np.float64)
        self._bundled = np.zeros((sum(sizes), 1 + len(weights)), np.float64)

    def add(self, entries: Mapping[str, Column | Member]) -> None:
        """Take in a batch. A null or NaN weight adds nothing."""
        backend = self._backend
        columns = {name: _as_weight(column) for name, column in by_bundle(entries, self._weights)[0].items()}
        weights = [self._weight(column) for column in columns.values()]
        for name, values in zip(columns, weights, strict=True):
            if backend.device != "cpu":
                self._count_unusual(name, columns[name], values)
            elif name in self.labels and not _is_binary(columns[name], values):
                self.labels.remove(name)
        plain, shared = by_bundle(entries, self._spans)
        if plain:
            spans = [self._spans[name] for name in plain]
            count_codes(backend, [column.values for column in plain.values()], spans, weights, self._plain)
        if shared:
            spans = spans_of([member.bundle.num_values for member, _ in shared])
            cells = backend.xp.zeros((spans[-1].stop, 1 + len(weights)), np.float64)
            count_codes(backend, [member.column.values for member, _ in shared], spans, weights, cells)
            cells = backend.download(cells)
            for (member, names), span in zip(shared, spans, strict=True):
                self._share_out(cells[span.start : span.stop], member, names)

    def _count_unusual(self, name: str, column: Column, values: Array) -> None:
        usual = both_valid([(values == 0) | (values == 1), column.valid])
        assert usual is not None
        place = 1 + self._weights.index(name)
        self._plain[-1, place : place + 1] += (~usual).sum()

    def _weight(self, column: Column) -> Array:
        values = column.values.astype(np.float64, copy=False)
        return values if column.valid is None else self._backend.xp.where(column.valid, values, 0.0)

    def _share_out(self, stored: Cells, member: Member, names: Sequence[str]) -> None:
        # The commonest code gets the sums from both sides of the slot. The total less the slot would cancel.
        before, after = np.cumsum(stored, axis=0), np.cumsum(stored[::-1], axis=0)[::-1]
        for name in names:
            low, high, offset, commonest = member.bundle.slots[name]
            cells = self._bundled[self._spans[name].start : self._spans[name].stop]
            cells[offset : offset + high + 1 - low] += stored[low : high + 1]
            cells[commonest] += before[low - 1] + after[high + 1 : high + 2].sum(axis=0)

    def cells(self) -> Cells:
        plain = self._backend.download(self._plain)
        self.labels -= {name for name, unusual in zip(self._weights, plain[-1, 1:], strict=True) if unusual}
        total: Cells = plain[:-1] + self._bundled
        return total


def count_codes(
    backend: Backend, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
) -> None:
    """Add each row to ``cells[spans[c].start + columns[c][row]]``, for all columns.

    `cells` is C-ordered. Columns are uint8, uint16 or uint32, in any mix, and weights are float64. Spans do not
    overlap, and a code of ``len(spans[c])`` or more is never written outside its span.
    """
    if not columns or not len(columns[0]):
        return
    if isinstance(backend, CudaBackend):
        _count_on_gpu(backend, columns, spans, weights, cells)
    else:
        _count_on_cpu(columns, spans, weights, cells)


def _count_on_gpu(
    gpu: CudaBackend, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
) -> None:
    records = [
        (gpu.address(each), each.itemsize, span.start, len(span)) for each, span in zip(columns, spans, strict=True)
    ]
    addresses = [gpu.address(weight) for weight in weights]
    table, planes = gpu.upload_all([np.array(each, np.uint64) for each in (records, addresses)])
    rows, chunks = len(columns[0]), ceil_div(len(columns[0]), GPU_CHUNK_ROWS)
    exponents = sums = 0
    if weights:
        exponents, sums = (
            gpu.xp.zeros(len(weights), np.uint32),
            gpu.xp.zeros((len(weights), len(cells), 2), np.int64),
        )
        gpu.launch(SCALE_WEIGHTS, len(weights) * chunks, 0, planes, len(weights), rows, exponents)
    totals = exponents, min(_SUM_BITS - rows.bit_length(), _MOST_DIGIT_BITS), sums, cells, len(cells)
    shared_bytes = min((16 if weights else 8) * _SHARED_COPIES * max(map(len, spans)), _SHARED_BYTES)
    work = len(columns) * (1 + len(weights)) * chunks
    gpu.launch(ADD_ROWS, work, shared_bytes, table, len(columns), planes, len(weights), rows, *totals, shared_bytes)
    if weights:
        gpu.launch(SETTLE_SUMS, ceil_div(len(weights) * len(cells), gpu.block_threads), 0, len(weights), *totals)


@_KERNELS.plain_form
def _count_on_cpu(columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Cells) -> None:
    for column, span in zip(columns, spans, strict=True):
        counts, *sums = cells[span.start : span.stop].T
        for start in range(0, len(column), _PLAIN_ROWS):
            rows = slice(start, start + _PLAIN_ROWS)
            codes = column[rows].astype(np.intp)
            inside = slice(None) if codes.max() < len(span) else codes < len(span)
            np.add.at(counts, codes[inside], 1.0)
            for total, weight in zip(sums, weights, strict=True):
                with np.errstate(invalid="ignore", over="ignore"):
                    np.add.at(total, codes[inside], weight[rows][inside])
