"""Labels, weights and offsets as the arrays that trainers take. The caller has made the batch's device current."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.binning.applying import Binner
from coltile.columns.arrow import decoded, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import Array
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import kind_of


def check_numbers(role: str, name: str, type: pa.DataType) -> None:
    if kind_of(type) not in ("bool", "int", "float"):
        raise ColumnTypeError(
            f"the {role} {name!r} has type {type}: make numbers or booleans of it with with_columns()"
        )


def without_nulls(batch: Batch, role: str, name: str) -> Column:
    column = decoded(batch.column(name))
    if column.null_count:
        raise ArgumentError(f"the {role} {name!r} has nulls: drop them with filter(~col({name!r}).is_null())")
    return column


def numbers(batch: Batch, role: str, name: str, dtype: Any = np.float32) -> Array:
    """A column's values, which must be finite as float32."""
    column = without_nulls(batch, role, name)
    check_numbers(role, name, column.type)
    with np.errstate(over="ignore"):
        values = column.values.astype(np.float32)
    if not batch.backend.xp.isfinite(values).all():
        raise ArgumentError(f"the {role} {name!r} has values that are NaN or infinite as float32: filter them out")
    if role == "weight" and (values < 0).any():
        raise ArgumentError(f"the weight {name!r} has negative values")
    return values if dtype == np.float32 else column.values.astype(dtype)


def label_bounds(batch: Batch, lower: str, upper: str) -> list[Array]:
    """The times between which each row's event lies, as float32. CatBoost's -1 for infinity is taken too."""
    starts, column = numbers(batch, "label", lower), decoded(batch.column(upper))
    if column.null_count:
        raise ArgumentError(f"the label {upper!r} has nulls: make it infinite where the event has not come yet")
    with np.errstate(over="ignore"):
        ends = column.values.astype(np.float32)
    ends = batch.backend.xp.where(ends == -1, np.float32(np.inf), ends)
    if not ((starts >= 0) & (starts <= ends) & (ends > 0)).all():
        raise ArgumentError(f"the bounds must be times with 0 <= {lower!r} <= {upper!r}, and {upper!r} above 0")
    return [starts, ends]


def class_numbers(batch: Batch, name: str, classes: FeatureBins) -> Array:
    """The position of each row's label among the classes, as float32."""
    column = without_nulls(batch, "label", name)
    codes = Binner({name: classes}, batch.backend)({name: column})[name].values
    if not codes.all():
        row = int(np.argmin(batch.backend.download(codes)))
        raise ArgumentError(
            f"the label {name!r} is {to_arrow(column)[row].as_py()!r} in some row, which is not among the "
            f"classes ({classes.preview()}): filter such rows out, or train a new model on rows that have it"
        )
    return codes.astype(np.float32) - np.float32(1)


def offset_values(batch: Batch, names: Sequence[str]) -> Array:
    """What is added to each row's margin, as float64: one array for one name, or else rows by names."""
    return side_by_side(batch, [numbers(batch, "offset", name, np.float64) for name in names])


def side_by_side(batch: Batch, columns: Sequence[Array]) -> Array:
    """One array as it is, or several as rows by columns."""
    if len(columns) == 1:
        return columns[0]
    joined = batch.backend.xp.empty((batch.rows, len(columns)), columns[0].dtype)
    for place, column in enumerate(columns):
        joined[:, place] = column
    return joined
