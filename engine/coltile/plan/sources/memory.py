"""The sources whose data is in memory: an Arrow table, a matrix, persisted partitions, and a Dask frame's."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from coltile.columns.arrow import text_bytes
from coltile.columns.batch import Batch, batch_from_arrow
from coltile.columns.column import Column
from coltile.columns.streams import planned_text_bytes, slices
from coltile.devices import backend_for
from coltile.errors import ArgumentError, DataError
from coltile.io.arrow import Measures, head_of, partition_to_arrow, whole_table
from coltile.io.parquet.hints import UNNAMED_INDEX
from coltile.plan.cost import Buffer, Cost, live_columns, live_text, width
from coltile.plan.plan import Plan
from coltile.plan.sources import ROW, Context, Memo, Origin, SideInput, Supply
from coltile.table.exchange import reaches_of, settle, with_notes
from coltile.table.matrices import STEP_BYTES, Rectangle, default_names, on_host
from coltile.types.dtypes import STRINGS, arrow_type, dictionary_type, kind_of
from coltile.types.schema import Schema, as_names, flat_types, require_flat
from coltile.types.text import plural


@dataclass(frozen=True, kw_only=True)
class _InMemory(Origin):
    types: Mapping[str, pa.DataType]
    text_widths: Mapping[str, int]

    def narrow(self, names: Collection[str]) -> Self:
        source = super().narrow(names)
        for name in source.names:
            require_flat(name, self.types[name])
        text_widths = {name: self.text_widths[name] for name in source.names if name in self.text_widths}
        return replace(source, types={name: self.types[name] for name in source.names}, text_widths=text_widths)

    def cost(self) -> Cost:
        columns = live_columns("columns as read", sum(map(width, self.types.values())))
        return self.numbering_cost() + Cost.of(columns, live_text(sum(self.text_widths.values())))

    def _from_table(self, table: pa.Table, span: range, context: Context) -> Iterator[Batch]:
        if not self.names:
            yield from slices(Batch(context.backend, span.stop, {}), span, context.batch_rows)
            return
        for records in table.slice(span.start, len(span)).to_batches(context.batch_rows):
            if records.num_rows:
                yield batch_from_arrow(records, self.types, context.backend, self.describe())


class _Rows:
    """Rows of an Arrow table. A plain slice would be pickled with every buffer of the whole table."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __reduce__(self) -> tuple[Any, ...]:
        # Views point into buffers that no copy trims, so they travel as ordinary strings.
        views = (pa.string_view(), pa.binary_view())
        columns = [c.cast(dictionary_type(c.type)) if c.type in views else c for c in self.table.columns]
        copies = [pa.chunked_array([pa.concat_arrays([k]) for k in c.chunks], c.type) for c in columns]
        return _Rows, (pa.Table.from_arrays(copies, names=self.table.column_names),)


@dataclass(frozen=True, kw_only=True)
class ArrowSource(_InMemory):
    watched = False

    chunks: Sequence[_Rows]

    @classmethod
    def of(cls, table: pa.Table, types: Mapping[str, pa.DataType]) -> Self:
        text_widths = {
            name: 8 + sum(map(text_bytes, table.column(name).chunks)) // max(table.num_rows, 1)
            for name, type in types.items()
            if kind_of(type) in STRINGS
        }
        starts = (0, table.num_rows)
        return cls(names=tuple(types), chunks=[_Rows(table)], starts=starts, types=types, text_widths=text_widths)

    def describe(self) -> str:
        return "an Arrow table"

    def stamp(self) -> int:
        digest = xxhash.xxh3_64()
        for chunk in (chunk for column in self.chunks[0].table.columns for chunk in column.chunks):
            categories = chunk.dictionary.buffers() if pa.types.is_dictionary(chunk.type) else ()
            for buffer in filter(None, (*chunk.buffers(), *categories)):
                digest.update(buffer)
        return digest.intdigest()

    def boundaries(self) -> None:
        return None

    def narrow(self, names: Collection[str]) -> Self:
        source = super().narrow(names)
        return replace(source, chunks=[_Rows(self.chunks[0].table.select(source.names))])

    def cut(self, span: range, inputs: list[Any]) -> Self:
        table = self.chunks[0].table.slice(max(span.start - self.starts[0], 0), len(span))
        return replace(self, chunks=[_Rows(table)], starts=(span.start, span.stop))

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        return self._from_table(self.chunks[0].table, span, context)


@dataclass(frozen=True, kw_only=True)
class _Results(_InMemory):
    """Chunks that other tasks make. The client holds their handles, and a task is given their values."""

    @cached_property
    def longest_task(self) -> int | None:
        return max((stop - start for start, stop in pairwise(self.starts)), default=0) or None

    @property
    def remote(self) -> bool:
        return not all(isinstance(chunk, Batch) for chunk in self.chunks[:1])

    def cut(self, span: range, inputs: list[Any]) -> Self:
        piece = super().cut(span, inputs)
        positions = range(len(inputs), len(inputs) + len(piece.chunks))
        inputs.extend(piece.chunks)
        return replace(piece, chunks=positions)


@dataclass(frozen=True, kw_only=True)
class PersistedSource(_Results):
    """Batches. Those of a subset keep their source row numbers, so that persisting changes no sample."""

    def describe(self) -> str:
        return plural(len(self.chunks), "persisted partition")

    def narrow(self, names: Collection[str]) -> Self:
        if ROW in names and ROW in self.types:
            source = super().narrow(names)
            return replace(source, names=tuple(names), types={**source.types, ROW: self.types[ROW]}, numbered=False)
        return super().narrow(names)

    def on_host(self) -> Self:
        return replace(
            self, chunks=[chunk.only(self.names).to_backend(backend_for("cpu")) for chunk in self.chunks]
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        held = context.inputs[self.chunks[index]].only(self.names)
        return (batch.to_backend(context.backend) for batch in slices(held, span, context.batch_rows))


@dataclass(frozen=True)
class FrameSizes(SideInput[list[Measures]]):
    """For each of some frames that Dask tasks make, its rows and the bytes in a row of some columns."""

    handles: Sequence[Any]
    names: Collection[str]

    @property
    def memo(self) -> Memo:
        return Memo()


@dataclass(frozen=True, kw_only=True)
class FrameSource(_Results):
    """pandas or cuDF frames, whose lengths and text only a pass can tell."""

    heads: Mapping[tuple[int, int], frozenset[int]] = field(default_factory=dict)
    """By the start and the end of a partition's rows."""
    watched = False

    def describe(self) -> str:
        return f"a Dask frame of {plural(len(self.chunks), 'partition')}"

    def resolve(self, supply: Supply) -> Self:
        if self.starts:
            return self
        sizes = supply(FrameSizes(self.chunks, frozenset(self.text_widths)))
        starts = tuple(accumulate((each.rows for each in sizes), initial=0))
        text_widths = planned_text_bytes((each.rows, each.row_bytes) for each in sizes)
        heads = {ends: each.head for ends, each in zip(pairwise(starts), sizes, strict=True)}
        return replace(self, starts=starts, text_widths=text_widths, heads=heads)

    def cut(self, span: range, inputs: list[Any]) -> Self:
        piece = super().cut(span, inputs)
        return replace(piece, heads={ends: self.heads[ends] for ends in pairwise(piece.starts)})

    def read(self, index: int, span: range, context: Context) -> Iterator[Batch]:
        frame = context.inputs[self.chunks[index]]
        first, end = self.starts[index : index + 2]
        if len(frame) != end - first:
            raise DataError("a partition of the Dask frame changed its length between two passes: persist() it")
        if (head := self.heads[first, end]) and head.isdisjoint(head_of(frame)):
            raise DataError("the Dask frame has other rows in each pass: persist() it, or seed what it draws")
        for start in range(span.start, span.stop, context.batch_rows):
            rows = range(start, min(start + context.batch_rows, span.stop))
            table = partition_to_arrow(frame, rows, self.types)
            yield from self._from_table(table, range(len(rows)), context)


def shown_schema(
    types: Mapping[str, pa.DataType],
    columns: str | Iterable[str] | None = None,
    index_columns: Collection[str] = (),
) -> Schema:
    """The columns that were asked for, or all but an unnamed index."""
    named = (name for name in types if not UNNAMED_INDEX.fullmatch(name) and name not in index_columns)
    return Schema(types).select(tuple(named) if columns is None else as_names(columns))


def arrow_plan(data: Any, caller: str) -> Plan:
    table = whole_table(data, caller)
    settle(types := flat_types(table.schema, "the table"), reaches_of(table))
    return Plan(ArrowSource.of(table, types), with_notes(shown_schema(types), table.schema))


@dataclass(frozen=True, kw_only=True)
class MatrixSource(Origin):
    """Its one chunk is a Rectangle."""

    watched = False

    places: Mapping[str, int]
    """Of the names that are the rectangle's columns, in its order."""
    others: ArrowSource

    def describe(self) -> str:
        return "a matrix"

    def boundaries(self) -> None:
        return None

    def narrow(self, names: Collection[str]) -> Self:
        own = [name for name in names if name in self.places]
        return replace(
            super().narrow(names),
            chunks=[self.chunks[0].only([self.places[name] for name in own])],
            places={name: place for place, name in enumerate(own)},
            others=self.others.narrow([name for name in names if name not in self.places and name != ROW]),
        )

    def entries(self, span: range, most: int) -> Iterator[tuple[str, NDArray[np.int64], Column]]:
        """Of a sparse matrix: each column's name, row numbers and values, in runs of at most so many."""
        rectangle = self.chunks[0].cut(range(span.start - self.starts[0], span.stop - self.starts[0]))
        for name, (rows, values) in zip(self.places, rectangle.entries(), strict=True):
            for run in (slice(start, start + most) for start in range(0, len(rows), most)):
                numbers = rows[run].astype(np.int64) + (span.start - rectangle.rows.start)
                yield name, numbers, Column.of(rectangle.backend, values[run].astype(rectangle.dtype))

    def cost(self) -> Cost:
        row_bytes = len(self.places) * width(arrow_type(self.chunks[0].dtype))
        steps = Buffer("decoding", "rows of the matrix, as read and as picked", "host", 2 * STEP_BYTES)
        return (
            self.numbering_cost()
            + self.others.cost()
            + Cost.of(live_columns("columns of the matrix", row_bytes), steps)
        )

    def cut(self, span: range, inputs: list[Any]) -> Self:
        first = max(span.start - self.starts[0], 0)
        rectangle, others = self.chunks[0].cut(range(first, first + len(span))), self.others.cut(span, inputs)
        return replace(self, chunks=[rectangle], starts=(span.start, span.stop), others=others)

    def read(self, index: int, span: range, context: Context) -> Iterator[Batch]:
        position = span.start
        for others in self.others.read(index, span, context):
            rows, position = range(position, position + others.rows), position + others.rows
            yield others.adding(self._columns(rows).to_backend(context.backend).entries).only(self.names)

    def _columns(self, rows: range) -> Batch:
        rectangle = self.chunks[0].cut(rows)
        backend, type = rectangle.backend, arrow_type(rectangle.dtype)
        with backend.activate():
            arrays = zip(self.places, rectangle.columns(), strict=True)
            return Batch(backend, len(rows), {name: Column(backend, type, values) for name, values in arrays})


def matrix_plan(matrix: Any, names: str | Iterable[str] | None, columns: Mapping[str, Any]) -> Plan:
    rectangle = Rectangle.of(matrix)
    rows, count = matrix.shape
    own = default_names(count) if names is None else as_names(names)
    if len(own) != count:
        raise ArgumentError(f"the matrix has {count:,} columns, and names has {len(own):,}")
    every = as_names([*own, *columns])
    table = whole_table({name: on_host(each) for name, each in columns.items()}, "from_numpy")
    if columns and len(table) != rows:
        raise ArgumentError(f"column {next(iter(columns))!r} has {len(table):,} rows, and the matrix has {rows:,}")
    settle(types := flat_types(table.schema, "the table"), reaches_of(table))
    others = replace(ArrowSource.of(table, types), starts=(0, rows))
    places = {name: place for place, name in enumerate(own)}
    source = MatrixSource(names=every, chunks=[rectangle], starts=(0, rows), places=places, others=others)
    return Plan(source, Schema(dict.fromkeys(own, arrow_type(rectangle.dtype)) | types))
