"""Guess from the rows so far which rows a fit will never need. Bins are the same whether a guess holds or not.

A threshold that falls only as rows are counted lets in five times the final sample of a table of 10M rows. Where
the table's length is known, it can start near its end. A column for which that proves too low is read again.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_MARGIN = 2
"""How many times rarer the ordinary rows of the whole table may be than those so far."""
_LEAST_ROWS = 1 << 12
"""Fewer rows say too little about the others."""


class Forecast:
    """For the columns of one task, which reads some of a table's `total_rows`."""

    def __init__(self, limits: Sequence[int], total_rows: int) -> None:
        self._limits, self._total_rows = np.array(limits, np.int64), total_rows
        self._rows, self._marked_rows = 0, 0
        self._marked_distinct = np.zeros(len(limits), np.int64)
        self.unsampled = np.zeros(len(limits), np.bool_)
        """The columns that will have so few distinct values that each gets a code. Their counts may be rough."""
        self.is_final = total_rows == 0
        """Whether no `review` can find a further one."""

    def advance(self, rows: int) -> None:
        """These further rows are about to be counted."""
        self._rows += rows

    @property
    def growth(self) -> tuple[int, int]:
        """A fraction: how many times the ordinary rows so far the table has at least, if its rows are alike."""
        return (self._total_rows, _MARGIN * self._rows) if self._rows >= _LEAST_ROWS else (0, 1)

    def ordinary_rows(self, counted: Counts) -> Counts:
        total_rows, seen_rows = self.growth
        return np.maximum(counted, (counted * (total_rows / seen_rows)).astype(np.int64))

    def review(self, distinct: Counts) -> None:
        """Find the columns that stay within their limit even if new values keep coming as they lately did."""
        if (rows := self._rows - self._marked_rows) < _LEAST_ROWS:
            return
        still_to_come = (distinct - self._marked_distinct) * ((self._total_rows - self._rows) / rows)
        # A column with no value yet may only have been added to the table later.
        self.unsampled |= (distinct > 0) & (distinct + still_to_come < self._limits)
        self._marked_rows, self._marked_distinct = self._rows, distinct.copy()
        self.is_final = bool((self.unsampled | (distinct >= self._limits)).all())
