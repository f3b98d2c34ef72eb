"""Make values, codes or a few picked rows from the pages of some columns of one row group."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import compacted, host_values
from coltile.columns.column import Column
from coltile.errors import DataError
from coltile.io.parquet.loads import Load, Loader
from coltile.io.parquet.paths import Chunk, IrregularError
from coltile.io.ranges import Ranges
from coltile.kernels import backend_for
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain.page_picks import count_usage, pick_rows
from coltile.kernels.cpu.plain.page_rows import expand_rows
from coltile.kernels.cpu.plain.page_table import STRAY_INDEX
from coltile.ops.binning import Binner
from coltile.ops.entries import Entries, Usage

_NOTHING = 0, 0
_UNWANTED = 0, 0, 0


class Band:
    """Chunks whose pages are read together. It is an `ops.entries.Pages`, where the contracts are.

    Rows count from the start of the row group. Any method may raise `IrregularError`.
    """

    def __init__(self, ranges: Ranges, chunks: Sequence[Chunk], group_rows: int, stop_row: int) -> None:
        self._columns = {chunk.column.name: chunk.column for chunk in chunks}
        self.names: Sequence[str] = list(self._columns)
        self._loader, self._stop_row = Loader(ranges, chunks, group_rows, stop_row), stop_row
        self._loads: deque[Load] = deque()
        self._host, self._location = backend_for("cpu"), ranges.source.location

    def reach(self, rows: range) -> int:
        """Where a batch of `rows` must end for its text to be no longer than planned."""
        column = self._columns[self.names[0]]
        while self._loader.is_windowed and column.is_text and self._loader.row < rows.stop:
            later_bytes = sum(len(each.data) for each in list(self._loads)[1:])
            if self._loader.row > rows.start and later_bytes > len(rows) * column.label_bytes:
                return self._loader.row
            self._load(rows.start)
        return rows.stop

    def release(self, row: int) -> None:
        while self._loads and self._loads[0].stop <= row:
            self._loads.popleft()
        if row >= self._stop_row:
            self._loads.clear()
            self._loader.dictionaries.clear()

    def entries(self, rows: range) -> list[Entries]:
        while self._loader.row < rows.stop:
            self._load(rows.start)
        return [*filter(None, self._loader.dictionaries), *(each for load in self._loads for each in load.plain)]

    def usage(self, rows: range) -> list[Usage]:
        tables = self.entries(rows)
        counts = {
            each: np.zeros(len(each.values), np.uint32)
            for each in tables
            if each.is_dictionary and not each.settled
        }
        dictionaries = self._loader.dictionaries
        records = [
            [address(counts[each]), len(counts[each]), 0, 0] if each in counts else [0] * 4 for each in dictionaries
        ]
        usages = []
        for load in self._loads:
            table = np.array(records + [[0] * 4] * len(load.plain), np.int64)
            self._check(count_usage(load.data, load.pages, table, rows))
            records, plain = table[: len(records)].tolist(), table[len(records) :].tolist()
            usages += [
                Usage(each, used, first, None) for each, (*_, first, used) in zip(load.plain, plain, strict=True)
            ]
        for each, (*_, used) in zip(dictionaries, records, strict=True):
            if each is not None:
                usages.append(Usage(each, used, 0, counts.get(each)))
        return [usage for usage in usages if usage.rows]

    def picked(self, rows: range, names: Collection[str], places: NDArray[np.int64]) -> dict[str, Column]:
        if len(places) == len(rows):
            return self._values(rows, names, len(rows), partial(expand_rows, rows=rows))
        return self._values(rows, names, len(places), partial(pick_rows, rows=rows, places=places))

    def columns(self, rows: range, names: Collection[str]) -> dict[str, Column]:
        """Host columns."""
        columns = self._values(rows, names, len(rows), partial(expand_rows, rows=rows))
        for name, column in columns.items():
            if column.valid is not None and column.valid.all():
                columns[name] = column.with_arrays([column.values])
        return columns

    def codes(self, rows: range, names: Collection[str], binner: Binner) -> dict[str, Column]:
        """Bin each entry once, and look the rows up."""
        tables = [each for each in self.entries(rows) if each.name in names]
        binner.bin_entries([each for each in tables if each.codes is None])
        outs = {name: np.empty(len(rows), binner.dtypes[name]) for name in names}
        self._fill(outs, {}, {each: each.codes for each in tables}, partial(expand_rows, rows=rows))
        return {name: Column.of(self._host, codes) for name, codes in outs.items()}

    def _load(self, first_row: int) -> None:
        if (load := self._loader.load(first_row)) is not None:
            self._loads.append(load)

    def lookups(self, rows: range, names: Collection[str]) -> tuple[dict[Entries, Any], dict[str, pa.Array]]:
        """What entries stand for: numbers for themselves, and labels for their positions among those returned."""
        wanted = {name: self._columns[name] for name in names}
        lookups: dict[Entries, Any] = {}
        labelled: dict[str, list[Entries]] = {name: [] for name, column in wanted.items() if column.is_text}
        for each in self.entries(rows):
            if each.name in labelled:
                labelled[each.name].append(each)
            elif each.name in wanted:
                lookups[each] = each.values
        return lookups, {name: _number_labels(tables, lookups) for name, tables in labelled.items()}

    def located(self, lookups: Mapping[Entries, Any]) -> Iterator[tuple[Load, NDArray[np.int64]]]:
        """Each load that is held, with a `LOOKUP` for each table that its pages number."""
        located: dict[Entries | None, tuple[int, int]] = {
            each: (each.address if items is each.values else address(items), len(items))
            for each, items in lookups.items()
        }
        for load in self._loads:
            tables = [located.get(each, _NOTHING) for each in (*self._loader.dictionaries, *load.plain)]
            yield load, np.array(tables, np.int64)

    def _values(
        self, rows: range, names: Collection[str], length: int, run: Callable[..., int]
    ) -> dict[str, Column]:
        wanted = {name: self._columns[name] for name in names}
        lookups, labels = self.lookups(rows, names)
        outs = {name: np.empty(length, column.dtype) for name, column in wanted.items()}
        nullable = zip(self.names, self._loader.nullable, strict=True)
        valid = {name: np.ones(length, np.bool_) for name, has_nulls in nullable if has_nulls and name in wanted}
        self._fill(outs, valid, lookups, run)
        columns = {
            name: Column(self._host, column.type, outs[name], valid.get(name), labels.get(name))
            for name, column in wanted.items()
        }
        # Later steps take time for each label, and plain pages reach beyond the batch.
        return columns | {name: compacted(columns[name]) for name in labels if len(labels[name]) > 2 * length}

    def _fill(
        self,
        outs: Mapping[str, NDArray[Any]],
        valid: Mapping[str, NDArray[np.bool_]],
        lookups: Mapping[Entries, Any],
        run: Callable[..., int],
    ) -> None:
        """Have `run` write to `outs` the items that `lookups` has for the entries of their rows."""
        wanted = {
            name: (address(out), out.itemsize, address(valid[name]) if name in valid else 0)
            for name, out in outs.items()
        }
        outputs = np.array([wanted.get(name, _UNWANTED) for name in self.names], np.int64)
        for load, tables in self.located(lookups):
            self._check(run(load.data, load.pages, tables, outputs))

    def _check(self, fault: int) -> None:
        if fault == STRAY_INDEX:
            # pyarrow notices this only at some batch sizes.
            raise DataError(f"{self._location} is damaged: a page refers to an entry that its dictionary lacks")
        if fault:
            raise IrregularError


def _number_labels(tables: Sequence[Entries], lookups: dict[Entries, Any]) -> pa.Array:
    """Join a column's labels, and put the positions of each table's among them in `lookups`."""
    labels = tables[0].values if len(tables) == 1 else pa.concat_arrays([each.values for each in tables])
    positions = np.arange(len(labels), dtype=np.int32)
    if pa.types.is_dictionary(tables[0].type):
        # The labels of a dictionary must not repeat, as those of plain pages do.
        encoded = pc.dictionary_encode(labels)
        positions, labels = host_values(encoded.indices), encoded.dictionary
    start = 0
    for each in tables:
        lookups[each] = positions[start : start + len(each.values)]
        start += len(each.values)
    return labels
