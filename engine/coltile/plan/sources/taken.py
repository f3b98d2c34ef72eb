"""The source of `take` and `slice`: another source's rows by position."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.concat import concat
from coltile.columns.streams import slices
from coltile.columns.subrow import row_numbers
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.sources import Context, Origin, Source, Supply, overlapping
from coltile.types.bins import FeatureBins

# A run of rows that is no longer than a chunk can straddle two.
_DIRECT_CHUNKS = 2


@dataclass(frozen=True, eq=False)
class Taken(Source):
    """Rows of another source in the order of an index.

    A rising index streams. Any other is served a budget's worth at a time: those rows are fetched in rising
    order and then permuted, which reads the source more than once but never holds more.
    """

    source: Source
    index: Any
    """A range or int64 row numbers. Until the source's length is known, a tuple of users' slices and arrays."""
    rising: bool | None = None
    """None until then."""
    first: int = 0
    """The position that `index[0]` is for."""

    @classmethod
    def of(cls, source: Source, *picks: Any) -> Self:
        """The rows that slices or arrays leave, one after another. Takes of takes become one source."""
        if isinstance(source, Taken) and source.rising is None:
            return cls(source.source, (*source.index, *picks))
        if source.rows is None:
            return cls(source, picks)
        source, index = (source.source, source.index) if isinstance(source, Taken) else (source, range(source.rows))
        for pick in picks:
            index = index[pick] if isinstance(pick, slice) else _at(index, row_numbers(pick, len(index)))
        if isinstance(index, range):
            return cls(source, index, index.step > 0)
        return cls(source, np.ascontiguousarray(index), bool((index[1:] >= index[:-1]).all()))

    @property
    def rows(self) -> int | None:
        return None if self.rising is None else self.first + len(self.index)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.source.origins

    def boundaries(self) -> Sequence[int] | None:
        if not self.rising or (cuts := self.source.boundaries()) is None:
            return None
        return [self.first + bisect_left(self.index, cut) for cut in cuts]

    def resolve(self, supply: Supply) -> Self:
        return self.of(self.source.resolve(supply), *self.index) if self.rising is None else self

    def on_host(self) -> "Source":
        return replace(self, source=self.source.on_host())

    def narrow(self, names: Collection[str]) -> Self:
        return replace(self, source=self.source.narrow(names))

    def binning(self, bins: Mapping[str, FeatureBins]) -> tuple[Self, Collection[str]]:
        source, names = self.source.binning(bins)
        return replace(self, source=source), names

    def cost(self) -> Cost:
        cost = self.source.cost() + Cost.of(
            scratch("row numbers, and their positions in a batch", 2 * WORD_BYTES), copies=1
        )
        if self.rising:
            return cost
        reordered = "rows to reorder, as fetched and as joined"
        return cost + Cost.of(
            Buffer("live columns", reordered, "device", kept_row_bytes=2 * cost.column_row_bytes),
            Buffer("live columns", "their text, twice", "host", kept_row_bytes=2 * cost.text_row_bytes),
            Buffer("live columns", "their index, as given and sorted", "host", kept_row_bytes=2 * WORD_BYTES),
            Buffer("live columns", "its order, a count and the inverse", "host", kept_row_bytes=3 * WORD_BYTES),
        )

    def _within(self, span: range) -> Any:
        return self.index[span.start - self.first : span.stop - self.first]

    def cut(self, span: range, inputs: list[Any]) -> Self:
        source, index = _cut_for_index(self.source, self._within(span), inputs)
        return replace(self, source=source, index=index, first=span.start)

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        index = self._within(span)
        if self.rising:
            yield from self._fetch(index, context)
            return
        for start in range(0, len(index), context.kept_rows):
            numbers = _as_array(index[start : start + context.kept_rows])
            order = np.argsort(numbers)
            fetched = concat(list(self._fetch(numbers[order], context)))
            positions = np.empty_like(order)
            positions[order] = np.arange(len(order))
            for first in range(0, len(positions), context.batch_rows):
                yield fetched.gather(context.backend.upload(positions[first : first + context.batch_rows]))
            del fetched

    def _fetch(self, index: Any, context: Context) -> Iterator[Batch]:
        """The rows of a rising index."""
        for run in self._runs(index):
            position = run.start
            for batch in self.source.scan(run, context):
                start, position = position, position + batch.rows
                rows = index[bisect_left(index, start) : bisect_left(index, position)]
                if isinstance(rows, range) and rows.step == 1:
                    yield batch
                else:
                    for first in range(0, len(rows), context.batch_rows):
                        numbers = _as_array(rows[first : first + context.batch_rows]) - start
                        yield batch.gather(context.backend.upload(numbers)).compacted()
                del batch

    def _runs(self, index: Any) -> Iterator[range]:
        """Spans that cover a rising index, leaving out every group of the source that it does not touch."""
        cuts = self.source.boundaries() or ()
        positions = [bisect_left(index, cut) for cut in cuts]
        gaps = {low for low, high in pairwise(positions) if low == high}
        fences = sorted({0, len(index), *gaps})
        for low, high in pairwise(fences):
            yield range(index[low], index[high - 1] + 1)


def _as_array(index: Any) -> NDArray[np.int64]:
    return _at(index, np.arange(len(index))) if isinstance(index, range) else np.asarray(index)


def _at(index: Any, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    if not isinstance(index, range):
        return np.asarray(index[positions])
    # The step of a slice that picks one row can be too large for int64.
    return index.start + positions * (index.step if len(index) > 1 else 0)


@dataclass(frozen=True, eq=False)
class Fetch:
    """The handle of a batch that another task is to make: rising rows from one group of a source.

    Rows are picked where their chunks are, so that a task of a `take` does not need all those chunks at once.
    """

    source: Source
    rows: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class _Fetched(Origin):
    def describe(self) -> str:
        return "fetched rows"

    def cost(self) -> Cost:
        return Cost()

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        return slices(context.inputs[self.chunks[index]], span, context.batch_rows)


def _cut_for_index(source: Source, index: Any, inputs: list[Any]) -> tuple[Source, Any]:
    """`Source.cut` for the rows of a range or an array. Also returns their positions in what was cut."""
    if not len(index):
        return source.cut(range(0), inputs), index
    ends = [index[0], index[-1]] if isinstance(index, range) else [int(index.min()), int(index.max())]
    reach = range(min(ends), max(ends) + 1)
    if not source.remote or len(overlapping(cuts := _cuts(source), reach)) <= _DIRECT_CHUNKS:
        return source.cut(reach, inputs), index
    rows, positions = np.unique(np.asarray(index), return_inverse=True)
    fences = np.unique(np.searchsorted(rows, cuts))
    fetches = [Fetch(source, rows[low:high]) for low, high in pairwise(fences)]
    chunks = range(len(inputs), len(inputs) + len(fetches))
    inputs.extend(fetches)
    starts = tuple(accumulate((len(fetch.rows) for fetch in fetches), initial=0))
    return _Fetched(names=(), chunks=chunks, starts=starts), positions


def _cuts(source: Source) -> Sequence[int]:
    return source.boundaries() or [*range(0, source.length, source.longest_task or 1), source.length]
