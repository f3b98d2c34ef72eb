"""The fitting sample of one column: those of its ordinary rows that have the least hashes.

A row is ordinary unless it is missing or zero. The threshold only falls as more such rows are counted, so a part
of the rows always holds its share of the final sample, and no count is needed beforehand.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import host_array, host_values

HASH_BYTES = 4
LAST_HASH = (1 << 8 * HASH_BYTES) - 1
MOST_SAMPLE_ROWS = 1 << 62
"""More mean the same, and would not fit an int64."""
HELD_SAMPLES = 1.5
"""A task drops the rows that have left a sample when it holds this many times the sample."""
SPARE_TEXT_BYTES = 1 << 18
_CHEAPLY_HASHED_LABELS = 1 << 14


def thresholds(sample_rows: int, ordinary_rows: Any) -> Any:
    """The greatest hash in a sample of about `sample_rows`, for one or several counts of ordinary rows."""
    shares = float(min(sample_rows, MOST_SAMPLE_ROWS)) / np.maximum(ordinary_rows, 1)
    return np.minimum(shares * (LAST_HASH + 1), LAST_HASH).astype(np.int64)


class Sample(NamedTuple):
    """On the host, in no particular order."""

    hashes: NDArray[np.uint32]
    values: NDArray[Any]
    labels: pa.Array | None = None
    """If there are any, `values` are positions among them."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def below(self, threshold: int) -> "Sample":
        kept = self.hashes <= np.uint32(threshold)
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        return Sample(self.hashes.take(rows), self.values.take(rows), self.labels)

    def values_below(self, threshold: int) -> NDArray[Any]:
        return self.values.take(np.flatnonzero(self.hashes <= np.uint32(threshold)))

    def compacted(self) -> "Sample":
        """With only the labels that its rows have, and each once unless they are nearly as many as the rows."""
        if self.labels is None:
            return self
        used = np.zeros(len(self.labels), np.bool_)
        used[self.values] = True
        labels = self.labels.filter(host_array(used))
        if isinstance(labels, pa.ChunkedArray):
            labels = pa.concat_arrays([pa.nulls(0, labels.type), *labels.chunks])
        positions = np.zeros(len(used), np.int32)
        if len(labels) > max(len(self.values) // 2, _CHEAPLY_HASHED_LABELS):
            positions[used] = np.arange(len(labels), dtype=np.int32)
        else:
            encoded = pc.dictionary_encode(labels)
            positions[used], labels = host_values(encoded.indices), encoded.dictionary
        return Sample(self.hashes, positions.take(self.values), labels)


def joined(samples: Sequence[Sample], threshold: int) -> Sample:
    """The rows of one or more compacted samples that are within a threshold."""
    parts = [sample.below(threshold) for sample in samples]
    if len(parts) == 1:
        return parts[0].compacted()
    hashes = np.concatenate([part.hashes for part in parts])
    if parts[0].labels is None:
        return Sample(hashes, np.concatenate([part.values for part in parts]))
    labels: list[pa.Array] = [part.labels for part in parts]
    starts = np.cumsum([0, *map(len, labels[:-1])], dtype=np.int32)
    positions = np.concatenate([part.values + start for part, start in zip(parts, starts, strict=True)])
    return Sample(hashes, positions, pa.chunked_array(labels)).compacted()
