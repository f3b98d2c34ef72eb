"""Lay columns out as one matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from coltile.columns.arrow import decoded
from coltile.columns.column import Column
from coltile.columns.layout.matrix import Matrix
from coltile.devices import Backend
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.types.dtypes import LABELS, kind_of, storage_dtype, value_type
from coltile.types.layouts import Layout
from coltile.types.schema import Schema


def _holds(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = source.kind in "iu" and target.kind == "f" and source.itemsize >= target.itemsize
    return bool(np.can_cast(source, target)) and not rounds


def matrix_dtype(schema: Schema, dtype: Any) -> np.dtype[Any]:
    """The dtype of a matrix of these columns: the one asked for, or else the narrowest that loses nothing."""
    if not schema.types:
        raise ArgumentError("a matrix needs at least one column")
    for name in schema.types:
        if kind_of(type := schema.type_of(name)) in (*LABELS, "null"):
            raise ColumnTypeError(f"column {name!r} has type {type}: bin it, or leave it out with select()")
    dtypes = {name: storage_dtype(value_type(type)) for name, type in schema.types.items()}
    try:
        target: np.dtype[Any] = np.result_type(*set(dtypes.values())) if dtype is None else np.dtype(dtype)
    except TypeError as error:
        raise ColumnTypeError(f"{dtype!r} is not a NumPy dtype") from error
    if target.kind not in "biuf" or target.itemsize > 8 or not target.isnative:
        raise ColumnTypeError(f"a matrix holds booleans, integers or floats of up to 8 bytes, not {target}")
    for name, source in dtypes.items():
        shifted = target == np.int8 and source == np.uint8 and name in schema.bins
        if not shifted and not _holds(target, source):
            raise ColumnTypeError(
                f"{target} cannot hold every value of column {name!r} ({source}): "
                "ask for a wider dtype, cast() the column, or leave the column out with select()"
            )
    return target


def to_matrix(backend: Backend, columns: Mapping[str, Column], layout: Layout, dtype: np.dtype[Any]) -> Matrix:
    """Pack columns that `matrix_dtype` has accepted. Nulls become NaN in a float matrix."""
    arrays = []
    for name, column in columns.items():
        values = (column := decoded(column)).values
        if dtype == np.int8 and values.dtype == np.uint8:
            values = (values ^ np.uint8(128)).view(np.int8)
        values = values.astype(dtype, copy=False)
        if column.null_count:
            if dtype.kind != "f":
                raise ColumnTypeError(
                    f"column {name!r} has nulls, which a {dtype} matrix cannot hold: bin it or use fill_null()"
                )
            values = backend.xp.where(column.valid, values, dtype.type(np.nan))
        arrays.append(values)
    out = backend.xp.empty(layout.size, dtype)
    backend.pack(arrays, layout, out)
    return Matrix(backend, layout, out)
