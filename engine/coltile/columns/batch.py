"""The engine's table in memory. Its callers have checked their arguments and activated the backend."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from coltile.columns.arrow import column_from_arrow, compacted, to_arrow
from coltile.columns.column import Column, arrival_backend, moved
from coltile.columns.encoding.bundles import Member, by_bundle
from coltile.columns.subrow import gather
from coltile.devices import Array, Backend, backend_for
from coltile.errors import DataError
from coltile.types.bins import FeatureBins
from coltile.types.schema import Schema
from tileplan import ceil_div

Entry = Column | Member


def held_column(entry: Entry) -> Column:
    return entry.column if isinstance(entry, Member) else entry


@dataclass(frozen=True, eq=False)
class Batch:
    """Named columns of equal length on one device. Batches share arrays, so nobody writes to them."""

    backend: Backend
    rows: int
    entries: Mapping[str, Entry]
    bins: Mapping[str, FeatureBins] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.physical())

    @property
    def text_widths(self) -> dict[str, int]:
        """For each column with labels, their bytes for each row."""
        return {
            name: ceil_div(entry.labels.nbytes, max(self.rows, 1))
            for name, entry in self.entries.items()
            if isinstance(entry, Column) and entry.labels is not None
        }

    @property
    def schema(self) -> Schema:
        types = {n: pa.uint8() if isinstance(e, Member) else e.type for n, e in self.entries.items()}
        return Schema(types, {name: self.bins[name] for name in types if name in self.bins})

    def physical(self) -> list[Column]:
        """The columns in memory, each once."""
        return list({id(column): column for column in map(held_column, self.entries.values())}.values())

    def column(self, name: str) -> Column:
        return self.columns([name])[name]

    def columns(self, names: Collection[str]) -> dict[str, Column]:
        """A column for each name, with bundled features expanded."""
        columns, shared = by_bundle(self.entries, names)
        for member, group in shared:
            columns.update(zip(group, member.bundle.expand(member.column, group), strict=True))
        return {name: columns[name] for name in names}

    def repeated(self, single: Column) -> Column:
        """A host column of one row, as long as the batch and on its device."""
        arrays = [self.backend.xp.full(self.rows, array[0], array.dtype) for array in single.arrays()]
        return single.with_arrays(arrays, self.backend)

    def only(self, names: Collection[str]) -> "Batch":
        if list(names) == list(self.entries):
            return self
        bins = {name: self.bins[name] for name in names if name in self.bins}
        return Batch(self.backend, self.rows, {name: self.entries[name] for name in names}, bins)

    def adding(self, entries: Mapping[str, Entry], bins: Mapping[str, FeatureBins] | None = None) -> "Batch":
        kept = {name: feature for name, feature in self.bins.items() if name not in entries}
        return Batch(self.backend, self.rows, {**self.entries, **entries}, {**kept, **(bins or {})})

    def gather(self, rows: Array, buffers: list[Array] | None = None) -> "Batch":
        """Rows by int64 numbers that are in range, written to `buffers` if given."""
        columns = gather(self.backend, self.physical(), rows, [] if buffers is None else buffers)
        return self.over(self.backend, len(rows), columns)

    def where(self, mask: Array) -> "Batch":
        rows = self.backend.select(mask)
        return self if len(rows) == self.rows else self.gather(rows)

    def slice(self, start: int, stop: int) -> "Batch":
        """A view of the rows from `start` to `stop`, either of which may lie outside the batch."""
        start, stop = min(max(start, 0), self.rows), max(min(stop, self.rows), 0)
        if stop - start == self.rows:
            return self
        return self._with_arrays(max(stop - start, 0), lambda array: array[start:stop])

    def _with_arrays(self, rows: int, change: Callable[[Array], Array]) -> "Batch":
        columns = [column.with_arrays([change(array) for array in column.arrays()]) for column in self.physical()]
        return self.over(self.backend, rows, columns)

    def compacted(self) -> "Batch":
        """Without the labels of rows that it has lost, so that keeping it keeps little else."""
        if all(isinstance(entry, Member) or entry.labels is None for entry in self.entries.values()):
            return self
        return self.over(self.backend, self.rows, [compacted(column) for column in self.physical()])

    def detached(self) -> "Batch":
        """Fit to be kept while more are read. On a GPU, columns can share an allocation with those it has lost."""
        if self.device == "cpu":
            return self
        with self.backend.activate():
            columns = self.physical()
            copies = iter(self.backend.concatenate([[array] for each in columns for array in each.arrays()]))
        return self._with_arrays(self.rows, lambda _: next(copies))

    def to_backend(self, backend: Backend) -> "Batch":
        if backend is self.backend:
            return self
        return self.over(backend, self.rows, moved(self.physical(), backend))

    def over(self, backend: Backend, rows: int, columns: Sequence[Column]) -> "Batch":
        """The same features over other physical columns."""
        new = dict(zip(map(id, self.physical()), columns, strict=True))
        entries: dict[str, Entry] = {
            name: Member(new[id(entry.column)], entry.bundle) if isinstance(entry, Member) else new[id(entry)]
            for name, entry in self.entries.items()
        }
        return Batch(backend, rows, entries, self.bins)

    def to_arrow(self) -> pa.Table:
        if not self.entries:
            return pa.Table.from_arrays([pa.nulls(self.rows)], names=[""]).select([])
        columns = self.to_backend(backend_for("cpu")).columns(self.entries)
        return pa.Table.from_arrays([to_arrow(column) for column in columns.values()], names=list(columns))

    def __reduce__(self) -> tuple[Any, ...]:
        # A spill on the default stream would hold up every task.
        with self.backend.task():
            host = self.to_backend(backend_for("cpu"))
        return _restore, (self.device, self.rows, host.entries, self.bins)


def widest_texts(tables: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """For each column, the greatest of several batches' `text_widths`."""
    largest: dict[str, int] = {}
    for table in tables:
        largest |= {name: max(size, largest.get(name, 0)) for name, size in table.items()}
    return largest


def _restore(device: str, *fields: Any) -> Batch:
    backend = arrival_backend(device)
    with backend.task(), backend.keeping():
        return Batch(backend_for("cpu"), *fields).to_backend(backend)


def batch_from_arrow(
    records: pa.RecordBatch, types: Mapping[str, pa.DataType], backend: Backend, origin: str
) -> Batch:
    """All columns of a record batch, widened to `types`. `origin` names its source in errors."""
    entries, host = {}, backend_for("cpu")
    for name, array in zip(records.schema.names, records.columns, strict=True):
        try:
            entries[name] = column_from_arrow(array, types[name], host)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(f"column {name!r} of {origin} does not fit the type {types[name]}: {error}") from error
    return Batch(host, records.num_rows, entries).to_backend(backend)


def empty_batch(schema: Schema, backend: Backend) -> Batch:
    columns = {name: Column.nulls(backend, type, 0) for name, type in schema.types.items()}
    return Batch(backend, 0, {n: c.with_arrays([c.values]) for n, c in columns.items()}, schema.bins)
