"""The source that numbers the rows of a plan, from a pass that counted them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.hashing import keys_of
from coltile.columns.streams import clip
from coltile.errors import DataError
from coltile.limits import MAX_CLASSES, check_limit
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, scratch
from coltile.plan.plan import Plan
from coltile.plan.sources import Context, Memo, Origin, SideInput, Source, Supply, overlapping
from coltile.plan.splits import RANK
from coltile.plan.splits.group_folds import check_strata
from coltile.types.lineage import shown_name


@dataclass(frozen=True)
class Count:
    """What a counting pass found in one span."""

    span: range
    rows: int
    keys: NDArray[np.uint64]
    """The sorted keys of the classes that are there, if the pass was by class."""
    class_rows: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class RowCounts(SideInput[list[Count]]):
    """The rows that a resolved plan gives for each span of its source, and for each class of the column `by`."""

    plan: Plan
    by: str | None
    shared: Memo

    @property
    def memo(self) -> Memo:
        return self.shared.for_data(self.plan.narrow([] if self.by is None else [self.by]).source.stamps())


@dataclass(frozen=True, eq=False)
class Counted(Source):
    """The rows that come out of a plan, numbered by a counting pass. With `by`, each also has its `RANK`."""

    plan: Plan
    by: str | None = None
    counts: Memo = field(default_factory=Memo)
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
    def origins(self) -> tuple[Origin, ...]:
        return self.plan.source.origins

    def boundaries(self) -> Sequence[int]:
        return self.starts

    def resolve(self, supply: Supply) -> "Counted":
        if self.starts:
            return self
        plan = self.plan.resolve(supply)
        counts = supply(RowCounts(plan, self.by, self.counts))
        keys = np.unique(np.concatenate([count.keys for count in counts]))
        check_limit(f"classes of column {shown_name(self.by or '')!r}", len(keys), MAX_CLASSES)
        ranks = np.zeros((len(counts) + 1, len(keys)), np.int64)
        for row, count in zip(ranks[1:], counts, strict=True):
            row[np.searchsorted(keys, count.keys)] = count.class_rows
        check_strata(shown_name(self.by or ""), ranks.sum(0))
        starts = tuple(accumulate((count.rows for count in counts), initial=0))
        # The memo is left behind, or each task would be sent the counts of all spans.
        return Counted(plan, self.by, Memo(), [count.span for count in counts], starts, keys, ranks.cumsum(0))

    def on_host(self) -> "Source":
        return replace(self, plan=self.plan.on_host())

    def narrow(self, names: Collection[str]) -> Self:
        if self.by is None or RANK not in names:
            return replace(self, plan=self.plan.narrow(names), by=None)
        needed = {name: None for name in (*names, self.by) if name != RANK}
        return replace(self, plan=self.plan.narrow(needed), names=tuple(names))

    def cost(self) -> Cost:
        if self.by is None:
            return self.plan.cost()
        return self.plan.cost() + Cost.of(
            live_columns("ranks", WORD_BYTES),
            scratch("keys of classes", 2 * WORD_BYTES),
            Buffer("scratch", "each row's class, order, offset and rank", "host", row_bytes=4 * WORD_BYTES),
        )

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
