"""Turn the codes of some bins into those of coarser ones, without the raw values."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.columns.arrow import column_from_arrow
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import ColumnTypeError
from coltile.types.bins import FeatureBins, Labels
from coltile.types.scalars import ceiling
from coltile.types.schema import Schema


def nested_table(name: str, old: FeatureBins, new: FeatureBins, covered: bool) -> NDArray[Any]:
    """The new code for each old one, if each new bin is a union of old ones. `covered` is as in `Lineage`."""
    if old.extends(new):
        return code_table(old, new)
    if old.type != new.type or old.zero_as_missing != new.zero_as_missing:
        raise _not_nested(name, "were fitted on another type, or differ in zero_as_missing")
    if old.categorical and not covered and not _hides_no_new_label(old, new):
        raise _not_nested(name, "may have lost labels that these tell apart")
    if old.categorical:
        members = old.listed
    elif covered and old.values is not None:
        members = Labels(old.values, np.arange(1, old.num_codes))
    elif not new.categorical and np.isin(new.points, old.points).all():
        lowest = np.array([ceiling(-math.inf, old.type)], old.points.dtype)
        members = Labels(np.concatenate([lowest, old.points]), np.arange(1, old.num_codes))
    else:
        raise _not_nested(name, "lack an edge of these")
    # The lowest value of a bin may be zero.
    codes = _codes(members.points, replace(new, zero_as_missing=False))
    table = np.zeros(old.num_codes, new.dtype)
    table[members.codes] = codes
    if old.other > len(old.points):
        table[old.other] = new.other
    if (table[members.codes] != codes).any() or (not covered and table[old.other] != new.other):
        raise _not_nested(name, "merge labels that these tell apart")
    return table


def _hides_no_new_label(old: FeatureBins, new: FeatureBins) -> bool:
    """Whether the labels that `old` does not list would all get one new code."""
    if not new.categorical:
        return False
    labels, codes = new.listed
    unlisted = _codes(labels, replace(old, other=0, zero_as_missing=False)) == 0
    return bool((codes[unlisted] == new.other).all())


def _codes(points: Any, feature: FeatureBins) -> NDArray[Any]:
    host = backend_for("cpu")
    if isinstance(points, pa.Array):
        column = column_from_arrow(points, points.type, host)
    else:
        column = Column(host, feature.type, np.ascontiguousarray(points))
    return np.asarray(Binner({"": feature}, host)({"": column})[""].values)


def _not_nested(name: str, reason: str) -> ColumnTypeError:
    return ColumnTypeError(
        f"column {name!r} already holds the codes of other bins, which {reason}, so these bins do not nest in "
        "them: bin the raw values"
    )


def code_table(old: FeatureBins, new: FeatureBins) -> NDArray[Any]:
    """The new code for each old one, where `old` extends `new`: the later categories are missing."""
    codes = np.arange(old.num_codes)
    return np.where(codes < new.num_codes, codes, 0).astype(new.dtype)


def recoding_tables(schema: Schema, bins: Mapping[str, FeatureBins]) -> dict[str, NDArray[Any]]:
    """For those of `bins` whose columns hold the codes of other ones."""
    return {
        name: nested_table(name, schema.bins[name], feature, schema.lineage_of(name).covered)
        for name, feature in bins.items()
        if schema.bins.get(name, feature) != feature
    }


def recode(columns: Mapping[str, Column], tables: Mapping[str, NDArray[Any]]) -> dict[str, Column]:
    return {name: Column.of(column.backend, column.look_up(tables[name], 0)) for name, column in columns.items()}
