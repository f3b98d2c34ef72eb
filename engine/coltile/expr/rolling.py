"""Trailing windows over one column, as though no row came before its first."""

from typing import Literal

import numpy as np

from coltile.columns.column import Column, both_valid
from coltile.devices import Array, Backend
from coltile.devices.cuda import CudaBackend, Kernel
from tileplan import ceil_div

Reduction = Literal["sum", "min", "max"]

_NEUTRAL = {"sum": 0.0, "min": np.inf, "max": -np.inf}
_PIECE_STEPS = 8
"""On a GPU, the values of a window that are reduced to one for the next level."""
PIECES, WINDOWS = (
    {each: Kernel.of("expr/rolling.cu", name, COMBINE=f"{each}_of", PIECE_STEPS=_PIECE_STEPS) for each in _NEUTRAL}
    for name in ("reduce_pieces", "reduce_windows")
)


def rolling(column: Column, statistic: str, window: int, dilation: int, min_periods: int) -> Column:
    """A float64 "sum", "mean", "min" or "max". Null where fewer than `min_periods` rows are not missing."""
    backend, xp = column.backend, column.backend.xp

    def reduce(values: Array, reduction: Reduction) -> Array:
        out = xp.empty(len(values), np.float64)
        reduce_windows(backend, values, window, dilation, reduction, out)
        return out

    values = column.values.astype(np.float64)
    present: Array = both_valid([values == values, column.valid])
    counts = reduce(present.astype(np.float64), "sum")
    reduction: Reduction = "min" if statistic == "min" else "max" if statistic == "max" else "sum"
    result = reduce(xp.where(present, values, _NEUTRAL[reduction]), reduction)
    if statistic == "mean":
        result /= xp.maximum(counts, 1.0)
    return Column.of(backend, result, counts >= (min_periods if statistic == "sum" else max(min_periods, 1)))


def shift(column: Column, rows: int) -> Column:
    """Each row gets the value of `rows` rows earlier, and the first ones are null."""
    xp, kept = column.backend.xp, max(len(column) - rows, 0)
    values, valid = xp.zeros(len(column), column.values.dtype), xp.zeros(len(column), np.bool_)
    values[rows:] = column.values[:kept]
    valid[rows:] = True if column.valid is None else column.valid[:kept]
    return column.with_arrays([values, valid])


def reduce_windows(
    backend: Backend, values: Array, window: int, dilation: int, reduction: Reduction, out: Array
) -> None:
    """Set ``out[i]`` to the reduction of ``values[i - j * dilation]`` for j < window, from index 0 on.

    Both arrays are float64; values may be infinite but not NaN. The time does not grow with the window,
    nothing is ever subtracted, so a value outside the window has no effect, and the scratch space is at
    most the size of `values`.
    """
    if not (rows := len(values)):
        return
    # Reaching further back than the first row changes nothing, and could overflow.
    dilation = min(dilation, rows)
    window = min(window, ceil_div(rows, dilation))
    if isinstance(backend, CudaBackend):
        _reduce_on_gpu(backend, values, window, dilation, reduction, out)
    else:
        from coltile.expr.rolling_kernels import reduce_on_cpu

        reduce_on_cpu(values, window, dilation, reduction, out)


def _reduce_on_gpu(
    gpu: CudaBackend, values: Array, window: int, dilation: int, reduction: Reduction, out: Array
) -> None:
    # The middle of a long window is itself a window, over pieces. Each level is an eighth of the last,
    # so all of them together take less time than the first, and 2/7 of its space.
    middle_pieces = max(window // _PIECE_STEPS - 1, 0)
    middles: Array | int = 0
    if middle_pieces:
        count = (ceil_div(len(values), dilation) - 1) // _PIECE_STEPS * dilation
        middles = pieces = gpu.xp.empty(count, np.float64)
        gpu.launch(PIECES[reduction], ceil_div(count, gpu.block_threads), 0, values, dilation, pieces, count)
        if middle_pieces > 1:
            middles = gpu.xp.empty(count, np.float64)
            reduce_windows(gpu, pieces, middle_pieces, dilation, reduction, middles)
    args = (values, len(values), window, dilation, middles, middle_pieces, out)
    gpu.launch(WINDOWS[reduction], ceil_div(len(values), gpu.block_threads), 0, *args)
