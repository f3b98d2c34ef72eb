"""Sketch a block's columns from their pages. Only the rows of the samples are ever made."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from coltile.binning.fitting.kernels import write_rows_within
from coltile.binning.fitting.samplers import Candidates, sample_records
from coltile.binning.fitting.sketches import HASH_BYTES, LAST_HASH, MOST_SAMPLE_ROWS, Rule
from coltile.binning.fitting.sketching import Sketcher
from coltile.binning.search.strings import copied
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.devices.intrinsics import WORD_BYTES
from coltile.devices.jit import address
from coltile.io.parquet.pages.bodies import KnownStrings
from coltile.io.parquet.pages.chunks import ColumnChunks, PageBuffer, PagedColumn, with_strings
from coltile.io.parquet.pages.sketch_kernels import SCRATCH_ROW_BYTES, Draw, Outlook, sample_pages, tally_pages

_SPARE_REACH = 1.125
"""Columns with like thresholds then share one draw."""
_SHARED_REACH = 2
"""Hashing a batch again takes longer than passing over this many times the rows that a column wants."""
_DRAWN_ROW_BYTES = WORD_BYTES + SCRATCH_ROW_BYTES + HASH_BYTES


class _Drawn:
    """The rows of a batch that the samples so far have wanted. One batch after another uses the same memory."""

    def __init__(self, salt: int) -> None:
        self._salt, self._scratch, self._scratch_at = salt, np.empty(0, np.uint8), 0
        self.begin(range(0), 0)

    def begin(self, rows: range, first_row: int) -> None:
        self.source_rows = range(first_row, first_row + len(rows))
        self.draw = Draw(rows.start, rows.stop, -1, 0, 0, 0, 0)

    def widen(self, threshold: int, others: Iterable[int] = ()) -> bool:
        """Returns whether the threshold was beyond its reach. It then takes in those `others` that are near."""
        if threshold <= self.draw.reach:
            return False
        near = [other for other in others if other <= _SHARED_REACH * threshold]
        reach, rows = min(max([int(threshold * _SPARE_REACH), *near]), LAST_HASH), len(self.source_rows)
        if len(self._scratch) < rows * _DRAWN_ROW_BYTES:
            self.release()
            self._scratch = np.empty(rows * _DRAWN_ROW_BYTES, np.uint8)
            self._scratch_at = address(self._scratch)
        places_at = self._scratch_at
        scratch_at, hashes_at = places_at + rows * WORD_BYTES, places_at + rows * (WORD_BYTES + SCRATCH_ROW_BYTES)
        count = write_rows_within(self.source_rows, self._salt, reach, places_at, hashes_at)
        self.draw = Draw(self.draw.start, self.draw.stop, reach, count, places_at, hashes_at, scratch_at)
        return True

    def release(self) -> None:
        """Let go of the memory, and so of the draw."""
        self._scratch, self.draw = np.empty(0, np.uint8), self.draw._replace(reach=-1, rows=0)


class PageSketcher(Sketcher):
    """The order of the rules is that of the columns' numbers."""

    def __init__(self, rules: Mapping[str, Rule], salt: int, rows: int, total_rows: int) -> None:
        super().__init__(rules, salt, rows, total_rows)
        self._host = backend_for("cpu")
        self._known, self._drawn = KnownStrings(len(rules)), _Drawn(salt)
        self._counts = np.empty(0, np.uint32)
        """Scratch for the rows of each entry of a dictionary."""
        self._is_text = np.array([rule.is_text for rule in rules.values()])
        self._samplers.is_paused[:] = self._is_text
        for name, known in self.strings.items():
            self._known.set(self._numbers[name], known)

    def add_pages(
        self, paged: Sequence[ColumnChunks], rows: range, others: Mapping[str, Column], first_row: int
    ) -> None:
        """Take in `rows` of some pages and the same rows of `others`. They begin at source row `first_row`."""
        forecast, tallies, drawn = self._forecast, self._tallies, self._drawn
        drawn.begin(rows, first_row)
        forecast.advance(len(rows))
        outlook = Outlook(min(self._sample_rows, MOST_SAMPLE_ROWS), *forecast.growth)
        for chunks in paged:
            self._tally(chunks, rows)
            self._sample_numbers(chunks, rows, outlook)
            if texts := {number: each for number, each in chunks.texts.items() if not forecast.unsampled[number]}:
                self._sample_strings(chunks, rows, texts, outlook)
            chunks.release(rows.stop)
        if others:
            drawn.release()
            self._add_columns(others, Candidates(drawn.source_rows, self._salt, self._host), self._host)
        if not forecast.is_final:
            forecast.review(tallies.found)
            tallies.is_rough[:] = forecast.unsampled
            self._samplers.is_paused[:] = forecast.unsampled | self._is_text

    def _tally(self, chunks: ColumnChunks, rows: range) -> None:
        buffers = chunks.buffers(rows)
        for buffer in buffers:
            if chunks.texts:
                self._known.look_up(buffer.tables)
            if buffer.longest_dictionary > len(self._counts):
                self._counts = np.empty(buffer.longest_dictionary, np.uint32)
            self._tallies.make_room((column, len(rows)) for column in buffer.columns)
            counts = address(self._counts), len(self._counts)
            open_tables = tally_pages(buffer.pages, self._tallies.place, counts, rows)
            chunks.check(open_tables)
            if open_tables:
                self._collect_strings(buffers, chunks.texts, rows)

    def _collect_strings(
        self, buffers: Sequence[PageBuffer], texts: Mapping[int, PagedColumn], rows: range
    ) -> None:
        """Those that the last buffer's rows have been counted for."""
        for buffer in buffers:
            for column, strings, notes, record in buffer.entries(texts, rows.start):
                if record["rows"] and not record["settled"]:
                    if record["is_dictionary"]:
                        used = strings.compress(notes.view(np.uint32) > 0, axis=0)
                    else:
                        used = strings[record["first"] :][: record["rows"]]
                    record["rows"] = 0
                    self._add_strings(column.name, copied(used, column.dictionary_type))
                    if not self._is_open(column.name):
                        self._known.drop(column.number)

    def _sample_numbers(self, chunks: ColumnChunks, rows: range, outlook: Outlook) -> None:
        samplers, drawn = self._samplers, self._drawn
        state = samplers.records_at, self._tallies.place, outlook
        for buffer in chunks.buffers(rows):
            page, column = sample_pages(buffer.pages, 0, *state, drawn.draw)
            while column >= 0:
                if not drawn.widen(int(samplers.thresholds[column]), samplers.active_thresholds()):
                    samplers.grow(column)
                page, column = sample_pages(buffer.pages, page, *state, drawn.draw)
            chunks.check(page)

    def _sample_strings(
        self, chunks: ColumnChunks, rows: range, texts: Mapping[int, PagedColumn], outlook: Outlook
    ) -> None:
        """Positions go to a sample of their own first, so that only the strings that they have are kept."""
        drawn, thresholds = self._drawn, self._thresholds([column.name for column in texts.values()])
        drawn.widen(max(thresholds.values()))
        # A sample holds no zero.
        strings, capacity = chunks.strings(rows, texts, first=1), drawn.draw.rows + 1
        positions, hashes = np.empty(capacity, np.int32), np.empty(capacity, np.uint32)
        samples = sample_records([positions.dtype]).repeat(len(self._rules))
        samples["values_address"], samples["hashes_address"] = address(positions), address(hashes)
        samples["capacity"], samples["is_paused"] = capacity, True
        state = address(samples), self._tallies.place, outlook, drawn.draw
        for number, column in texts.items():
            sample = samples[number]
            sample["threshold"], sample["is_paused"] = thresholds[column.name], False
            for buffer in chunks.buffers(rows):
                chunks.check(sample_pages(buffer.pages, 0, *state)[0])
            sample["is_paused"] = True
            if held := sample["held"]:
                picked = Column(self._host, column.type, positions[:held] - 1)
                self._offer({column.name: with_strings(picked, strings[column.name])}, hashes[:held])
