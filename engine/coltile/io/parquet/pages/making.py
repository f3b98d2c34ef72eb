"""Make the rows of stretches on the CPU: codes of the columns that have bins, and values of the others."""

from collections.abc import Mapping

import numpy as np

from coltile.binning.applying import Binner
from coltile.columns.arrow import compacted
from coltile.columns.batch import Batch, Entry
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.devices.jit import address
from coltile.io.parquet.pages.band import Band
from coltile.io.parquet.pages.binning import PageBinner
from coltile.io.parquet.pages.entries import PagedColumn, with_labels
from coltile.io.parquet.pages.rows import expand_rows
from coltile.io.parquet.pages.stretches import Stretch
from coltile.io.parquet.pages.table import OUTPUT
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import arrow_type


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

    def __call__(self, stretch: Stretch) -> Batch:
        rows, bands, others = stretch
        columns = self._room_for_codes(stretch)
        for band in bands:
            texts = {number: each for number, each in band.texts.items() if each.name not in self._code_types}
            labels = band.labels(rows, texts)
            raw = self._room_for_values(band, rows) if self._has_raw_columns else {}
            self._expand(band, rows)
            for name, column in raw.items():
                columns[name] = _tidied(with_labels(column, labels[name]) if name in labels else column)
            band.release(rows.stop)
        if others.entries:
            # This file may lack a column that others have pages of.
            columns = {**self.binned(others).entries, **columns}
        return Batch(self._host, len(rows), columns, self._binner.bins)

    def binned(self, batch: Batch) -> Batch:
        """Columns that have not come from pages, with codes for those that have bins."""
        codes = self._binner.some(batch.columns([name for name in batch.entries if name in self._code_types]))
        return batch.adding(codes, self._binner.bins)

    def _expand(self, band: Band, rows: range) -> None:
        for load in band.loaded(rows):
            if self._page_binner is not None:
                self._page_binner.bin(load, rows.start)
            band.check(expand_rows(load.pages, self._outputs_place, rows))

    def _room_for_codes(self, stretch: Stretch) -> dict[str, Entry]:
        columns: dict[str, Entry] = {}
        for band in stretch.bands:
            for column in band.columns:
                if column.name in self._code_types:
                    dtype, type = self._code_types[column.name]
                    codes = np.empty(len(stretch.rows), dtype)
                    self._addresses[column.number] = address(codes)
                    columns[column.name] = Column(self._host, type, codes)
        return columns

    def _room_for_values(self, band: Band, rows: range) -> dict[str, Column]:
        columns = {}
        for column, has_nulls in zip(band.columns, band.nullable(rows), strict=True):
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
    # Later steps take time for each label, and the plain pages of a dictionary reach beyond the batch.
    return compacted(column) if column.labels is not None and len(column.labels) > 2 * len(column) else column
