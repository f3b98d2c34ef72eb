"""The source of `concat`: several plans, end to end."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.concat import widened
from coltile.errors import DataError
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, scratch, width
from coltile.plan.plan import Plan
from coltile.plan.side_inputs import Supply
from coltile.plan.sources.source import COPY_OF, ROW, ROW_BITS, Context, Origin, Source, overlapping
from coltile.types.schema import Schema

_FREE_CUT_ROWS = 1 << 12
_MOST_FREE_CUTS = 1 << 10


@dataclass(frozen=True)
class Segment:
    """One of the plans. Its steps keep all rows."""

    plan: Plan
    spaces: Sequence[int]
    """For each of the plan's row spaces, its number among those of the whole."""
    identity: str


@dataclass(frozen=True, eq=False)
class Concatenated(Source):
    segments: Sequence[Segment]
    schema: Schema
    starts: Sequence[int] = ()
    """The position of each segment's first row, and of the end. Empty until all their lengths are known."""
    hidden: tuple[str, ...] = ()
    """Which of `ROW` and `COPY_OF` are wanted."""

    @classmethod
    def of(cls, segments: Sequence[Segment], schema: Schema) -> Self:
        if any(segment.plan.rows is None for segment in segments):
            return cls(segments, schema)
        return cls(segments, schema, tuple(accumulate((each.plan.source.length for each in segments), initial=0)))

    @property
    def rows(self) -> int | None:
        return self.starts[-1] if self.starts else None

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(origin for segment in self.segments for origin in segment.plan.source.origins)

    def boundaries(self) -> Sequence[int]:
        cuts = set(self.starts)
        for segment, start in zip(self.segments, self.starts, strict=False):
            source = segment.plan.source
            anywhere = range(0, source.length, max(_FREE_CUT_ROWS, source.length // _MOST_FREE_CUTS))
            cuts.update(start + cut for cut in source.boundaries() or anywhere)
        return sorted(cuts)

    def resolve(self, supply: Supply) -> Self:
        return self.of([replace(each, plan=each.plan.resolve(supply)) for each in self.segments], self.schema)

    def on_host(self) -> "Source":
        return replace(self, segments=[replace(each, plan=each.plan.on_host()) for each in self.segments])

    def narrow(self, names: Collection[str]) -> Self:
        hidden = tuple(name for name in (ROW, COPY_OF) if name in names)
        schema = self.schema.select([name for name in names if name not in hidden])
        segments = []
        for each in self.segments:
            own_hidden = [each.identity if name == COPY_OF else name for name in hidden]
            segments.append(replace(each, plan=each.plan.narrow(dict.fromkeys([*schema.names, *own_hidden]))))
        return replace(self, segments=segments, schema=schema, hidden=hidden)

    def cost(self) -> Cost:
        """Segments are read one after another, so each buffer counts at its largest."""
        costs = [segment.plan.cost() + self._conforming_cost(segment) for segment in self.segments]
        largest: dict[tuple[Any, ...], Buffer] = {}
        for cost in costs:
            for label, buffer in _summed(cost.declared).items():
                sizes = map(max, buffer[3:], largest.get(label, buffer)[3:])
                largest[label] = Buffer(buffer.share, buffer.name, buffer.place, *sizes)
        copies, halo = max(cost.copies for cost in costs), max(cost.halo for cost in costs)
        return Cost.of(*largest.values(), copies=copies, halo=halo)

    def _conforming_cost(self, segment: Segment) -> Cost:
        changed = [type for name, type in self.schema.types.items() if type != segment.plan.schema.types[name]]
        return Cost.of(
            live_columns("widened columns", sum(map(width, changed))),
            live_columns("row numbers in the whole", WORD_BYTES * len(self.hidden)),
            scratch("temporaries of widening or renumbering", 3 * WORD_BYTES if changed or self.hidden else 0),
        )

    def _within(self, index: int, span: range) -> range:
        start, stop = self.starts[index : index + 2]
        return range(max(span.start, start) - start, min(span.stop, stop) - start)

    def cut(self, span: range, inputs: list[Any]) -> Self:
        found = overlapping(self.starts, span)
        segments = [
            replace(self.segments[index], plan=self.segments[index].plan.cut(self._within(index, span), inputs))
            for index in found
        ]
        return replace(self, segments=segments, starts=self.starts[found.start : found.stop + 1])

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        for index in overlapping(self.starts, span):
            for batch in self.segments[index].plan.scan(self._within(index, span), context):
                yield self._conformed(batch, self.segments[index])
                del batch

    def _conformed(self, batch: Batch, segment: Segment) -> Batch:
        own_types, backend = segment.plan.schema.types, batch.backend
        changed = {
            name: _widened(name, batch.column(name), type)
            for name, type in self.schema.types.items()
            if type != own_types[name]
        }
        for name in self.hidden:
            numbers = batch.column(segment.identity if name == COPY_OF else name).values
            moves = (np.array(segment.spaces, np.int64) - np.arange(len(segment.spaces))) << ROW_BITS
            changed[name] = Column.of(backend, numbers + backend.upload(moves)[numbers >> ROW_BITS])
        entries = batch.adding(changed).only((*self.schema.names, *self.hidden)).entries
        return Batch(backend, batch.rows, entries, self.schema.bins)


def _widened(name: str, column: Column, type: pa.DataType) -> Column:
    try:
        return widened(column, type)
    except pa.ArrowInvalid as error:
        raise DataError(f"column {name!r} does not fit the type {type} that concat() gave it: {error}") from error


def _summed(buffers: Sequence[Buffer]) -> Mapping[tuple[Any, ...], Buffer]:
    """One buffer for each share, name and place."""
    totals: dict[tuple[Any, ...], Buffer] = {}
    for buffer in buffers:
        before = totals.get(buffer[:3], Buffer(*buffer[:3]))
        totals[buffer[:3]] = Buffer(*buffer[:3], *(a + b for a, b in zip(before[3:], buffer[3:], strict=True)))
    return totals
