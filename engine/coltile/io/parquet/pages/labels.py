"""Find the strings of Parquet pages among known labels, where they lie."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search.label_kernels import number_in
from coltile.binning.search.labels import LABEL_SET, LabelSet
from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, item_at, record, set_item, view, word_at
from coltile.devices.jit import Loop, address
from coltile.io.parquet.pages.bodies import LENGTH_BYTES, LENGTH_MASK
from coltile.io.parquet.pages.records import TABLE

_KNOWN = record("set_address", "codes_address", "code_bytes")


class KnownLabels:
    """A set of labels for some of a number of columns. The caller keeps the sets and their codes alive."""

    def __init__(self, columns: int) -> None:
        self._records = np.zeros(columns, _KNOWN)
        self._at = address(self._records)

    def set(self, column: int, labels: LabelSet, codes: NDArray[Any] | None = None) -> None:
        """`codes` has that of all other labels, and then theirs. A set without codes may still grow."""
        self._records[column] = labels.record_at, *((0, 0) if codes is None else (address(codes), codes.itemsize))

    def drop(self, column: int) -> None:
        self._records["set_address"][column] = 0

    def look_up(self, tables: tuple[int, int]) -> None:
        """Note the codes of the entries. In a column without codes, settle each dictionary of known labels."""
        _finding()(*tables, self._at, len(self._records))


@jit.kernel
def _finding() -> Loop:
    def find(tables_at: int, num_tables: int, known_at: int, num_columns: int) -> None:
        tables, columns = view(tables_at, num_tables, TABLE), view(known_at, num_columns, _KNOWN)
        for number in range(num_tables):
            table = tables[number]
            column = columns[table.column]
            size = column.code_bytes
            if not column.set_address or table.settled or not (size or table.is_dictionary):
                continue
            known = view(column.set_address, 1, LABEL_SET)[0]
            # The buffer that the entries lie in has a word of slack.
            text = view(table.address, table.size_bytes + WORD_BYTES, np.uint8)
            at, table.settled = 0, 1
            for entry in range(np.uint64(table.entries)):
                length = word_at(text, at) & LENGTH_MASK
                found = np.uint64(number_in(known, table.address + at + LENGTH_BYTES, length, 0))
                at += LENGTH_BYTES + length
                if size:
                    code = item_at(column.codes_address, known.labels + 1, size, found)
                    set_item(table.out_address, table.entries, size, entry, code)
                elif not found:
                    table.settled = 0
                    break

    return find
