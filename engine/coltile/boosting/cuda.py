"""Launch the kernels of boosting.cu. For each block, a wave takes three launches; for all of them, one wait."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.blocks import Codes, Share, View
from coltile.boosting.cpu import EXPONENTS
from coltile.boosting.tree import FEATURE, LEFT_CHILD, PARENT, ROW_COUNT, SUMS, Features, Routes, Wave
from coltile.devices import Array
from coltile.devices.cuda import SUMS_BYTES, CudaBackend, Kernel
from tileplan import ceil_div

_SPLIT_ROWS = 1 << 11
_SUM_ROWS = 1 << 13
"""Enough that emptying shared memory into the histograms takes a small share of a chunk's time."""
_SHARED_CELLS = (1 << 11) + 64
"""Eight full features, in 33 KiB, so that several thread blocks fit on a multiprocessor."""

_MACROS = {"SPLIT_ROWS": _SPLIT_ROWS, "SUM_ROWS": _SUM_ROWS, "SUMS_BYTES": SUMS_BYTES, "EXPONENTS": EXPONENTS}
STORE, SCATTER, SETTLE, SUM, RAISE = (
    Kernel.of("boosting/boosting.cu", name, **_MACROS, SUMS=SUMS, ROW_COUNT=ROW_COUNT)
    for name in ("store_gradients", "scatter_rows", "settle_rows", "sum_rows", "raise_leaves")
)


class Kernels:
    """The methods of `cpu.Kernels`, for one thread."""

    row_type = np.uint32

    def __init__(self, gpu: CudaBackend, features: Features) -> None:
        self._gpu, self._features = gpu, features
        self._grouped: tuple[Any, NDArray[np.int64], NDArray[np.int64]] | None = None

    def store_gradients(self, gradients: Array, hessians: Any, weights: Any, out: Array, exponents: Array) -> None:
        given, rows = [0 if each is None else each for each in (hessians, weights)], len(gradients)
        self._gpu.launch(STORE, ceil_div(rows, _SPLIT_ROWS), 8 * EXPONENTS, gradients, *given, rows, out, exponents)

    def prepared(self, views: Sequence[View]) -> Sequence[View]:
        return views

    def advance(self, thread: int, blocks: Any, defaults: Any, wave: Wave, share: Share) -> None:
        for codes, gradients, order, ranges in blocks:
            if len(wave.routes.table):
                self._split(codes, defaults, wave.routes, order, ranges)
            if len(wave.nodes):
                self._sum(codes, wave, gradients, order, ranges)

    def _split(self, codes: Codes, defaults: Any, routes: Routes, order: Array, ranges: Array) -> None:
        gpu, table = self._gpu, routes.table
        levels = list(_levels(table))
        inputs = [(level, defaults[level[:, FEATURE]], np.zeros(2 * len(level), np.uint32)) for level in levels]
        sides, *uploaded = gpu.upload_all([routes.sides, *(array for arrays in inputs for array in arrays)])
        spare = gpu.xp.empty(len(order), np.uint32)
        for number, level in enumerate(levels):
            on_gpu, own_defaults, taken = uploaded[3 * number : 3 * number + 3]
            work, shared_bytes = ceil_div(len(order), _SPLIT_ROWS) + len(level), SUMS_BYTES + 16 + _SPLIT_ROWS
            splits = own_defaults, on_gpu, len(level), sides
            gpu.launch(SCATTER, work, shared_bytes, *map(_or_null, codes[:4]), *splits, order, ranges, taken, spare)
            gpu.launch(SETTLE, work, 0, on_gpu, len(level), taken, spare, order, ranges)

    def clear(self, wave: Wave, share: Share) -> None:
        if self._grouped is None or self._grouped[0] is not wave.features:
            self._grouped = wave.features, *_groups(self._features, wave.features)
        self._cells = self._gpu.xp.zeros((len(wave.nodes), self._features.cells, 2), np.int64)
        groups, members, nodes, scales = self._gpu.upload_all(
            [*self._grouped[1:], wave.nodes, np.array(wave.scales)]
        )
        self._pieces = len(self._grouped[1]) + 1
        self._wave_arguments = groups, self._pieces - 1, members, nodes, len(wave.nodes), scales

    def _sum(self, codes: Codes, wave: Wave, gradients: Array, order: Array, ranges: Array) -> None:
        work = (ceil_div(len(order), _SUM_ROWS) + len(wave.nodes)) * self._pieces
        sources = map(_or_null, (codes.columns, codes.dense, codes.row_starts, codes.row_cells))
        rows = gradients, order, ranges, self._cells, self._features.cells
        self._gpu.launch(SUM, work, 16 * _SHARED_CELLS, *sources, *self._wave_arguments, *rows)

    def histograms(self, wave: Wave) -> NDArray[np.int64]:
        return self._gpu.download(self._cells)

    def add_leaves(self, leaves: Any, values: Any, order: Array, ranges: Array, margins: Array) -> None:
        work = ceil_div(len(order), _SPLIT_ROWS) + len(leaves)
        numbers, values = self._gpu.upload_all([leaves, values])
        self._gpu.launch(RAISE, work, 0, numbers, len(leaves), values, order, ranges, margins)


def _or_null(array: Array) -> Array | int:
    return array if array.size else 0


def _levels(table: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """The routes in runs that one launch can take, since none splits a child of another."""
    while len(table):
        waits = np.isin(table[:, PARENT], [table[:, LEFT_CHILD], table[:, LEFT_CHILD] + 1])
        yield table[~waits]
        table = table[waits]


def _groups(features: Features, wanted: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The `Group` and `Member` tables of the kernel."""
    groups, members = list[list[int]](), list[tuple[int, ...]]()
    for place, feature in enumerate(wanted.tolist()):
        cells = features.num_codes(feature)
        if not groups or not groups[-1][2] or groups[-1][2] + cells > _SHARED_CELLS:
            groups.append([place, place, 0])
        members.append((feature, int(features.first_cells[feature]), groups[-1][2], cells))
        groups[-1][1:] = place + 1, groups[-1][2] + cells if cells <= _SHARED_CELLS else 0
    return np.array(groups), np.array(members)
