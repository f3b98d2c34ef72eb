"""The source whose data is a matrix, with some other columns beside it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.errors import ArgumentError
from coltile.io.arrow import whole_table
from coltile.plan.cost import Buffer, Cost, live_columns, width
from coltile.plan.plan import Plan
from coltile.plan.sources.memory import ArrowSource
from coltile.plan.sources.source import ROW, Context, Origin
from coltile.table.incoming import reaches_of, settle
from coltile.table.matrices import STEP_BYTES, Rectangle, default_names, on_host
from coltile.types.dtypes import arrow_type
from coltile.types.schema import Schema, as_names, flat_types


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
