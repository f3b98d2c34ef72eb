"""Compare two columns by value, on the host."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import decoded, host_values, positions_of, to_arrow
from coltile.columns.column import Column
from coltile.kernels import backend_for
from coltile.present.text import printable
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit


def first_difference(first: Column, second: Column) -> int | None:
    """The first row in which columns with a `common_type` differ. Nulls and NaN all equal each other."""
    cpu = backend_for("cpu")
    first, second = decoded(first.to_backend(cpu)), decoded(second.to_backend(cpu))
    missing = _missing(first), _missing(second)
    same = missing[0] & missing[1]
    if not missing[0].all() and not missing[1].all():
        same |= ~missing[0] & ~missing[1] & _equal(first, second)
    return None if same.all() else int(same.argmin())


def shown(column: Column, row: int) -> str:
    """One value, for a message."""
    value = to_arrow(column.with_arrays([array[row : row + 1] for array in column.arrays()]))
    if not value.null_count and kind_of(column.type) in TEMPORAL:
        return printable(value.to_string(skip_new_lines=True, indent=0).strip("[ ]"))
    return "null" if value.null_count else printable(repr(value[0].as_py()))


def _missing(column: Column) -> NDArray[np.bool_]:
    is_nan: NDArray[np.bool_] = column.values != column.values
    return is_nan if column.valid is None else is_nan | ~column.valid


def _equal(first: Column, second: Column) -> NDArray[np.bool_]:
    """Arbitrary where either is missing."""
    if first.labels is not None and second.labels is not None:
        ours = first.labels.view(pa.large_binary()).take(positions_of(first))
        return host_values(pc.equal(ours, second.labels.view(pa.large_binary()).take(positions_of(second))))
    if kind_of(first.type) in TEMPORAL:
        coarse, fine = sorted((first, second), key=lambda column: TICKS_PER_SECOND[time_unit(column.type)])
        ratio = round(TICKS_PER_SECOND[time_unit(fine.type)] / TICKS_PER_SECOND[time_unit(coarse.type)])
        whole, rest = np.divmod(fine.values.astype(np.int64), ratio)
        return np.asarray((whole == coarse.values) & (rest == 0))
    # NumPy compares a 64-bit integer with a float as a float64, which only the way back shows to be inexact.
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = first.values, second.values
        return np.asarray((a == b) & (a.astype(b.dtype) == b) & (b.astype(a.dtype) == a))
