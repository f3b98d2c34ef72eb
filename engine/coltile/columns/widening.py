"""Give a column a type that its own widens to."""

from dataclasses import replace

import pyarrow as pa

from coltile.columns.arrow import column_from_arrow, to_arrow
from coltile.columns.column import Column
from coltile.types.dtypes import label_type, storage_dtype, widens


def widened(column: Column, type: pa.DataType) -> Column:
    """Raises ArrowInvalid if a value would change."""
    if pa.types.is_null(column.type):
        return Column.nulls(column.backend, type, len(column))
    if widens(column.type, type):
        return replace(column, type=type, values=column.values.astype(storage_dtype(type)))
    if column.labels is not None and label_type(column.type) == label_type(type):
        return replace(column, type=type)
    return column_from_arrow(to_arrow(column), type, column.backend)
