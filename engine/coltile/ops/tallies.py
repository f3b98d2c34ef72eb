"""Count the rows and collect the distinct values of a block's numeric columns, all in one kernel call."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.kernels.cpu.jit import address, unsigned
from coltile.kernels.cpu.plain.tally import EACH, FLAGGED, TALLY, add_pieces
from coltile.kernels.cuda.sketching import Counted
from coltile.ops.fitting import table_slots

_FIRST_ROOM = 1 << 12


class Piece(NamedTuple):
    """Host values of one column, as `kernels.cpu.plain.tally.PIECE` describes them."""

    column: int
    address: int
    items: int
    kind: int = EACH
    weights_address: int = 0


@cache
def bit_patterns(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """The `item_bytes`, `magnitude` and `greatest` of a `TALLY`."""
    if dtype.kind != "f":
        return dtype.itemsize, -1, -1
    return dtype.itemsize, (1 << 8 * dtype.itemsize - 1) - 1, int(unsigned(np.array([np.inf], dtype))[0])


class Tallies:
    def __init__(self, dtypes: Sequence[np.dtype[Any]], limits: Sequence[int]) -> None:
        records = [
            (*bit_patterns(dtype), 0, 0, 0, limit, 0, 0, 0) for dtype, limit in zip(dtypes, limits, strict=True)
        ]
        self._records = np.array(records, TALLY)
        self.ordinary_rows, self.zero_rows = self._records["ordinary"], self._records["zeros"]
        self.nan_rows, self.found = self._records["nans"], self._records["found"]
        self._dtypes, self._limits = dtypes, limits
        self._tables: dict[int, NDArray[Any]] = {}
        self._rooms = [0] * len(dtypes)

    def add(self, pieces: Sequence[Piece]) -> list[int]:
        """Returns the `weights_address` that each piece has afterwards."""
        if not pieces:
            return []
        incoming: dict[int, int] = {}
        for piece in pieces:
            if self._rooms[piece.column] < self._limits[piece.column]:
                incoming[piece.column] = incoming.get(piece.column, 0) + piece.items
        for column, items in incoming.items():
            self._make_room(column, items)
        table = np.array(pieces, np.int64)
        add_pieces(self._records, table)
        weights: list[int] = table[:, -1].tolist()
        return weights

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

    def _make_room(self, column: int, items: int) -> None:
        limit = self._limits[column]
        needed = min(max(int(self.found[column]) + items, _FIRST_ROOM), limit)
        if needed <= self._rooms[column] or (known := self.distinct(column)) is None:
            return
        self._rooms[column] = min(max(needed, 2 * self._rooms[column]), limit)
        table = self._tables[column] = np.zeros(table_slots(self._rooms[column]), self._dtypes[column])
        record = self._records[column]
        record["table_address"], record["table_bits"] = address(table), len(table).bit_length() - 1
        if len(known):
            record["found"], record["ordinary"] = 0, record["ordinary"] - len(known)
            self.add([Piece(column, address(known), len(known))])
