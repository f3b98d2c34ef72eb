"""Sketch a block's columns from their pages. Only the rows of the samples are ever made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import host_array
from coltile.columns.column import Column
from coltile.kernels import backend_for
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain.page_labels import KnownLabels
from coltile.kernels.cpu.plain.page_samples import SCRATCH_ROW_BYTES, Draw, Outlook, sample_pages
from coltile.kernels.cpu.plain.sampling import rows_within
from coltile.ops.entries import Band, Load, PagedColumn, label_arrays
from coltile.ops.fitting import Rule
from coltile.ops.forecast import Counts
from coltile.ops.sample import LAST_HASH, MOST_SAMPLE_ROWS
from coltile.ops.samplers import Candidates, sample_records
from coltile.ops.sketching import Sketcher

_SPARE_REACH = 1.125
"""Columns with like thresholds then share one draw."""


class _Drawn:
    """The rows of one batch that the samples so far have wanted."""

    def __init__(self, rows: range, first_row: int, salt: int) -> None:
        self.source_rows, self._salt = range(first_row, first_row + len(rows)), salt
        self.draw = Draw(rows.start, rows.stop, -1, 0, 0, 0, 0)
        self._arrays: list[NDArray[Any]] = []

    def widen(self, threshold: int) -> bool:
        """Returns whether the threshold was beyond its reach."""
        if threshold <= self.draw.reach:
            return False
        reach = min(int(threshold * _SPARE_REACH), LAST_HASH)
        self._arrays.clear()
        places, hashes = rows_within(self.source_rows, self._salt, reach)
        self._arrays += places, hashes, np.empty(len(places) * SCRATCH_ROW_BYTES, np.uint8)
        self.draw = Draw(self.draw.start, self.draw.stop, reach, len(places), *map(address, self._arrays))
        return True


class PageSketcher(Sketcher):
    """The order of the rules is that of the columns' numbers."""

    def __init__(
        self, rules: Mapping[str, Rule], salt: int, rows: int, pooled: Callable[[Counts], Counts], total_rows: int
    ) -> None:
        super().__init__(rules, salt, rows, pooled, total_rows)
        self._host, self._foresees = backend_for("cpu"), total_rows > 0
        self._known = KnownLabels(len(rules))
        self._is_text = np.array([rule.labelled for rule in rules.values()])
        self._samplers.is_paused[:] = self._is_text

    def add_pages(self, bands: Sequence[Band], rows: range, others: Mapping[str, Column], first_row: int) -> None:
        """Take in `rows` of some pages and the same rows of `others`. They begin at source row `first_row`."""
        forecast, tallies, drawn = self._forecast, self._tallies, _Drawn(rows, first_row, self._salt)
        forecast.advance(len(rows))
        outlook = Outlook(min(self._sample_rows, MOST_SAMPLE_ROWS), *forecast.growth)
        self._samplers.least_rows[:] = self._pooled(tallies.ordinary_rows)
        for band in bands:
            self._tally(band, rows)
            self._sample_numbers(band, rows, outlook, drawn)
            if texts := {number: each for number, each in band.texts.items() if not forecast.unsampled[number]}:
                self._sample_labels(band, rows, texts, outlook, drawn)
            band.release(rows.stop)
        if others:
            source_rows = drawn.source_rows
            del drawn
            self._add_columns(others, Candidates(source_rows, self._salt, self._host), self._host)
        if self._foresees:
            forecast.review(tallies.found)
            tallies.is_rough[:] = forecast.unsampled
            self._samplers.is_paused[:] = forecast.unsampled | self._is_text

    def _tally(self, band: Band, rows: range) -> None:
        loads = band.loaded(rows)
        for load in loads:
            if band.texts:
                self._known.look_up(load.tables)
            open_tables = self._tallies.add_pages(load, rows)
            band.check(open_tables)
            if open_tables:
                self._collect_labels(loads, band.texts, rows)

    def _collect_labels(self, loads: Sequence[Load], texts: Mapping[int, PagedColumn], rows: range) -> None:
        """Those that the last load's rows have been counted for."""
        for load in loads:
            for column, labels, notes, record in load.entries(texts, rows.start):
                if record["rows"] and not record["settled"]:
                    if record["is_dictionary"]:
                        used = labels.filter(host_array(notes.view(np.uint32) > 0))
                    else:
                        used = labels.slice(int(record["first"]), int(record["rows"]))
                    record["rows"] = 0
                    self._add_labels(column.name, used)
                    if record["is_dictionary"]:
                        self._index_labels(column)

    def _index_labels(self, column: PagedColumn) -> None:
        """A small dictionary soon has nothing new, and its rows then need no look."""
        if (known := self._labels[column.name]) is None:
            self._known.drop(column.number)
        else:
            self._known.set(column.number, *label_arrays(known))

    def _sample_numbers(self, band: Band, rows: range, outlook: Outlook, drawn: _Drawn) -> None:
        samplers = self._samplers
        state = samplers.records_at, self._tallies.place, outlook
        for load in band.loaded(rows):
            page, column = sample_pages(load.pages, 0, *state, drawn.draw)
            while column >= 0:
                if not drawn.widen(int(samplers.thresholds[column])):
                    samplers.grow(column)
                page, column = sample_pages(load.pages, page, *state, drawn.draw)
            band.check(page)

    def _sample_labels(
        self, band: Band, rows: range, texts: Mapping[int, PagedColumn], outlook: Outlook, drawn: _Drawn
    ) -> None:
        """Positions go to a sample of their own first, so that only the labels that they have are kept."""
        thresholds = self._thresholds([column.name for column in texts.values()])
        drawn.widen(max(thresholds.values()))
        # A sample holds no zero.
        labels, capacity = band.labels(rows, texts, first=1), drawn.draw.rows + 1
        positions, hashes = np.empty(capacity, np.int32), np.empty(capacity, np.uint32)
        samples = sample_records([positions.dtype]).repeat(len(self._rules))
        samples["values_address"], samples["hashes_address"] = address(positions), address(hashes)
        samples["capacity"], samples["is_paused"] = capacity, True
        state = address(samples), self._tallies.place, outlook, drawn.draw
        for number, column in texts.items():
            sample = samples[number]
            sample["threshold"], sample["is_paused"] = thresholds[column.name], False
            for load in band.loaded(rows):
                band.check(sample_pages(load.pages, 0, *state)[0])
            sample["is_paused"] = True
            if held := sample["held"]:
                picked = Column(self._host, column.type, positions[:held] - 1, None, labels[column.name])
                self._offer({column.name: picked}, hashes[:held])
