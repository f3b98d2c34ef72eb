"""The CPU backend."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.protocol import Array, BinJob, Reduction
from coltile.layouts import GROUP_COLUMNS, Layout, tile_offsets

__all__ = ["CpuBackend"]


def _places(layout: Layout, column: int) -> NDArray[np.int64]:
    rows = np.arange(layout.rows)
    if not layout.tiled:
        return rows * layout.ld + column if layout.order == "row" else rows + column * layout.ld
    table = tile_offsets(layout.order)
    group, k = divmod(column, GROUP_COLUMNS)
    return group * layout.ld + rows // len(table) * table.size + table[rows % len(table), k]


class CpuBackend:
    """`coltile.kernels.Backend` over NumPy arrays."""

    device = "cpu"
    xp: Any = np

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def prepare_search(self, edges: NDArray[Any]) -> Any:
        return edges.copy()

    def bin(self, jobs: Sequence[BinJob]) -> None:
        for values, valid, edges, zero_as_missing, out in jobs:
            out[:] = 1 + np.searchsorted(edges, values, side="right")
            out[values != values] = 0
            if zero_as_missing:
                out[values == 0] = 0
            if valid is not None:
                out[~valid] = 0

    def distinct(self, values: Array, limit: int) -> NDArray[Any] | None:
        if len(np.unique(values[: 2 * limit + 2])) > limit:
            return None
        found: NDArray[Any] = np.unique(values)
        return found if len(found) <= limit else None

    def gather(self, sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
        for source, out in zip(sources, outs, strict=True):
            np.take(source, rows, out=out.view(source.dtype), mode="clip")

    def pack(self, columns: Sequence[Array], layout: Layout, out: Array) -> None:
        out[:] = 0
        for index, column in enumerate(columns):
            out[_places(layout, index)] = column.view(out.dtype)

    def relayout(self, data: Array, source: Layout, target: Layout, out: Array) -> None:
        self.pack([data[_places(source, index)] for index in range(source.columns)], target, out)

    def histogram(
        self, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
    ) -> None:
        for codes, span in zip(columns, spans, strict=True):
            inside = codes < len(span)
            for slot, weight in enumerate([None, *(weight[inside] for weight in weights)]):
                cells[span.start : span.stop, slot] += np.bincount(codes[inside], weight, len(span))

    def rolling(self, values: Array, window: int, dilation: int, reduction: Reduction, out: Array) -> None:
        combine = {"sum": np.add, "min": np.minimum, "max": np.maximum}[reduction]
        out[:] = values
        with np.errstate(all="ignore"):
            for lag in range(dilation, min(window * dilation, len(values)), dilation):
                combine(out[lag:], values[:-lag], out=out[lag:])
