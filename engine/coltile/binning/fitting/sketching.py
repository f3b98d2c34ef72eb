"""Sketch a block's columns, batch by batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.fitting.cuda import Values, pick, tally
from coltile.binning.fitting.samplers import Candidates, Samplers
from coltile.binning.fitting.sketches import NO_SAMPLE, Rule, Sketch, thresholds
from coltile.binning.fitting.tallies import Tallies, bit_patterns
from coltile.columns.arrow import decoded, used_labels
from coltile.columns.column import Column, moved
from coltile.columns.subrow import gather
from coltile.devices import Array, Backend, backend_for
from coltile.devices.cuda import CudaBackend
from coltile.types.dtypes import storage_dtype

Counts = NDArray[np.int64]

_MARGIN = 2
"""How many times rarer the ordinary rows of the whole table may be than those so far."""
_LEAST_ROWS = 1 << 12
"""Fewer rows say too little about the others."""

_LEAST_STRINGS_AT_ONCE = 1 << 16


class Forecast:
    """Guesses from one task's rows so far which rows a fit will never need. A wrong guess changes no bins.

    A threshold that falls only as rows are counted lets in five times the final sample of a table of 10M rows.
    Where `total_rows` is known, it can start near its end. A column for which that proves too low is read again.
    """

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


class Sketcher:
    """One task's sketches."""

    def __init__(self, rules: Mapping[str, Rule], salt: int, rows: int, total_rows: int) -> None:
        """`rows` is about how many may come. With the job's `total_rows`, pages are sampled by a `Forecast`."""
        self._rules, self._salt = rules, salt
        self._numbers = {name: number for number, name in enumerate(rules)}
        listed = list(rules.values())
        self._sample_rows = listed[0].sample_rows
        texts = {number for number, rule in enumerate(listed) if rule.is_text}
        self._tallies = Tallies(
            [storage_dtype(rule.type) for rule in listed], [rule.limit for rule in listed], texts
        )
        self._samplers = Samplers(listed, rows)
        self._forecast = Forecast([rule.limit for rule in listed], total_rows)
        self.strings = {name: self._samplers.texts[n] for name, n in self._numbers.items() if n in texts}
        """All distinct ones, until they are more than the limit. After that, those of the sample."""

    def add(self, columns: Mapping[str, Column], source_rows: Array, backend: Backend) -> None:
        """Take in a batch."""
        if isinstance(backend, CudaBackend):
            if numeric := {name: decoded(each) for name, each in columns.items() if name not in self.strings}:
                self._add_on_gpu(numeric, source_rows, backend)
            columns = {name: each for name, each in columns.items() if name in self.strings}
        if columns:
            self._add_columns(columns, Candidates(source_rows, self._salt, backend), backend)

    def _add_on_gpu(self, columns: Mapping[str, Column], source_rows: Array, gpu: CudaBackend) -> None:
        """Only counts, a few distinct values and the rows of the samples come to the host."""
        if not len(source_rows):
            return
        numbers, host = [self._numbers[name] for name in columns], backend_for("cpu")
        values = [
            Values(each.values, each.valid, *bit_patterns(each.values.dtype)[1:]) for each in columns.values()
        ]
        counted = tally(gpu, values, list(map(self._tallies.open_limit, numbers)))
        self._tallies.add_counted(dict(zip(numbers, counted, strict=True)))
        ordinary_rows, limits = [each.ordinary_rows for each in counted], list(self._thresholds(columns).values())
        samples = pick(gpu, values, ordinary_rows, limits, source_rows, self._salt)
        for (name, column), (hashes, picked) in zip(columns.items(), samples, strict=True):
            if len(hashes):
                self._offer({name: column.with_arrays([picked], host)}, hashes)

    def fill_with_zeros(self, rows: int) -> None:
        """After the entries of sparse columns, which have so many rows."""
        self._tallies.zero_rows[:] = rows - self._tallies.ordinary_rows - self._tallies.nan_rows

    def finish(self) -> dict[str, Sketch]:
        reaches, tallies, sketches = self._thresholds(self._rules), self._tallies, {}
        counts = zip(tallies.ordinary_rows.tolist(), tallies.zero_rows.tolist(), strict=True)
        for (name, number), (ordinary_rows, zero_rows) in zip(self._numbers.items(), counts, strict=True):
            if name in self.strings and not self._is_open(name):
                self._samplers.tidy(number, is_last=True)
            samples = [self._samplers.finish(number)] if name in reaches or name in self.strings else []
            has_all_strings = name in self.strings and self._is_open(name)
            distinct = samples[0].strings if has_all_strings else tallies.distinct(number)
            reach = reaches.get(name, NO_SAMPLE)
            sketches[name] = Sketch(self._rules[name], ordinary_rows, zero_rows, distinct, samples, reach)
        return sketches

    def _thresholds(self, names: Collection[str]) -> dict[str, int]:
        """Lower them for the rows that have been counted, and return those of some columns, if they are sampled."""
        counted, lowered = self._tallies.ordinary_rows, self._samplers.thresholds
        expected = np.maximum(counted, self._forecast.ordinary_rows(counted))
        np.minimum(lowered, thresholds(self._sample_rows, expected), out=lowered)
        sampled = [name for name in names if not self._forecast.unsampled[self._numbers[name]]]
        return dict(zip(sampled, lowered[[self._numbers[name] for name in sampled]].tolist(), strict=True))

    def _offer(self, columns: Mapping[str, Column], hashes: NDArray[np.uint32]) -> None:
        self._samplers.offer({self._numbers[name]: column for name, column in columns.items()}, hashes)
        for name in self.strings.keys() & columns.keys():
            if not self._is_open(name):
                self._samplers.tidy(self._numbers[name])

    def _add_columns(self, given: Mapping[str, Column], candidates: Candidates, backend: Backend) -> None:
        columns = {name: decoded(column) for name, column in given.items()}
        self._tallies.add_columns(
            {self._numbers[n]: column for n, column in columns.items() if n not in self.strings}
        )
        for name in self.strings.keys() & columns.keys():
            column = columns[name]
            self._tallies.ordinary_rows[self._numbers[name]] += len(column) - column.null_count
            if self._is_open(name) and not self._knows(name, column.labels):
                self._add_strings(name, used_labels(column)[1])
        host = backend_for("cpu")
        for names, places, hashes in candidates.groups(self._thresholds(columns)):
            picked = [columns[name] for name in names]
            if len(hashes) < len(picked[0]):
                picked = gather(backend, picked, places, [])
            self._offer(dict(zip(names, moved(picked, host), strict=True)), hashes)

    def _is_open(self, name: str) -> bool:
        return self._tallies.open_limit(self._numbers[name]) is not None

    def _knows(self, name: str, strings: Any) -> bool:
        """A small dictionary soon has nothing new, and its rows then need no look."""
        known = self.strings[name]
        return len(strings) <= len(known) and bool((known.find(strings) >= 0).all())

    def _add_strings(self, name: str, strings: pa.Array) -> None:
        known, limit = self.strings[name], self._rules[name].limit
        # More would tell nothing new.
        for start in range(0, len(strings), step := max(limit + 1, _LEAST_STRINGS_AT_ONCE)):
            if self._is_open(name):
                known.add(strings.slice(start, step))
                self._tallies.found[self._numbers[name]] = len(known)
