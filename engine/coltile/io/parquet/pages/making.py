"""Make the rows of page batches on the CPU: codes of the columns that have bins, and values of the others.

The entries of pages are binned where they lie, and rows then look their codes up.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from coltile.binning.applying import Binner
from coltile.binning.search import ColumnSearch, run_binner
from coltile.columns.arrow import compacted
from coltile.columns.batch import Batch, Entry
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.devices.jit import address
from coltile.io.parquet.pages import OUTPUT, TABLE
from coltile.io.parquet.pages.bodies import KnownStrings
from coltile.io.parquet.pages.chunks import ColumnChunks, PageBuffer, PagedColumn, with_strings
from coltile.io.parquet.pages.rows import expand_rows
from coltile.io.parquet.scanner import PageBatch
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import arrow_type, kind_of


class PageBinner:
    """For those of some paged columns that have bins. Numbers with edges take one call together, as do strings."""

    def __init__(self, binner: Binner, columns: Sequence[PagedColumn], num_columns: int) -> None:
        self._host, self._binner = backend_for("cpu"), binner
        self._strings: KnownStrings | None = None
        self._others: dict[int, PagedColumn] = {}
        searches: list[ColumnSearch | None] = [None] * num_columns
        for column in columns:
            feature = binner.bins[column.name]
            if column.dictionary_type is not None and kind_of(feature.type) != "null":
                self._strings = self._strings or KnownStrings(num_columns)
                found = binner.string_codes(column.name)
                self._strings.set(column.number, found.known, found.codes)
            elif (search := binner.plain_search(column.name, column.type)) is not None:
                searches[column.number] = ColumnSearch(search, feature.zero_as_missing, feature.dtype)
            else:
                self._others[column.number] = column
        self._bin_runs = run_binner(searches)

    def bin(self, buffer: PageBuffer, first_row: int) -> None:
        """Put the code of each entry in its note."""
        if buffer.is_binned:
            return
        self._bin_runs(*buffer.tables, TABLE.itemsize)
        if self._strings is not None:
            self._strings.look_up(buffer.tables)
        for column, values, notes, _ in buffer.entries(self._others, first_row) if self._others else ():
            if column.dictionary_type is None:
                codes = self._binner.some({column.name: Column(self._host, column.type, values)})[column.name]
                notes[:] = codes.values.view(np.uint8)
            else:
                notes[:] = 0
        buffer.is_binned = True


class Maker:
    """For one scan."""

    def __init__(
        self, columns: Mapping[str, PagedColumn], num_columns: int, bins: Mapping[str, FeatureBins]
    ) -> None:
        self._host = backend_for("cpu")
        self._binner = Binner(bins, self._host)
        binned = [column for name, column in columns.items() if name in bins]
        self._page_binner = PageBinner(self._binner, binned, num_columns) if binned else None
        self._has_raw_columns = len(binned) < len(columns)
        dtypes = {name: feature.dtype for name, feature in bins.items()}
        self._code_types = {name: (dtype, arrow_type(dtype)) for name, dtype in dtypes.items()}
        self._outputs = np.zeros(num_columns, OUTPUT)
        self._outputs_place = address(self._outputs), num_columns
        for name, column in columns.items():
            self._outputs["item_bytes"][column.number] = dtypes.get(name, column.dtype).itemsize
        self._addresses, self._valid_addresses = self._outputs["address"], self._outputs["valid_address"]

    def __call__(self, batch: PageBatch) -> Batch:
        rows, paged, others = batch
        columns = self._allocate_codes(batch)
        for chunks in paged:
            texts = {number: each for number, each in chunks.texts.items() if each.name not in self._code_types}
            strings = chunks.strings(rows, texts)
            raw = self._allocate_values(chunks, rows) if self._has_raw_columns else {}
            self._expand(chunks, rows)
            for name, column in raw.items():
                columns[name] = _tidied(with_strings(column, strings[name]) if name in strings else column)
            chunks.release(rows.stop)
        if others.entries:
            # This file may lack a column that others have pages of.
            columns = {**self._binned(others).entries, **columns}
        return Batch(self._host, len(rows), columns, self._binner.bins)

    def _binned(self, batch: Batch) -> Batch:
        """Columns that have not come from pages, with codes for those that have bins."""
        codes = self._binner.some(batch.columns([name for name in batch.entries if name in self._code_types]))
        return batch.adding(codes, self._binner.bins)

    def _expand(self, chunks: ColumnChunks, rows: range) -> None:
        for buffer in chunks.buffers(rows):
            if self._page_binner is not None:
                self._page_binner.bin(buffer, rows.start)
            chunks.check(expand_rows(buffer.pages, self._outputs_place, rows))

    def _allocate_codes(self, batch: PageBatch) -> dict[str, Entry]:
        columns: dict[str, Entry] = {}
        for chunks in batch.paged:
            for column in chunks.columns:
                if column.name in self._code_types:
                    dtype, type = self._code_types[column.name]
                    codes = np.empty(len(batch.rows), dtype)
                    self._addresses[column.number] = address(codes)
                    columns[column.name] = Column(self._host, type, codes)
        return columns

    def _allocate_values(self, chunks: ColumnChunks, rows: range) -> dict[str, Column]:
        columns = {}
        for column, has_nulls in zip(chunks.columns, chunks.nullable(rows), strict=True):
            if column.name not in self._code_types:
                values = np.empty(len(rows), column.dtype)
                valid = np.ones(len(rows), np.bool_) if has_nulls else None
                self._addresses[column.number] = address(values)
                self._valid_addresses[column.number] = 0 if valid is None else address(valid)
                columns[column.name] = Column(self._host, column.type, values, valid)
        return columns


def _tidied(column: Column) -> Column:
    if column.valid is not None and column.valid.all():
        column = column.with_arrays([column.values])
    # Later steps take time for each string, and the plain pages of a dictionary reach beyond the batch.
    return compacted(column) if column.labels is not None and len(column.labels) > 2 * len(column) else column
