"""Sum up a column batch by batch: its present values, their extremes, and their mean and spread."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import common_order, decoded, host_array, host_values, used_labels
from coltile.columns.column import Column
from coltile.types.dtypes import STRINGS, is_ordered, kind_of


@dataclass(frozen=True)
class Statistics:
    count: int = 0
    """Of the values that are neither null nor NaN."""
    extremes: pa.Array | None = None
    """The least and the greatest of them."""
    mean: float | None = None
    """None unless they are numbers or booleans."""
    squares: float = 0.0
    """The sum of their squared distances from the mean, which loses no digits when that is large."""

    @classmethod
    def of(cls, column: Column) -> "Statistics":
        found = cls._by_value(decoded(column))
        if found.count and is_ordered(column.type):
            return replace(found, extremes=_ranked_extremes(used_labels(column)[1], column.labels))
        return found

    @classmethod
    def _by_value(cls, column: Column) -> "Statistics":
        values = column.values if column.valid is None else column.values[column.valid]
        if values.dtype.kind == "f":
            values = values[values == values]
        if not len(values):
            return cls()
        if column.labels is not None:
            return cls(len(values), _extremes(used_labels(column)[1]))
        ends = np.array([values.min().item(), values.max().item()], values.dtype)
        extremes = host_array(ends, type=column.type)
        if kind_of(column.type) not in ("bool", "int", "float"):
            return cls(len(values), extremes)
        with np.errstate(invalid="ignore", over="ignore"):
            distances = values.astype(np.float64)
            mean = float(distances.mean())
            distances -= mean
            distances *= distances
            return cls(len(values), extremes, mean, float(distances.sum()))

    def __add__(self, other: "Statistics") -> "Statistics":
        if not self.count or not other.count:
            return self if self.count else other
        count, extremes = self.count + other.count, _joined([self.extremes, other.extremes])
        if self.mean is None or other.mean is None:
            return Statistics(count, extremes)
        share, gap = other.count / count, other.mean - self.mean
        # With an infinite mean, the gap would turn the sum into NaN.
        mean = self.mean + share * gap if np.isfinite(gap) else (1 - share) * self.mean + share * other.mean
        return Statistics(count, extremes, mean, self.squares + other.squares + gap * gap * self.count * share)

    @property
    def std(self) -> float | None:
        """Of a sample, as in pandas."""
        return None if self.mean is None or self.count < 2 else float(np.sqrt(self.squares / (self.count - 1)))


def _joined(extremes: list[pa.Array]) -> pa.Array:
    if not is_ordered(extremes[0].type):
        return _extremes(pa.concat_arrays(extremes))
    categories = pa.concat_arrays([each.dictionary_decode() for each in extremes])
    return _ranked_extremes(categories, common_order([each.dictionary for each in extremes]))


def _ranked_extremes(categories: pa.Array, order: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(_extremes(pc.index_in(categories, order)), order, ordered=True)


def _extremes(values: pa.Array) -> pa.Array:
    if kind_of(values.type) in STRINGS:
        ends = pc.min_max(values)
        return pa.concat_arrays([pa.repeat(ends[end], 1) for end in ("min", "max")])
    numbers = host_values(values)
    return host_array(np.array([numbers.min(), numbers.max()]), type=values.type)
