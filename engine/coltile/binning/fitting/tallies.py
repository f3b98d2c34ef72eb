"""Count the rows and collect the distinct values of a block's numeric columns, all in one kernel call.

Few values are left to NumPy, which keeps the distinct ones in a plain array until a kernel needs their hash table.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.cuda import Counted
from coltile.binning.fitting.sketches import counted, table_slots
from coltile.columns.column import Column
from coltile.devices.addresses import address, record, unsigned
from coltile.devices.forms import Kernels

TALLY = record(
    "item_bytes",
    "magnitude",  # The bits of a value without the sign of a float,
    "greatest",  # and their greatest pattern that is no NaN.
    "ordinary",
    "zeros",
    "nans",
    "limit",
    "found",  # How many distinct ordinary values there are, up to one more than `limit`.
    "table_address",  # Their hash table, in which 0 marks a free slot.
    "table_bits",
    "is_rough",  # Whether it is enough to know if there is any zero, and any NaN.
)

EACH, FLAGGED, COUNTED = 0, 1, 4
"""A piece's values are each that of one row, or have a byte that says whether they are, or have a uint32 count.

The kind is the size of that weight.
"""

PIECE = record("column", "address", "items", "kind", "weights_address", "rows")
"""Only a counted piece needs `rows`, the sum of its weights."""

FITTING_KERNELS = Kernels("coltile.binning.fitting", compile_seconds=2)
PLAIN_SECONDS = 1e-8
"""What NumPy takes to count, hash or sample a value."""
_FIRST_CAPACITY = 1 << 12


class Piece(NamedTuple):
    """Host values of one column, as a `PIECE`."""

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
    def __init__(self, dtypes: Sequence[np.dtype[Any]], limits: Sequence[int], texts: Collection[int]) -> None:
        """Of the columns in `texts`, only the rows are counted here. The caller sets what has been `found`."""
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
        self._capacities = {column: 0 for column in range(len(dtypes)) if column not in texts}
        """Of the hash tables that may still have to grow."""
        self._has_hash_tables = False

    def add_columns(self, columns: Mapping[int, Column]) -> None:
        """They are on the host."""
        self._add({number: (column.values, column.valid) for number, column in columns.items()})

    def _add(self, columns: Mapping[int, tuple[NDArray[Any], NDArray[np.bool_] | None]]) -> None:
        items = sum(len(values) for values, _ in columns.values())
        if not self._has_hash_tables and not FITTING_KERNELS.pay_off(PLAIN_SECONDS * items):
            for column, (values, valid) in columns.items():
                self._add_plainly(column, values if valid is None else values[valid])
        elif columns:
            pieces = []
            for column, (values, valid) in columns.items():
                flags = () if valid is None else (FLAGGED, address(valid))
                pieces.append(Piece(column, address(values), len(values), *flags))
            self.make_room((piece.column, piece.items) for piece in pieces)
            self._add_pieces(pieces)

    def _add_plainly(self, column: int, values: NDArray[Any]) -> None:
        values = values.view(self._dtypes[column])
        is_zero, is_nan = values == 0, values != values
        ordinary = values[~(is_zero | is_nan)]
        self.ordinary_rows[column] += len(ordinary)
        self.zero_rows[column] += np.count_nonzero(is_zero)
        self.nan_rows[column] += np.count_nonzero(is_nan)
        if (known := self.distinct(column)) is not None:
            distinct, _ = counted(np.concatenate([known, ordinary]))
            self._tables[column] = distinct[: self._limits[column] + 1].copy()
            self.found[column] = len(self._tables[column])

    def _add_pieces(self, pieces: Sequence[Piece]) -> None:
        from coltile.binning.fitting.kernels import add_pieces

        add_pieces(self._records, np.array(pieces, np.int64))

    def open_limit(self, column: int) -> int | None:
        """A column's limit, or None once it has more distinct values than that."""
        return self._limits[column] if self.found[column] <= self._limits[column] else None

    def add_counted(self, columns: Mapping[int, Counted]) -> None:
        """Take in what a GPU has found under the `open_limit`s."""
        numbers, before = list(columns), self.ordinary_rows.copy()
        known = {number: each.distinct for number, each in columns.items() if each.distinct is not None}
        self._add({number: (found, None) for number, found in known.items() if len(found)})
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

    def make_room(self, pieces: Iterable[tuple[int, int]]) -> None:
        """Before a kernel adds so many more values to each of some columns."""
        self._has_hash_tables = True
        if not self._capacities:
            return
        incoming: Counter[int] = Counter()
        for column, items in pieces:
            incoming[column] += items
        for column in incoming.keys() & self._capacities.keys():
            limit, capacity = self._limits[column], self._capacities[column]
            needed = min(max(int(self.found[column]) + incoming[column], _FIRST_CAPACITY), limit)
            if needed > capacity and (known := self.distinct(column)) is not None:
                self._capacities[column] = min(max(needed, 2 * capacity), limit)
                self._grow(column, known)
            if self._capacities[column] == limit or self.found[column] > limit:
                del self._capacities[column]

    def _grow(self, column: int, known: NDArray[Any]) -> None:
        table = self._tables[column] = np.zeros(table_slots(self._capacities[column]), self._dtypes[column])
        tally = self._records[column]
        tally["table_address"], tally["table_bits"] = address(table), len(table).bit_length() - 1
        if len(known):
            tally["found"], tally["ordinary"] = 0, tally["ordinary"] - len(known)
            self._add_pieces([Piece(column, address(known), len(known))])
