"""The fitting sample of one column: those of its ordinary rows that have the least hashes.

A row is ordinary unless it is missing or zero. The threshold only falls as more such rows are counted, so a part
of the rows always holds its share of the final sample, and no count is needed beforehand.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.search.labels import LabelSet

HASH_BYTES = 4
LAST_HASH = (1 << 8 * HASH_BYTES) - 1
MOST_SAMPLE_ROWS = 1 << 62
"""More mean the same, and would not fit an int64."""
HELD_SAMPLES = 1.5
"""A task drops the rows that have left a sample when it holds this many times the sample."""
SPARE_TEXT_BYTES = 1 << 18
LONG_LABEL_BYTES = 128


def thresholds(sample_rows: int, ordinary_rows: Any) -> Any:
    """The greatest hash in a sample of about `sample_rows`, for one or several counts of ordinary rows."""
    shares = float(min(sample_rows, MOST_SAMPLE_ROWS)) / np.maximum(ordinary_rows, 1)
    return np.minimum(shares * (LAST_HASH + 1), LAST_HASH).astype(np.int64)


class Sample(NamedTuple):
    """On the host, in no particular order."""

    hashes: NDArray[np.uint32]
    values: NDArray[Any]
    labels: pa.ChunkedArray | None = None
    """If there are any, `values` are positions among them. They are distinct, and some may have no row."""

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
        if threshold == LAST_HASH:
            return self.values
        return self.values.take(np.flatnonzero(self.hashes <= np.uint32(threshold)))


def joined(samples: Sequence[Sample], threshold: int, keeps_labels: bool = False) -> Sample:
    """The rows of some samples that are within a threshold, with just their labels unless it `keeps_labels`."""
    parts = [sample.below(threshold) for sample in samples]
    hashes = np.concatenate([part.hashes for part in parts])
    if parts[0].labels is None:
        return Sample(hashes, np.concatenate([part.values for part in parts]))
    known, positions = LabelSet(parts[0].labels.type, len(parts[0].labels)), []
    for _, values, labels in parts:
        assert labels is not None
        wanted = np.full(len(labels), keeps_labels)
        wanted[values] = True
        positions.append(known.add_all(labels.chunks, wanted).take(values))
    return Sample(hashes, np.concatenate(positions), known.labels)
