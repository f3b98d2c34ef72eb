"""The pages that are held of some columns of one row group."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.binning.search.labels import Spans, copied
from coltile.columns.arrow import host_values
from coltile.io.parquet.pages.chunks import Chunks, Run
from coltile.io.parquet.pages.entries import Entries, Load, PagedColumn
from coltile.io.parquet.pages.loads import Loader
from coltile.io.parquet.pages.room import Room
from coltile.io.parquet.pages.table import STRAY_INDEX
from coltile.io.parquet.paths import BAND_BYTES, IrregularError


class Band:
    """Chunks whose pages are read together. It is an `ops.entries.Band`, where the contracts are.

    Rows count from the start of the row group. Any method may raise `IrregularError`.
    """

    def __init__(self, chunks: Chunks, run: Run, stop_row: int) -> None:
        self.columns = run.columns
        self.texts: Mapping[int, PagedColumn] = {
            column.number: column for column in run.columns if column.label_type is not None
        }
        self.is_windowed_text = not run.whole_bytes and bool(self.texts)
        self._chunks, self._run, self._stop_row = chunks, run, stop_row
        self._loader = Loader(chunks, run, stop_row)
        self._loads: list[Load] = []
        self._room: Room | None = None
        """That its first load may be in."""

    def nullable(self, rows: range) -> list[int]:
        """For each column, whether these rows may have a null."""
        self.loaded(rows)
        return self._chunks.nullable(self._run)

    def reach(self, rows: range) -> int:
        """Where a batch of `rows` must end for windowed text to be no longer than planned."""
        while self._loader.row < rows.stop:
            sizes = [load.pages.data_bytes for load in self._loads if load.stop > rows.start]
            if self._loader.row > rows.start and sum(sizes[1:]) > len(rows) * self.columns[0].label_bytes:
                return self._loader.row
            self._load(rows.start, is_last_use=False)
        return rows.stop

    def loaded(self, rows: range) -> list[Load]:
        while self._loader.row < rows.stop:
            self._load(rows.start, is_last_use=rows.stop >= self._stop_row)
        return self._loads

    def release(self, row: int) -> None:
        if row >= self._stop_row:
            self._loads = []
            if self._room is not None:
                self._chunks.spare_room.append(self._room)
                self._room = None
        else:
            self._loads = [load for load in self._loads if load.stop > row or load.longest_dictionary >= 0]

    def labels(self, rows: range, columns: Mapping[int, PagedColumn], first: int = 0) -> dict[str, Spans]:
        tables: dict[str, list[Entries]] = {column.name: [] for column in columns.values()}
        for load in self.loaded(rows) if columns else ():
            for entries in load.entries(columns, rows.start):
                tables[entries.column.name].append(entries)
        return {name: _number_labels(found, first) for name, found in tables.items()}

    def check(self, fault: int) -> None:
        if fault == STRAY_INDEX:
            # pyarrow notices this only at some batch sizes.
            raise self._chunks.ranges.damage("a page refers to an entry that its dictionary lacks")
        if fault < 0:
            raise IrregularError

    def _load(self, first_row: int, is_last_use: bool) -> None:
        """Pages that are about to be released stay where they were read. Others get just the memory they need."""
        room, may_stay = self._chunks.take_room(), is_last_use and self._run.whole_bytes > 0 and self._room is None
        if (load := self._loader.load(first_row, room, may_stay)) is not None:
            self._loads.append(load)
        if may_stay:
            self._room = room
        elif load is None or self._run.whole_bytes or load.pages.data_bytes <= BAND_BYTES:
            # The room that a huge page was read into is not worth keeping.
            self._chunks.spare_room.append(room)


def _number_labels(tables: Sequence[Entries], first: int) -> Spans:
    """Join a column's labels, and note the position of each entry among them."""
    column, labels = tables[0].column, np.concatenate([each.values for each in tables])
    positions = np.arange(first, first + len(labels), dtype=np.int32)
    if pa.types.is_dictionary(column.type):
        # The labels of a dictionary must not repeat, as those of plain pages do.
        encoded = pc.dictionary_encode(copied(labels, column.label_type))
        places, entries, labels = host_values(encoded.indices), labels, labels[: len(encoded.dictionary)].copy()
        positions, labels[places] = places + np.int32(first), entries
    for each in tables:
        each.notes.view(np.int32)[:] = positions[: len(each.values)]
        positions = positions[len(each.values) :]
    return labels
