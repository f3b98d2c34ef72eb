"""Raw rows in the form that a booster reads: numbers, ticks and categories."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.columns.arrow import decoded
from coltile.columns.column import Column
from coltile.columns.making import batch_from_arrow
from coltile.devices import backend_for
from coltile.errors import ColumnTypeError
from coltile.errors.extras import optional_module
from coltile.table.export import is_worded, noted_codes
from coltile.training.tables import check_raw, schema_of, table_columns
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from coltile.types.schema import Schema, flat_types


def booster_frame(data: Any, bins: Bins, names: Mapping[str, str], labelled: bool) -> Any:
    """A pandas frame with a float64 or categorical column for each feature, under its name in the booster.

    For a booster that holds no labels, and may not take them, the categories are their positions.
    """
    pd = optional_module("pandas", "dataframe")
    if (schema := schema_of(data)) and (worded := [name for name in bins if is_worded(schema, name)]):
        raise ColumnTypeError(f"column {worded[0]!r} holds codes, and a booster takes values: pass the source")
    table, cpu = table_columns(data, list(bins)), backend_for("cpu")
    types = flat_types(table.schema, "the table")
    check_raw(Schema(types, lineage=noted_codes(table.schema)), bins, True, "")
    records = pa.RecordBatch.from_arrays([column.combine_chunks() for column in table.columns], list(bins))
    columns = batch_from_arrow(records, types, cpu, "the table").columns(bins)
    codes, frame = Binner(bins, cpu)(columns), {}
    for name, feature in bins.items():
        if feature.ordered:
            frame[names[name]] = np.where(codes[name].values, codes[name].values - 1.0, np.nan)
        elif feature.categorical:
            # XGBoost refuses a column without categories.
            positions = np.arange(max(feature.num_codes - 1, 1))
            categories = feature.categories if labelled and not feature.merges_labels else positions
            frame[names[name]] = pd.Categorical.from_codes(codes[name].values.astype(np.int32) - 1, categories)
        else:
            frame[names[name]] = np.where(codes[name].values, _numbers(decoded(columns[name]), feature), np.nan)
    return pd.DataFrame(frame, index=data.index if isinstance(data, pd.DataFrame) else None)


def _numbers(column: Column, feature: FeatureBins) -> NDArray[np.float64]:
    """Times become whole ticks of the bins' type, rounded down, which keeps each on its side of every edge."""
    values = column.values
    if kind_of(column.type) in TEMPORAL and kind_of(feature.type) in TEMPORAL:
        scale = Fraction(TICKS_PER_SECOND[time_unit(feature.type)]) / TICKS_PER_SECOND[time_unit(column.type)]
        return np.asarray((values.astype(np.int64) // scale.denominator).astype(np.float64) * scale.numerator)
    return np.asarray(values, np.float64)
