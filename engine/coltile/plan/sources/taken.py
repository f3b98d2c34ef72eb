"""Sources that address another plan's rows by position: counted rows, and `take` and `slice`."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.errors import DataError
from coltile.ops.hashing import keys_of
from coltile.ops.rows import row_numbers
from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.sources.fetching import cut_for_index
from coltile.plan.sources.source import Context, Counter, Origin, Source, overlapping
from coltile.plan.steps.draws import RANK
from coltile.table.batch import Batch
from coltile.table.concat import concat
from coltile.table.streams import clip
from coltile.types.limits import MAX_CLASSES, check_limit


@dataclass(frozen=True, eq=False)
class Counted(Source):
    """The rows that come out of a plan, numbered by a counting pass. With `by`, each also has its `RANK`."""

    plan: Plan
    by: str | None = None
    spans: Sequence[range] = ()
    starts: Sequence[int] = ()
    keys: Any = None
    """The sorted keys of all classes."""
    ranks: Any = None
    """For each span and class, the rows of that class before the span."""
    names: tuple[str, ...] = ()

    @property
    def rows(self) -> int | None:
        return self.starts[-1] if self.starts else None

    @property
    def origin(self) -> Origin:
        return self.plan.origin

    def boundaries(self) -> Sequence[int]:
        return self.starts

    def resolve(self, counter: Counter) -> Self:
        if self.starts:
            return self
        plan = self.plan.resolve(counter)
        counts = counter.counts(plan, self.by)
        keys = np.unique(np.concatenate([count.keys for count in counts]))
        check_limit(f"classes of column {self.by!r}", len(keys), MAX_CLASSES)
        ranks = np.zeros((len(counts) + 1, len(keys)), np.int64)
        for row, count in zip(ranks[1:], counts, strict=True):
            row[np.searchsorted(keys, count.keys)] = count.class_rows
        starts = tuple(accumulate((count.rows for count in counts), initial=0))
        return replace(
            self, plan=plan, spans=[c.span for c in counts], starts=starts, keys=keys, ranks=ranks.cumsum(0)
        )

    def narrow(self, names: Collection[str]) -> Self:
        if self.by is None or RANK not in names:
            return replace(self, plan=self.plan.narrow(names), by=None)
        needed = {name: None for name in (*names, self.by) if name != RANK}
        return replace(self, plan=self.plan.narrow(needed), names=tuple(names))

    def cost(self) -> Cost:
        return self.plan.cost() + (Cost() if self.by is None else Cost(column_row_bytes=8, scratch_row_bytes=48))

    def cut(self, span: range, inputs: list[Any]) -> Self:
        found = overlapping(self.starts, span)
        spans, chunks = self.spans[found.start : found.stop], slice(found.start, found.stop + 1)
        plan = self.plan.cut(range(spans[0].start, spans[-1].stop) if spans else range(0), inputs)
        return replace(self, plan=plan, spans=spans, starts=self.starts[chunks], ranks=self.ranks[chunks])

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        if found := overlapping(self.starts, span):
            batches = self.plan.scan(range(self.spans[found[0]].start, self.spans[found[-1]].stop), context)
            if self.by is not None:
                seen = self.ranks[found[0]].copy()
                batches = map(lambda batch: self._ranked(batch, seen), batches)
            yield from _exactly(clip(batches, self.starts[found[0]], span), len(span))

    def _ranked(self, batch: Batch, seen: NDArray[np.int64]) -> Batch:
        assert self.by is not None
        backend = batch.backend
        classes = np.searchsorted(self.keys[:-1], backend.download(keys_of(batch.column(self.by))))
        sizes = np.bincount(classes, minlength=len(seen))
        ranks = np.empty(batch.rows, np.int64)
        order = np.argsort(classes.astype(np.uint16), kind="stable")
        ranks[order] = np.arange(batch.rows) + np.repeat(seen - (np.cumsum(sizes) - sizes), sizes)
        seen += sizes
        return batch.adding({RANK: Column.of(backend, backend.upload(ranks))}).only(self.names)


def _exactly(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    for batch in batches:
        rows -= batch.rows
        yield batch
        del batch
    if rows:
        raise DataError("a pass found fewer rows than were counted: is a user's function not deterministic?")


@dataclass(frozen=True, eq=False)
class Taken(Source):
    """Rows of another source in the order of an index.

    A rising index streams. Any other is served a budget's worth at a time: those rows are fetched in rising
    order and then permuted, which reads the source more than once but never holds more.
    """

    source: Source
    index: Any
    """A range or int64 row numbers. Until the source's length is known, the user's slice or array."""
    rising: bool | None = None
    """None until then."""
    first: int = 0
    """The position that `index[0]` is for."""

    @classmethod
    def of(cls, source: Source, index: Any) -> Self:
        if source.rows is None:
            return cls(source, index)
        if isinstance(index, slice):
            return cls(source, rows := range(source.rows)[index], rows.step > 0)
        numbers = row_numbers(index, source.rows)
        return cls(source, numbers, bool((numbers[1:] >= numbers[:-1]).all()))

    @property
    def rows(self) -> int | None:
        return None if self.rising is None else self.first + len(self.index)

    @property
    def origin(self) -> Origin:
        return self.source.origin

    def boundaries(self) -> Sequence[int] | None:
        if not self.rising or (cuts := self.source.boundaries()) is None:
            return None
        return [self.first + bisect_left(self.index, cut) for cut in cuts]

    def resolve(self, counter: Counter) -> Self:
        return self.of(self.source.resolve(counter), self.index) if self.rising is None else self

    def narrow(self, names: Collection[str]) -> Self:
        return replace(self, source=self.source.narrow(names))

    def cost(self) -> Cost:
        cost = self.source.cost()
        # The rows as fetched and as joined, beside the index, its order, its sorted form and the inverse.
        kept = 0 if self.rising else 2 * (cost.column_row_bytes + cost.label_row_bytes) + 40
        return cost + Cost(scratch_row_bytes=16, copies=1, kept_row_bytes=kept)

    def _within(self, span: range) -> Any:
        return self.index[span.start - self.first : span.stop - self.first]

    def cut(self, span: range, inputs: list[Any]) -> Self:
        source, index = cut_for_index(self.source, self._within(span), inputs)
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
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            for first in range(0, len(places), context.batch_rows):
                yield fetched.gather(context.backend.upload(places[first : first + context.batch_rows]))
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
        places = [bisect_left(index, cut) for cut in cuts]
        gaps = {low for low, high in pairwise(places) if low == high}
        fences = sorted({0, len(index), *gaps})
        for low, high in pairwise(fences):
            yield range(index[low], index[high - 1] + 1)


def _as_array(index: Any) -> NDArray[np.int64]:
    if not isinstance(index, range):
        return np.asarray(index)
    # The step of a slice that picks one row can be too large for int64.
    return index.start + np.arange(len(index)) * (index.step if len(index) > 1 else 0)
