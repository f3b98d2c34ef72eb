"""Find what a feature's bins lose of values that they were not fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import decoded, host_array, used_labels
from coltile.columns.column import Column
from coltile.kernels import Array, Backend
from coltile.ops.binning import Binner
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import kind_of

_EXAMPLES = 3


@dataclass(frozen=True)
class Loss:
    """Numbers of rows of one column."""

    unseen: int = 0
    """With a label that the bins do not list."""
    below: int = 0
    """The fitted range."""
    above: int = 0
    unfitted: int = 0
    """With a value that a discrete feature was not fitted on."""
    nan: int = 0
    first_bin: int = 0
    """Counted only where the fitted range or the values are not known."""
    last_bin: int = 0
    missing: int = 0
    """Counted only for a categorical feature whose values are not known."""
    examples: tuple[pa.Array, ...] = ()
    """At most one array, of the least unseen labels."""

    def __add__(self, other: "Loss") -> "Loss":
        counts = {key: count + getattr(other, key) for key, count in vars(self).items() if key != "examples"}
        found = (*self.examples, *other.examples)
        return Loss(**counts, examples=(_least(pa.concat_arrays(found)),) if found else ())


def distinct(labels: pa.Array) -> pa.Array:
    """Sorted."""
    return pc.unique(labels).sort()


def _least(labels: pa.Array) -> pa.Array:
    return pa.concat_arrays([distinct(labels)[:_EXAMPLES]])


def _present(column: Column, feature: FeatureBins) -> Array:
    """The rows of a decoded column that should not have the missing code."""
    present = column.values == column.values
    if feature.zero_as_missing and column.labels is None:
        present &= column.values != 0
    return present if column.valid is None else present & column.valid


def unseen_labels(column: Column, codes: Array, feature: FeatureBins) -> tuple[int, pa.Array | None]:
    """How many rows have a label that the bins lack, and those labels, some perhaps more than once."""
    column = decoded(column)
    (rows,) = (_present(column, feature) & (codes == 0)).nonzero()
    if not len(rows):
        return 0, None
    lost = column.with_arrays([column.values[rows]])
    if lost.labels is not None:
        return len(rows), used_labels(lost)[1]
    values = np.unique(lost.backend.download(lost.values))
    if values.dtype.kind == "f":
        # Arrow has few kernels for float16, and tells the two zeros apart.
        return len(rows), host_array(values.astype(np.float64) + 0.0)
    return len(rows), host_array(values, type=lost.type)


class Auditor:
    """Measures one feature's losses, batch after batch.

    It bins the values again by other rules, so that a column of another type is judged as its codes were.
    """

    def __init__(self, feature: FeatureBins, backend: Backend) -> None:
        self._feature, self._xp = feature, backend.xp
        probes = {}
        if feature.extent is not None:
            probes["range"] = replace(feature, points=_fences(feature.extent))
        if feature.values is not None:
            probes["values"] = replace(feature, points=feature.values, categorical=True)
        if feature.other:
            probes["listed"] = replace(feature, other=0)
        self._probes, self._binner = list(probes), Binner(probes, backend)

    def __call__(self, column: Column | None, codes: Array) -> Loss:
        """`column` is None where the rows came as codes."""
        loss, feature = Loss(), self._feature
        if not feature.categorical and (column is None or feature.extent is None):
            loss = Loss(first_bin=self._count(codes == 1), last_bin=self._count(codes == feature.num_codes - 1))
        if column is None:
            return Loss(missing=len(codes) - self._count(codes)) if feature.categorical else loss
        column = decoded(column)
        if kind_of(column.type) == "float":
            is_nan = column.values != column.values
            loss = replace(loss, nan=self._count(is_nan if column.valid is None else is_nan & column.valid))
        probed = self._binner(dict.fromkeys(self._probes, column))
        if feature.categorical or kind_of(feature.type) == "null":
            codes = probed["listed"].values if feature.other else codes
            unseen, labels = unseen_labels(column, codes, feature)
            return replace(loss, unseen=unseen, examples=() if labels is None else (_least(labels),))
        if "range" in probed:
            sides = probed["range"].values
            loss = replace(loss, below=self._count(sides == 1), above=self._count(sides == 3))
        if "values" in probed:
            loss = replace(loss, unfitted=self._count(codes) - self._count(probed["values"].values))
        return loss

    def _count(self, flags: Array) -> int:
        return int(self._xp.count_nonzero(flags))


def _fences(extent: Any) -> Any:
    """Edges whose first bin lies below a range, and whose third, if the type leaves room for it, above."""
    low, high = extent[:1], extent[1:]
    with np.errstate(over="ignore"):
        if extent.dtype.kind == "f":
            after = np.nextafter(high, extent.dtype.type(np.inf))
        else:
            after = high + extent.dtype.type(1)
    return np.concatenate([low, after[after > high]])
