"""Count the rows and collect the distinct values of a block's numeric columns, all in one kernel call."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.cuda import Counted
from coltile.binning.fitting.sketches import table_slots
from coltile.binning.fitting.tally_kernels import EACH, FLAGGED, TALLY, add_pieces
from coltile.columns.column import Column
from coltile.devices.jit import address, unsigned
from coltile.io.parquet.pages.entries import Load
from coltile.io.parquet.pages.tally import tally_pages

_FIRST_ROOM = 1 << 12


class Piece(NamedTuple):
    """Host values of one column, as `kernels.cpu.plain.tally.PIECE` describes them."""

    column: int
    address: int
    items: int
    kind: int = EACH
    weights_address: int = 0
    rows: int = 0


@cache
def bit_patterns(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """The `item_bytes`, `magnitude` and `greatest` of a `TALLY`."""
    if dtype.kind != "f":
        return dtype.itemsize, -1, -1
    return dtype.itemsize, (1 << 8 * dtype.itemsize - 1) - 1, int(unsigned(np.array([np.inf], dtype))[0])


class Tallies:
    def __init__(self, dtypes: Sequence[np.dtype[Any]], limits: Sequence[int], labelled: Collection[int]) -> None:
        """Of the `labelled` columns, only the rows are counted here. The caller sets what has been `found`."""
        records = [
            (*bit_patterns(dtype), 0, 0, 0, limit, 0, 0, 0, 0) for dtype, limit in zip(dtypes, limits, strict=True)
        ]
        self._records = np.array(records, TALLY)
        self.ordinary_rows, self.zero_rows = self._records["ordinary"], self._records["zeros"]
        self.nan_rows, self.found = self._records["nans"], self._records["found"]
        self.is_rough = self._records["is_rough"]
        self.place = address(self._records), len(self._records)
        self._dtypes, self._limits = dtypes, limits
        self._tables: dict[int, NDArray[Any]] = {}
        self._rooms = {column: 0 for column in range(len(dtypes)) if column not in labelled}
        """Of the hash tables that may still have to grow."""
        self._counts, self._counts_place = np.empty(0, np.uint32), (0, 0)

    def add(self, pieces: Sequence[Piece]) -> None:
        if pieces:
            self._make_room((piece.column, piece.items) for piece in pieces)
            add_pieces(self._records, np.array(pieces, np.int64))

    def add_pages(self, load: Load, rows: range) -> int:
        """Returns what `tally_pages` does. Dictionaries come before the loads that refer to them."""
        if load.longest_dictionary > len(self._counts):
            self._counts = np.empty(load.longest_dictionary, np.uint32)
            self._counts_place = address(self._counts), len(self._counts)
        if self._rooms:
            self._make_room((column, len(rows)) for column in load.columns)
        return tally_pages(load.pages, self.place, self._counts_place, rows)

    def add_columns(self, columns: dict[int, Column]) -> None:
        """They are on the host."""
        pieces = []
        for number, column in columns.items():
            if column.valid is None:
                pieces.append(Piece(number, address(column.values), len(column)))
            else:
                pieces.append(Piece(number, address(column.values), len(column), FLAGGED, address(column.valid)))
        self.add(pieces)

    def open_limit(self, column: int) -> int | None:
        """A column's limit, or None once it has more distinct values than that."""
        return self._limits[column] if self.found[column] <= self._limits[column] else None

    def add_counted(self, columns: Mapping[int, Counted]) -> None:
        """Take in what a GPU has found under the `open_limit`s."""
        numbers, before = list(columns), self.ordinary_rows.copy()
        known = {number: each.distinct for number, each in columns.items() if each.distinct is not None}
        self.add([Piece(number, address(found), len(found)) for number, found in known.items() if len(found)])
        for number in columns.keys() - known.keys():
            self.found[number] = self._limits[number] + 1
        self.ordinary_rows[numbers] = before[numbers] + [each.ordinary_rows for each in columns.values()]
        self.zero_rows[numbers] += [each.zero_rows for each in columns.values()]
        self.nan_rows[numbers] += [each.nan_rows for each in columns.values()]

    def distinct(self, column: int) -> NDArray[Any] | None:
        """The ordinary values in any order, or None if they are more than the limit."""
        if self.found[column] > self._limits[column]:
            return None
        table = self._tables.get(column, np.empty(0, self._dtypes[column]))
        return table.compress(unsigned(table) != 0)

    def _make_room(self, pieces: Iterable[tuple[int, int]]) -> None:
        """For some more values of some columns."""
        incoming: Counter[int] = Counter()
        for column, items in pieces:
            incoming[column] += items
        for column in incoming.keys() & self._rooms.keys():
            limit, room = self._limits[column], self._rooms[column]
            needed = min(max(int(self.found[column]) + incoming[column], _FIRST_ROOM), limit)
            if needed > room and (known := self.distinct(column)) is not None:
                self._rooms[column] = min(max(needed, 2 * room), limit)
                self._grow(column, known)
            if self._rooms[column] == limit or self.found[column] > limit:
                del self._rooms[column]

    def _grow(self, column: int, known: NDArray[Any]) -> None:
        table = self._tables[column] = np.zeros(table_slots(self._rooms[column]), self._dtypes[column])
        record = self._records[column]
        record["table_address"], record["table_bits"] = address(table), len(table).bit_length() - 1
        if len(known):
            record["found"], record["ordinary"] = 0, record["ordinary"] - len(known)
            add_pieces(self._records, np.array([Piece(column, address(known), len(known))], np.int64))
