"""Merge the sketches of a column, and make bins of them.

A merged sketch depends only on which rows were seen, so bins are the same on any partitioning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.fitting.edges import bin_starts, edges_at
from coltile.binning.search.strings import StringSet, taken
from coltile.columns.arrow import host_values
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, kind_of

HASH_BYTES = 4
LAST_HASH = (1 << 8 * HASH_BYTES) - 1
MOST_SAMPLE_ROWS = 1 << 62
"""More mean the same, and would not fit an int64."""
HELD_SAMPLES = 1.5
"""A task drops the rows that have left a sample when it holds this many times the sample."""
SPARE_TEXT_BYTES = 1 << 18
LONG_STRING_BYTES = 128

NO_SAMPLE = -1
_UNJOINED_SAMPLES = 1.5
_SLOTS_PER_VALUE = 16
_CACHED_SLOTS = 1 << 16


def thresholds(sample_rows: int, ordinary_rows: Any) -> Any:
    """The greatest hash in a sample of about `sample_rows`, for one or several counts of ordinary rows."""
    shares = float(min(sample_rows, MOST_SAMPLE_ROWS)) / np.maximum(ordinary_rows, 1)
    return np.minimum(shares * (LAST_HASH + 1), LAST_HASH).astype(np.int64)


class Sample(NamedTuple):
    """Those of a column's ordinary rows that have the least hashes. On the host, in no particular order.

    The threshold only falls as more such rows are counted, so a part of the rows always holds its share of the
    final sample, and no count is needed beforehand.
    """

    hashes: NDArray[np.uint32]
    values: NDArray[Any]
    strings: pa.ChunkedArray | None = None
    """If there are any, `values` are positions among them. They are distinct, and some may have no row."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def below(self, threshold: int) -> "Sample":
        kept = self.hashes <= np.uint32(threshold)
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        return Sample(self.hashes.take(rows), self.values.take(rows), self.strings)

    def values_below(self, threshold: int) -> NDArray[Any]:
        if threshold == LAST_HASH:
            return self.values
        return self.values.take(np.flatnonzero(self.hashes <= np.uint32(threshold)))


def joined(samples: Sequence[Sample], threshold: int, keeps_strings: bool = False) -> Sample:
    """The rows of some samples that are within a threshold, with just their strings unless it `keeps_strings`."""
    parts = [sample.below(threshold) for sample in samples]
    hashes = np.concatenate([part.hashes for part in parts])
    if parts[0].strings is None:
        return Sample(hashes, np.concatenate([part.values for part in parts]))
    known, positions = StringSet(parts[0].strings.type, len(parts[0].strings)), []
    for _, values, strings in parts:
        assert strings is not None
        wanted = np.full(len(strings), keeps_strings)
        wanted[values] = True
        positions.append(known.add_all(strings.chunks, wanted).take(values))
    return Sample(hashes, np.concatenate(positions), known.strings)


@dataclass(frozen=True)
class Rule:
    """How one feature is to be fitted."""

    type: pa.DataType
    categorical: bool
    limit: int
    """`max_categories` or `max_bins`."""
    zero_as_missing: bool
    sample_rows: int

    @property
    def is_text(self) -> bool:
        return kind_of(self.type) in STRINGS


@dataclass(frozen=True)
class Sketch:
    """What has been seen of one feature. Its ordinary rows are those that are neither missing nor zero."""

    rule: Rule
    ordinary_rows: int
    zero_rows: int
    distinct: Any
    """The values of all ordinary rows, as Arrow strings or a NumPy array. None if they are more than the limit."""
    samples: Sequence[Sample]
    """They may also hold rows above the threshold. Strings have one sample, which shares `distinct`."""
    reach: int
    """They hold every ordinary row up to this hash. With `NO_SAMPLE`, counts tell only whether there is any row."""

    @property
    def nbytes(self) -> int:
        distinct_bytes = 0 if self.distinct is None or self.rule.is_text else self.distinct.nbytes
        return sum(sample.nbytes for sample in self.samples) + distinct_bytes

    @property
    def text_bytes(self) -> int:
        """Its strings, and the copy of some that its bins will have."""
        if not self.rule.is_text or not (strings := self.samples[0].strings):
            return 0
        return int(strings.nbytes * (1 + min(self.rule.limit / len(strings), 1)))

    @property
    def threshold(self) -> int:
        return int(thresholds(self.rule.sample_rows, self.ordinary_rows))

    @property
    def _is_complete(self) -> bool:
        """Whether all distinct values are known, and each can have a code."""
        has_zero = self.zero_rows > 0 and not self.rule.zero_as_missing
        return self.distinct is not None and len(self.distinct) + has_zero <= self.rule.limit

    @property
    def suffices(self) -> bool:
        """Whether bins can be made of it, which a forecast that failed prevents."""
        return self._is_complete or self.threshold <= self.reach

    @classmethod
    def merged(cls, sketches: Sequence["Sketch"]) -> "Sketch":
        """A new sketch of all their rows. The given ones are left as they are, as Dask may retry."""
        if len(sketches) == 1:
            return sketches[0]
        rule, is_open = sketches[0].rule, all(sketch.distinct is not None for sketch in sketches)
        ordinary_rows = sum(sketch.ordinary_rows for sketch in sketches)
        samples = [sample for sketch in sketches for sample in sketch.samples]
        # Most sketches are about to become bins, and many of those need no sample.
        if rule.is_text or sum(len(sample.hashes) for sample in samples) > _UNJOINED_SAMPLES * rule.sample_rows:
            samples = [joined(samples, thresholds(rule.sample_rows, ordinary_rows), is_open)]
        distinct: Any = None
        if is_open and rule.is_text:
            distinct = samples[0].strings
        elif is_open:
            distinct, _ = counted(np.concatenate([sketch.distinct for sketch in sketches]))
        if is_open and len(distinct) > rule.limit:
            distinct = None
        zero_rows = sum(each.zero_rows for each in sketches)
        reach = min(sketch.reach for sketch in sketches)
        return cls(rule, ordinary_rows, zero_rows, distinct, samples, reach)

    def to_bins(self) -> tuple[FeatureBins, bool]:
        """The feature's bins, and whether some strings were left without a code."""
        rule = self.rule
        values, counts = self._counted_strings() if rule.is_text else self._counted_numbers()
        crowded = not self._is_complete
        if not rule.categorical:
            points = edges_at(values, bin_starts(counts, rule.limit))
        elif crowded:
            kept = np.sort(np.argsort(-counts, kind="stable")[: rule.limit])
            points = values[kept]
        else:
            points = values
        if rule.is_text:
            points = taken(self.samples[0].strings, points)
        discrete = not rule.categorical and not crowded and len(values) > 0
        bins = FeatureBins(rule.type, rule.categorical, points, rule.zero_as_missing, values if discrete else None)
        if not rule.categorical and len(values):
            bins = replace(bins, extent=values[[0, -1]])
        return bins, rule.categorical and crowded

    def _counted_numbers(self) -> tuple[Any, NDArray[np.int64]]:
        """The sorted values that bins are made of, and their rows in the sample where those matter."""
        zero_rows = 0 if self.rule.zero_as_missing else self.zero_rows
        if self._is_complete:
            values = np.sort(np.append(self.distinct, np.zeros(int(zero_rows > 0), self.distinct.dtype)))
            return values, np.ones(len(values), np.int64)
        threshold = self.threshold
        sample = np.concatenate([each.values_below(threshold) for each in self.samples])
        values, counts = counted(sample)
        if not zero_rows:
            return values, counts
        # Zeros get the share of the sample that they have of all rows.
        place, zeros = np.searchsorted(values, 0), max(zero_rows * len(sample) // self.ordinary_rows, 1)
        return np.insert(values, place, 0), np.insert(counts, place, zeros)

    def _counted_strings(self) -> tuple[Any, NDArray[np.int64]]:
        """The same with the strings' places in the sample, so that only those of the bins are ever copied."""
        (sample,) = self.samples
        assert sample.strings is not None
        order = host_values(pc.sort_indices(sample.strings)).astype(np.int64)
        if self._is_complete:
            return order, np.ones(len(order), np.int64)
        counts = np.bincount(sample.values_below(self.threshold), minlength=len(order))[order]
        return order[counts > 0], counts[counts > 0]


def counted(items: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The distinct items in order, and how often each occurs. The array is sorted in place."""
    items.sort()
    begins = np.ones(len(items) + 1, np.bool_)
    np.not_equal(items[1:], items[:-1], out=begins[1:-1])
    starts = np.flatnonzero(begins)
    return items if len(starts) > len(items) else items[starts[:-1]], np.diff(starts)


def table_slots(values: int) -> int:
    """The size of a hash table for distinct values. A collision is dear, so a small table is mostly empty."""
    return 1 << (max(min(_SLOTS_PER_VALUE * values, _CACHED_SLOTS), 2 * values) - 1).bit_length()
