"""Bin the entries of pages where they lie. Rows then look their codes up."""

from collections.abc import Sequence

import numpy as np

from coltile.binning.applying import Binner
from coltile.binning.search import ColumnSearch, run_binner
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.io.parquet.pages.entries import Load, PagedColumn
from coltile.io.parquet.pages.labels import KnownLabels
from coltile.io.parquet.pages.table import TABLE
from coltile.types.dtypes import kind_of


class PageBinner:
    """For those of some paged columns that have bins. Numbers with edges take one call together, as do strings."""

    def __init__(self, binner: Binner, columns: Sequence[PagedColumn], num_columns: int) -> None:
        self._host, self._binner = backend_for("cpu"), binner
        self._labels: KnownLabels | None = None
        self._others: dict[int, PagedColumn] = {}
        searches: list[ColumnSearch | None] = [None] * num_columns
        for column in columns:
            feature = binner.bins[column.name]
            if column.label_type is not None and kind_of(feature.type) != "null":
                self._labels = self._labels or KnownLabels(num_columns)
                found = binner.label_codes(column.name)
                self._labels.set(column.number, found.known, found.codes)
            elif (search := binner.plain_search(column.name, column.type)) is not None:
                searches[column.number] = ColumnSearch(search, feature.zero_as_missing, feature.dtype)
            else:
                self._others[column.number] = column
        self._bin_runs = run_binner(searches)

    def bin(self, load: Load, first_row: int) -> None:
        """Put the code of each entry in its note."""
        if load.is_binned:
            return
        self._bin_runs(*load.tables, TABLE.itemsize)
        if self._labels is not None:
            self._labels.look_up(load.tables)
        for column, values, notes, _ in load.entries(self._others, first_row) if self._others else ():
            if column.label_type is None:
                codes = self._binner.some({column.name: Column(self._host, column.type, values)})[column.name]
                notes[:] = codes.values.view(np.uint8)
            else:
                notes[:] = 0
        load.is_binned = True
