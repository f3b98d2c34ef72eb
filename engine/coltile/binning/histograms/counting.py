"""Count rows and sum weights by code, without expanding bundles."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.column import Column, both_valid
from coltile.columns.encoding.bundles import Member, by_bundle
from coltile.devices import Array, Backend
from coltile.expr.elementwise import nan_as_null
from coltile.types.bins import FeatureBins

Cells = NDArray[np.float64]
"""A row for each code of each feature: its count, then each weight's sum. Counts are exact below 2**53."""
_FIRST_ROWS = 64


def spans_of(sizes: Sequence[int]) -> list[range]:
    """Consecutive ranges of the given lengths."""
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _is_binary(column: Column, values: Array) -> bool:
    if column.null_count:
        return False
    # The first rows settle it for most weights.
    runs = () if column.values.dtype == np.bool_ else (values[:_FIRST_ROWS], values)
    return all(bool(((run == 0) | (run == 1)).all()) for run in runs)


def _as_weight(column: Column) -> Column:
    column = decoded(column)
    if column.values.dtype.kind != "f" or (column.device == "cpu" and not np.isnan(column.values.sum())):
        return column
    return nan_as_null(column)


class Tally:
    """Accumulates the cells of some features over batches."""

    def __init__(self, bins: Mapping[str, FeatureBins], weights: Sequence[str], backend: Backend) -> None:
        sizes = [feature.num_codes for feature in bins.values()]
        self._spans = dict(zip(bins, spans_of(sizes), strict=True))
        self._weights = weights
        self._backend = backend
        self.labels = set(weights)
        """The weights that have been 0 or 1 in every row, so that their sums count events. Known after `cells`."""
        # In a last row a GPU counts each weight's values that are not 0 or 1, so that no batch waits to know.
        self._plain = backend.xp.zeros((sum(sizes) + 1, 1 + len(weights)), np.float64)
        self._bundled = np.zeros((sum(sizes), 1 + len(weights)), np.float64)

    def add(self, entries: Mapping[str, Column | Member]) -> None:
        """Take in a batch. A null or NaN weight adds nothing."""
        backend = self._backend
        columns = {name: _as_weight(column) for name, column in by_bundle(entries, self._weights)[0].items()}
        weights = [self._weight(column) for column in columns.values()]
        for name, values in zip(columns, weights, strict=True):
            if backend.device != "cpu":
                self._count_unusual(name, columns[name], values)
            elif name in self.labels and not _is_binary(columns[name], values):
                self.labels.remove(name)
        plain, shared = by_bundle(entries, self._spans)
        if plain:
            spans = [self._spans[name] for name in plain]
            backend.histogram([column.values for column in plain.values()], spans, weights, self._plain)
        if shared:
            spans = spans_of([member.bundle.num_values for member, _ in shared])
            cells = backend.xp.zeros((spans[-1].stop, 1 + len(weights)), np.float64)
            backend.histogram([member.column.values for member, _ in shared], spans, weights, cells)
            cells = backend.download(cells)
            for (member, names), span in zip(shared, spans, strict=True):
                self._share_out(cells[span.start : span.stop], member, names)

    def _count_unusual(self, name: str, column: Column, values: Array) -> None:
        usual = both_valid([(values == 0) | (values == 1), column.valid])
        assert usual is not None
        place = 1 + self._weights.index(name)
        self._plain[-1, place : place + 1] += (~usual).sum()

    def _weight(self, column: Column) -> Array:
        values = column.values.astype(np.float64, copy=False)
        return values if column.valid is None else self._backend.xp.where(column.valid, values, 0.0)

    def _share_out(self, stored: Cells, member: Member, names: Sequence[str]) -> None:
        # The commonest code gets the sums from both sides of the slot. The total less the slot would cancel.
        before, after = np.cumsum(stored, axis=0), np.cumsum(stored[::-1], axis=0)[::-1]
        for name in names:
            low, high, offset, commonest = member.bundle.slots[name]
            cells = self._bundled[self._spans[name].start : self._spans[name].stop]
            cells[offset : offset + high + 1 - low] += stored[low : high + 1]
            cells[commonest] += before[low - 1] + after[high + 1 : high + 2].sum(axis=0)

    def cells(self) -> Cells:
        plain = self._backend.download(self._plain)
        self.labels -= {name for name, unusual in zip(self._weights, plain[-1, 1:], strict=True) if unusual}
        total: Cells = plain[:-1] + self._bundled
        return total
