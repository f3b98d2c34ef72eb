"""Put plans end to end: the source that reads them in turn, and the schema that all of them fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.concat import widened
from coltile.errors import ColumnNotFoundError, ColumnTypeError, DataError
from coltile.expr.recording import joint_lineage
from coltile.limits import MAX_ROWS, check_limit
from coltile.plan import building
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, scratch, width
from coltile.plan.plan import Plan
from coltile.plan.sources import (
    COPY_OF,
    ROW,
    ROW_BITS,
    Context,
    Origin,
    Source,
    Supply,
    overlapping,
    spans_within,
)
from coltile.plan.splits import choosing
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import common_type
from coltile.types.lineage import raw_name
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
        declared, gpu_only = _largest(cost.declared for cost in costs), _largest(cost.gpu_only for cost in costs)
        return Cost(declared, max(cost.copies for cost in costs), max(cost.halo for cost in costs), gpu_only)

    def _conforming_cost(self, segment: Segment) -> Cost:
        changed = [type for name, type in self.schema.types.items() if type != segment.plan.schema.types[name]]
        return Cost.of(
            live_columns("widened columns", sum(map(width, changed))),
            live_columns("row numbers in the whole", WORD_BYTES * len(self.hidden)),
            scratch("temporaries of widening or renumbering", 3 * WORD_BYTES if changed or self.hidden else 0),
        )

    def cut(self, span: range, inputs: list[Any]) -> Self:
        found = overlapping(self.starts, span)
        segments = [
            replace(self.segments[index], plan=self.segments[index].plan.cut(rows, inputs))
            for index, rows in spans_within(self.starts, span).items()
        ]
        return replace(self, segments=segments, starts=self.starts[found.start : found.stop + 1])

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        for index, rows in spans_within(self.starts, span).items():
            for batch in self.segments[index].plan.scan(rows, context):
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


def _largest(alternatives: Iterable[Sequence[Buffer]]) -> tuple[Buffer, ...]:
    largest: dict[tuple[Any, ...], Buffer] = {}
    for buffers in alternatives:
        for purpose, buffer in _summed(buffers).items():
            largest[purpose] = Buffer(*buffer[:3], *map(max, buffer[3:], largest.get(purpose, buffer)[3:]))
    return tuple(largest.values())


def _summed(buffers: Sequence[Buffer]) -> Mapping[tuple[Any, ...], Buffer]:
    """One buffer for each share, name and place."""
    totals: dict[tuple[Any, ...], Buffer] = {}
    for buffer in buffers:
        before = totals.get(buffer[:3], Buffer(*buffer[:3]))
        totals[buffer[:3]] = Buffer(*buffer[:3], *(a + b for a, b in zip(before[3:], buffer[3:], strict=True)))
    return totals


def concat(plans: Sequence[Plan]) -> Plan:
    if len(plans) == 1:
        return plans[0]
    longest = reduce(Schema.with_longer_bins, (plan.schema for plan in plans)).bins
    plans = [_rebinned(plan, longest) for plan in plans]
    schema = _common_schema([plan.schema for plan in plans], longest)
    raw_types = _common_raw_types([plan.schema for plan in plans])
    schema = schema.noting({name: replace(schema.lineage_of(name), raw_type=t) for name, t in raw_types.items()})
    held = schema.adding({raw_name(name): type for name, type in raw_types.items()})
    plans = [_showing_raw(plan, raw_types) for plan in plans]
    # A slice numbers the rows that come out.
    numbered = [plan if plan.exact else choosing.take_slice(plan, None, None, 1) for plan in plans]
    every_space = [space for plan in plans for space in plan.spaces]
    spaces = {space: number for number, space in enumerate(dict.fromkeys(every_space))}
    segments = [
        each for plan in numbered for each in _segments(plan, [spaces[space] for space in plan.spaces], held)
    ]
    source = Concatenated.of(segments, held)
    check_limit("rows", source.rows or 0, MAX_ROWS)
    return Plan(
        source,
        schema,
        draws=max(plan.draws for plan in plans),
        subset=any(plan.subset for plan in plans),
        renumbered=True,
        repeats=len(spaces) < len(every_space) or any(plan.repeats for plan in plans),
        identity=ROW if all(plan.identity == ROW for plan in plans) else COPY_OF,
        joined_spaces=tuple(spaces),
        nesting=1 + max(segment.plan.nesting for segment in segments),
    )


def _rebinned(plan: Plan, longest: Mapping[str, FeatureBins]) -> Plan:
    """Raw values get the codes that longer bins have for them."""
    schema = plan.schema
    due = [name for name in longest if schema.has_raw(name) and not schema.lineage_of(name).covered]
    longer = {name: longest[name] for name in due if longest[name].is_longer_than(schema.bins[name])}
    return building.bin(plan, Bins(longer)) if longer else plan


def _common_raw_types(schemas: Sequence[Schema]) -> dict[str, pa.DataType]:
    """For the binned columns whose raw values all plans still have."""
    types = {}
    for name in schemas[0].bins:
        found = [schema.lineage_of(name).raw_type for schema in schemas]
        types[name] = reduce(lambda a, b: None if a is None or b is None else common_type(a, b), found)
    return {name: type for name, type in types.items() if type is not None}


def _showing_raw(plan: Plan, names: Iterable[str]) -> Plan:
    raw = {raw_name(name): plan.schema.lineage_of(name).raw_type for name in names}
    return replace(plan, schema=plan.schema.adding(raw))


def _segments(plan: Plan, spaces: Sequence[int], schema: Schema) -> list[Segment]:
    """A concat of concats is flat, so that adding one Dataset after another has no limit."""
    source = plan.source
    if isinstance(source, Concatenated) and not plan.steps and plan.schema.types == schema.types:
        return [replace(each, spaces=[spaces[number] for number in each.spaces]) for each in source.segments]
    return [Segment(plan, spaces, plan.identity)]


def _common_schema(schemas: Sequence[Schema], bins: Mapping[str, FeatureBins]) -> Schema:
    first = schemas[0]
    types = dict(first.types)
    for number, other in enumerate(schemas[1:], 1):
        for name in {**types, **other.types}:
            if name not in types or name not in other.types:
                has, lacks = (0, number) if name in types else (number, 0)
                raise ColumnNotFoundError(
                    f"Dataset {has} has column {name!r} and Dataset {lacks} does not: "
                    "drop() it there, or add it as None with with_columns()"
                )
            if (name in first.bins) != (name in other.bins):
                has, lacks = (0, number) if name in first.bins else (number, 0)
                raise ColumnTypeError(
                    f"column {name!r} is binned in Dataset {has} and not in Dataset {lacks}: bin all of them alike"
                )
            if name in bins and not bins[name].extends(other.bins[name]):
                raise ColumnTypeError(f"column {name!r} has other bins in Dataset {number}: bin all of them alike")
            if (common := common_type(so_far := types[name], type := other.types[name])) is None:
                raise ColumnTypeError(
                    f"column {name!r} is {type} in Dataset {number} and {so_far} before it: cast() one"
                )
            types[name] = common
    return Schema(types, bins, joint_lineage(schemas, Schema(types, bins)))
