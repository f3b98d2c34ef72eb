"""Compare columns of different types by value, and convert one without changing any. It is done on the host."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import column_from_arrow, decoded, host_values, positions_of, to_arrow
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import DataError
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit, value_type
from coltile.types.scalars import texts
from coltile.types.text import printable


def first_difference(first: Column, second: Column) -> int | None:
    """The first row in which columns with a `common_type` differ. Nulls and NaN all equal each other."""
    cpu = backend_for("cpu")
    first, second = decoded(first.to_backend(cpu)), decoded(second.to_backend(cpu))
    missing = _missing(first), _missing(second)
    same = missing[0] & missing[1]
    if not missing[0].all() and not missing[1].all():
        same |= ~missing[0] & ~missing[1] & _equal(first, second)
    return None if same.all() else int(same.argmin())


def converted(name: str, column: Column, type: pa.DataType) -> Column:
    """A column of numbers or times in a type that has a `common_type` with its own. NaN is null as an integer."""
    cpu = backend_for("cpu")
    host = decoded(column.to_backend(cpu))
    if kind_of(type) == "int":
        host = replace(host, valid=~_missing(host))
    array = to_arrow(host).cast(value_type(type), safe=False)
    if (row := first_difference(host, column_from_arrow(array, array.type, cpu))) is not None:
        raise DataError(
            f"column {name!r} has the value {shown(host, row)}, which its type in the store, {type}, cannot hold: "
            "round it, or give the store's column a type that can, with an update"
        )
    return column_from_arrow(
        array.dictionary_encode() if pa.types.is_dictionary(type) else array, type, column.backend
    )


def shown(column: Column, row: int) -> str:
    """One value, for a message."""
    (text,) = texts(to_arrow(column.with_arrays([array[row : row + 1] for array in column.arrays()])))
    return "null" if text is None else printable(repr(text) if kind_of(column.type) == "text" else text)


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
