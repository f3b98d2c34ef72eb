"""Trailing windows over one column, as though no row came before its first."""

import numpy as np

from coltile.columns.column import Column, both_valid
from coltile.devices import Array, Reduction

_NEUTRAL = {"sum": 0.0, "min": np.inf, "max": -np.inf}


def rolling(column: Column, statistic: str, window: int, dilation: int, min_periods: int) -> Column:
    """A float64 "sum", "mean", "min" or "max". Null where fewer than `min_periods` rows are not missing."""
    backend, xp = column.backend, column.backend.xp

    def reduce(values: Array, reduction: Reduction) -> Array:
        out = xp.empty(len(values), np.float64)
        backend.rolling(values, window, dilation, reduction, out)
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
