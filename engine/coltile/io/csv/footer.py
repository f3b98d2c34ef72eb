"""Find totals and notes among a file's last rows, which have the table's width but are no part of it."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.errors import DataError
from coltile.errors.remedies import Message, Remedy
from coltile.io.csv.spellings import kind_of_text
from coltile.types.dtypes import NUMBERS, kind_of

_TOTAL_LABEL = r"(?i)^\s*(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|insgesamt|итого|合计|合計):?\s*$"
_NOTE = re.compile(r"\s*(sources?|notes?|quelle|fuente|fonte|bron) ?:", re.IGNORECASE)
_FOOTER_ROWS = 12
_LEAST_TERMS = 5
"""Fewer numbers add up to the next one too often by chance, as do those of both signs."""


def _totals(numbers: NDArray[Any]) -> NDArray[Any]:
    """For each column: the sum of its numbers, that of their sizes, their count, and how many are not 0."""
    present = np.isfinite(numbers)
    numbers = np.where(present, numbers, 0)
    sums, terms = numbers.sum(axis=1), np.count_nonzero(numbers, axis=1)
    return np.array([sums, np.abs(numbers, out=numbers).sum(axis=1), present.sum(axis=1), terms])


class Footer:
    """Watches a file's batches."""

    def __init__(self, schema: pa.Schema) -> None:
        self._numeric = [field.name for field in schema if kind_of(field.type) in NUMBERS]
        self._texts = [field.name for field in schema if kind_of(field.type) == "text"]
        self._last_rows = schema.empty_table()
        self._totals = np.zeros((4, len(self._numeric)))
        self._labels = 0

    @np.errstate(all="ignore")
    def add(self, batch: pa.RecordBatch) -> None:
        self._totals += _totals(self._numbers(batch))
        rows = pa.concat_tables([self._last_rows, pa.table(batch)])
        self._last_rows = rows.take(np.arange(max(len(rows) - _FOOTER_ROWS, 0), len(rows)))
        for name in self._texts[:1]:
            self._labels += pc.match_substring_regex(batch[name].cast(pa.string()), _TOTAL_LABEL).true_count

    def _numbers(self, rows: pa.RecordBatch) -> NDArray[Any]:
        columns = [rows[name].to_numpy(zero_copy_only=False) for name in self._numeric]
        return np.array(columns, float).reshape(len(columns), len(rows))

    @np.errstate(all="ignore")
    def check(self, shown: str, skipped: int) -> None:
        """Refuse the first row of a footer. `skipped` lines follow those that have been added."""
        for rows in self._last_rows.combine_chunks().to_batches():
            numbers = self._numbers(rows)
            above = self._totals - _totals(numbers)
            for place in range(len(rows)):
                row, own = rows.slice(place, 1), _totals(numbers[:, [place]])
                if kind := self._kind(row, own[0], above):
                    values = ", ".join(column.cast(pa.string())[0].as_py() or "" for column in row.columns[:5])
                    found = f"the row {values[:80]!r} of {shown} looks like {kind}. Pass "
                    as_footer, as_row = Remedy("skip_footer", skipped + len(rows) - place), Remedy("skip_footer", 0)
                    remedy = Message(
                        as_footer, " to leave it out with all below it, or ", as_row, " if it is a row"
                    )
                    raise DataError(Message(found, remedy))
                above += own

    def _kind(self, row: pa.RecordBatch, numbers: NDArray[Any], above: NDArray[Any]) -> str | None:
        """Totals show by half of their numbers, or by a label that no other row has."""
        sums, sizes, counts, terms = above
        are_sums = np.isclose(sizes, abs(numbers), rtol=2e-7, atol=0) & (terms >= _LEAST_TERMS)
        if numbers.any() and 2 * are_sums.sum() >= np.count_nonzero(numbers):
            return "totals"
        label, *texts = [text for name in self._texts if (text := row[name][0].as_py())] or [""]
        if _NOTE.match(label) and row.num_columns > 1 and all(column.null_count for column in row.columns[1:]):
            return "a note"
        if self._labels > 1 or not re.match(_TOTAL_LABEL, label):
            return None
        # A note below may have made text of a column of numbers.
        if "number" in map(kind_of_text, texts):
            return "totals"
        # Total is also a name, so some number must be at least the rounded sum, or the mean.
        are_likely = (abs(numbers) >= 0.98 * abs(sums)) | np.isclose(sums / counts, numbers, rtol=0.01)
        return "totals" if ((are_likely & (counts > 0)) | (label != "Total"))[numbers != 0].any() else None
