"""The CPU backend. Each family of kernels, and Numba with it, is imported when first used."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices.backend import Array, BinJob, Function, Reduction, Trees
from coltile.devices.forms import Forms
from coltile.types.layouts import Layout

__all__ = ["CpuBackend"]


class CpuBackend:
    """`coltile.devices.Backend` over NumPy arrays. Kernels run on the calling thread, without the GIL."""

    device = "cpu"
    xp: Any = np

    def __init__(self, *, vectors: bool = True) -> None:
        """Without `vectors`, only the plain forms run."""
        self._forms = Forms(vectors=vectors)

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def task(self) -> AbstractContextManager[object]:
        return nullcontext()

    def trim(self, task_bytes: int) -> None:
        """NumPy keeps no pool."""

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        return list(arrays)

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        return list(arrays)

    def concatenate(self, runs: Sequence[Sequence[Array]]) -> list[Array]:
        return [np.concatenate(run) for run in runs]

    def synchronize(self) -> None:
        """Nothing on the CPU runs behind the caller."""

    def prepare_search(self, edges: NDArray[Any]) -> Any:
        return self._forms.run("binning", "prepare_search", edges)

    def bin(self, jobs: Sequence[BinJob]) -> None:
        self._forms.run("binning", "bin_columns", jobs)

    def run_binner(self, columns: Sequence[Any]) -> Callable[[int, int, int], None]:
        """A `plain.binning.RunBinner` of a `ColumnSearch` or None for each column. Only the CPU bins runs."""
        binner: Callable[[int, int, int], None] = self._forms.run("binning", "run_binner", columns)
        return binner

    def select(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def gather(self, sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
        self._forms.run("gather", "gather", sources, rows, outs)

    def pack(self, columns: Sequence[Array], layout: Layout, out: Array) -> None:
        self._forms.run("layout", "pack", columns, layout, out)

    def relayout(self, data: Array, source: Layout, target: Layout, out: Array) -> None:
        self._forms.run("layout", "relayout", data, source, target, out)

    def histogram(
        self, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
    ) -> None:
        self._forms.run("histogram", "histogram", columns, spans, weights, cells)

    def rolling(self, values: Array, window: int, dilation: int, reduction: Reduction, out: Array) -> None:
        from coltile.expr.rolling_kernels import rolling

        rolling(values, window, dilation, reduction, out)

    def prepare_trees(self, trees: Trees) -> Any:
        from coltile.models.forest.top_levels import Prepared

        return Prepared(trees)

    def add_leaves(self, prepared: Any, columns: Sequence[Array], totals: Array) -> None:
        from coltile.models.forest.kernels import add_leaves

        add_leaves(prepared, columns, totals)

    def apply(self, function: Function, values: Array) -> Array:
        from coltile.models.forest.functions import apply

        return apply(function, values)
