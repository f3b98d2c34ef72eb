"""Pages that a reader has loaded, before it makes rows of them. Kernels take them whole, by address."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.search.labels import Spans, copied
from coltile.columns.arrow import used_places
from coltile.columns.column import Column
from coltile.io.parquet.pages.bodies import string_spans
from coltile.io.parquet.pages.records import TABLE, Pages
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import label_type, storage_dtype

_LONG_LABEL_BYTES = 256


class PagedColumn(NamedTuple):
    """A column that the page reader takes."""

    number: int
    """Its place among all the columns that are read."""
    name: str
    type: pa.DataType
    dtype: np.dtype[Any]
    label_type: pa.DataType | None
    label_bytes: int
    """The text that is planned for a row."""
    note_bytes: int
    """Beside each entry: for its code if it is binned, and else for the position of a label."""


def paged_columns(
    types: Mapping[str, pa.DataType], paged: Mapping[str, int], bins: Mapping[str, FeatureBins]
) -> dict[str, PagedColumn]:
    """`paged` has the bytes of text that are planned for a row of each. Those with `bins` come as codes."""
    columns = {}
    for number, (name, type) in enumerate(types.items()):
        if name in paged:
            dtype, labels = storage_dtype(type), label_type(type)
            note_bytes = bins[name].dtype.itemsize if name in bins else 0 if labels is None else dtype.itemsize
            columns[name] = PagedColumn(number, name, type, dtype, labels, paged[name], note_bytes)
    return columns


class Entries(NamedTuple):
    """A `TABLE` for Python: a dictionary, or the values of some plain pages. They hold no nulls."""

    column: PagedColumn
    values: Any
    """The `Spans` of labels, or else the numbers."""
    notes: NDArray[np.uint8]
    record: Any


@dataclass(eq=False, slots=True)
class PageBuffer:
    """Decompressed pages, and the tables of entries among them."""

    pages: Pages
    tables: tuple[int, int]
    """The address and the number of the `TABLE`s."""
    stop: int
    """Its pages hold no row from here on."""
    longest_dictionary: int
    """In entries. Unless it is -1, the pages of later buffers refer to this one."""
    memory: NDArray[np.uint8]
    """It begins with the pages' data, and has the tables and their notes."""
    page_records: NDArray[Any]
    is_binned: bool = False
    made: dict[int, Entries] = field(default_factory=dict)
    """By the table's number."""

    @property
    def table_records(self) -> NDArray[Any]:
        tables_at, count = self.tables
        return np.frombuffer(self.memory, TABLE, count, tables_at - self.pages.data_at)

    @property
    def columns(self) -> set[int]:
        return set(self.page_records["column"].tolist())

    def entries(self, columns: Mapping[int, PagedColumn], first_row: int) -> list[Entries]:
        """Those of some columns, given by number, that the rows from `first_row` on may refer to."""
        records, found = self.table_records, []
        for number, (column, is_dictionary) in enumerate(records[["column", "is_dictionary"]].tolist()):
            if column in columns and (is_dictionary or first_row < self.stop):
                if number not in self.made:
                    self.made[number] = self._entries(columns[column], records[number])
                found.append(self.made[number])
            elif column in columns:
                self.made.pop(number, None)
        return found

    def _entries(self, column: PagedColumn, record: Any) -> Entries:
        count, start = int(record["entries"]), self.pages.data_at
        stored = np.frombuffer(self.memory, np.uint8, record["size_bytes"], record["address"] - start)
        notes = np.frombuffer(self.memory, np.uint8, count * column.note_bytes, record["out_address"] - start)
        if column.label_type is None:
            return Entries(column, stored.view(column.dtype), notes, record)
        return Entries(column, string_spans(stored, count), notes, record)


def with_labels(column: Column, spans: Spans) -> Column:
    """Host positions among `ColumnChunks.labels`, with a copy of their text, of which pages can hold far more."""
    type, positions = label_type(column.type), column.values
    is_much = len(spans) > 2 * len(column) or spans[:, 1].sum() > _LONG_LABEL_BYTES * len(spans)
    if is_much and not pa.types.is_dictionary(column.type):
        used = used_places(column, len(spans))
        spans, positions = spans.compress(used, axis=0), (np.cumsum(used, dtype=np.int32) - 1).clip(0)[positions]
    return Column(column.backend, column.type, positions, column.valid, copied(spans, type))
