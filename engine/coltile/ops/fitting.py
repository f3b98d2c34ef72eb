"""Sketch columns batch by batch, merge the sketches, and make bins of them.

A sketch depends only on which rows it saw, so bins are the same on any partitioning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import decoded, host_array, host_values, positions_of, used_labels
from coltile.columns.column import Column
from coltile.kernels import Array
from coltile.ops.edges import bin_starts, edges_at
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, label_type, storage_dtype


@dataclass(frozen=True)
class Rule:
    """How one feature is to be fitted."""

    type: pa.DataType
    categorical: bool
    limit: int
    """`max_categories` or `max_bins`."""
    zero_as_missing: bool

    @property
    def labelled(self) -> bool:
        return kind_of(self.type) in LABELS


@dataclass
class Sketch:
    """What has been seen of one feature: Arrow arrays for labels, NumPy arrays for the rest."""

    rule: Rule
    samples: list[Any] = field(default_factory=list)
    distinct: Any = None
    """The distinct values of the rows outside the sample too. None while there are none."""
    overflowed: bool = False
    """Whether there are more of them than the rule's limit."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.samples, self.distinct) if array is not None)

    def add(self, column: Column, sampled: Array | None) -> None:
        """Take in a batch, of which the rows numbered in `sampled`, or else all, belong to the sample."""
        column = decoded(column)
        if sampled is not None:
            if not self.overflowed:
                self._add_distinct(self._distinct_in(column))
            column = column.with_arrays([array[sampled] for array in column.arrays()])
        if column.labels is not None:
            self.samples.append(column.labels.take(positions_of(column).drop_null()))
        else:
            values = column.values if column.valid is None else column.values[column.valid]
            self.samples.append(column.backend.download(values))

    def _distinct_in(self, column: Column) -> Any:
        if column.labels is not None:
            # A small dictionary soon has nothing new, and its rows then need no look.
            known = self.distinct is not None and len(column.labels) <= len(self.distinct)
            if known and host_values(pc.is_in(column.labels, self.distinct)).all():
                return column.labels
            return used_labels(column)[1]
        backend, dtype = column.backend, column.values.dtype
        if column.valid is not None and self._adds_nothing(column):
            return self.distinct
        values = column.values if column.valid is None else column.values[column.valid]
        # Both zeros may be missing, so two more patterns than the limit can still be within it.
        bits, limit = f"u{dtype.itemsize}", self.rule.limit + 2
        found = backend.distinct(values.view(bits), limit + 2)
        if found is None and dtype.kind == "f":
            # NaN has any number of patterns. The head of the batch nearly always settles the matter.
            for part in (values[: 8 * limit], values):
                if (found := backend.distinct(part[part == part].view(bits), limit)) is None:
                    break
        return None if found is None else self._present(found.view(dtype))

    def _adds_nothing(self, column: Column) -> bool:
        """Whether every value is known, as in most batches. This spares copying out the rows that are not null."""
        bits = column.values.view(f"u{column.values.itemsize}")
        if self.distinct is None or (found := column.backend.distinct(bits, len(self.distinct) + 1)) is None:
            return False
        # One stranger is to be expected: whatever the reader left under the nulls.
        strangers = np.setdiff1d(found, self.distinct.view(bits.dtype), assume_unique=True)
        return len(strangers) <= 1 and not any(((bits == each) & column.valid).any() for each in strangers)

    def _present(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.kind == "f":
            values = values[values == values] + values.dtype.type(0)
        return values[values != 0] if self.rule.zero_as_missing else values

    def _add_distinct(self, found: Any) -> None:
        if found is not None:
            parts = [found] if self.distinct is None else [self.distinct, found]
            found = pc.unique(pa.concat_arrays(parts)) if self.rule.labelled else np.unique(np.concatenate(parts))
        self.overflowed = found is None or len(found) > self.rule.limit
        self.distinct = None if self.overflowed else found

    @classmethod
    def merged(cls, sketches: Sequence["Sketch"]) -> "Sketch":
        """A new sketch of all their rows. The given ones are left as they are, as Dask may retry."""
        total = cls(sketches[0].rule, [sample for sketch in sketches for sample in sketch.samples])
        for sketch in sketches:
            if not total.overflowed and (sketch.overflowed or sketch.distinct is not None):
                total._add_distinct(sketch.distinct)
        return total

    def to_bins(self) -> tuple[FeatureBins, bool]:
        """The feature's bins, and whether some labels were left without a code."""
        rule = self.rule
        values, counts = self._counted_labels() if rule.labelled else self._counted_numbers()
        crowded = self.overflowed or len(values) > rule.limit
        if not rule.categorical:
            points = edges_at(values, bin_starts(counts, rule.limit))
        elif crowded:
            kept = np.sort(np.argsort(-counts, kind="stable")[: rule.limit])
            points = values.take(host_array(kept)) if rule.labelled else values[kept]
        else:
            points = values
        discrete = not rule.categorical and not crowded and len(values) > 0
        bins = FeatureBins(rule.type, rule.categorical, points, rule.zero_as_missing, values if discrete else None)
        return bins, rule.categorical and crowded

    def _counted_numbers(self) -> tuple[Any, NDArray[np.int64]]:
        if self.distinct is not None:
            return self.distinct, np.ones(len(self.distinct), np.int64)
        sample = np.concatenate([np.empty(0, storage_dtype(self.rule.type)), *self.samples])
        sample.sort()
        if sample.dtype.kind == "f":
            sample = sample[: np.searchsorted(sample, sample.dtype.type(np.nan))]
        if self.rule.zero_as_missing:
            sample = sample[sample != 0]
        begins = np.ones(len(sample) + 1, np.bool_)
        np.not_equal(sample[1:], sample[:-1], out=begins[1:-1])
        starts = np.flatnonzero(begins)
        values = sample if len(starts) > len(sample) else sample[starts[:-1]]
        return values + values.dtype.type(0), np.diff(starts)

    def _counted_labels(self) -> tuple[Any, NDArray[np.int64]]:
        parts = self.samples if self.distinct is None else [self.distinct]
        tally = pc.value_counts(pa.chunked_array(parts, label_type(self.rule.type)))
        tally = tally.take(pc.array_sort_indices(tally.field("values")))
        return tally.field("values"), host_values(tally.field("counts"))
