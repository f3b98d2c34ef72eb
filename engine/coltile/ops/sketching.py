"""Sketch a block's columns, batch by batch."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import decoded, host_values, used_labels
from coltile.columns.column import Column, moved
from coltile.kernels import Array, Backend, backend_for
from coltile.kernels.cuda import CudaBackend
from coltile.kernels.cuda.sketching import Values, pick, tally
from coltile.ops.fitting import NO_SAMPLE, Rule, Sketch, united
from coltile.ops.forecast import Counts, Forecast
from coltile.ops.rows import gather
from coltile.ops.sample import thresholds
from coltile.ops.samplers import Candidates, Samplers
from coltile.ops.tallies import Tallies, bit_patterns
from coltile.types.dtypes import label_type, storage_dtype


class Sketcher:
    """One task's sketches."""

    def __init__(
        self,
        rules: Mapping[str, Rule],
        salt: int,
        rows: int,
        pooled: Callable[[Counts], Counts],
        total_rows: int,
    ) -> None:
        """`rows` is about how many may come. With the whole job's `total_rows`, pages are sampled by a `Forecast`.

        `pooled` is told the ordinary rows that each column has had here so far. It returns how many the whole
        job has at least, which spares sampling rows that a merge would drop.
        """
        self._rules, self._salt, self._pooled = rules, salt, pooled
        self._numbers = {name: number for number, name in enumerate(rules)}
        listed = list(rules.values())
        self._sample_rows = listed[0].sample_rows
        labelled = {number for number, rule in enumerate(listed) if rule.labelled}
        self._tallies = Tallies(
            [storage_dtype(rule.type) for rule in listed], [rule.limit for rule in listed], labelled
        )
        self._samplers = Samplers(listed, rows)
        self._forecast = Forecast([rule.limit for rule in listed], total_rows)
        self._labels: dict[str, pa.Array | None] = {
            name: pa.nulls(0, label_type(rule.type)) for name, rule in rules.items() if rule.labelled
        }
        """The distinct ones, until they are more than the limit."""

    def add(self, columns: Mapping[str, Column], source_rows: Array, backend: Backend) -> None:
        """Take in a batch."""
        if isinstance(backend, CudaBackend):
            if numeric := {name: decoded(each) for name, each in columns.items() if name not in self._labels}:
                self._add_on_gpu(numeric, source_rows, backend)
            columns = {name: each for name, each in columns.items() if name in self._labels}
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

    def finish(self) -> dict[str, Sketch]:
        reaches, tallies, sketches = self._thresholds(self._rules), self._tallies, {}
        counts = zip(tallies.ordinary_rows.tolist(), tallies.zero_rows.tolist(), strict=True)
        for (name, number), (ordinary_rows, zero_rows) in zip(self._numbers.items(), counts, strict=True):
            distinct = self._labels[name] if name in self._labels else tallies.distinct(number)
            samples = [self._samplers.finish(number)] if name in reaches else []
            reach = reaches.get(name, NO_SAMPLE)
            sketches[name] = Sketch(self._rules[name], ordinary_rows, zero_rows, distinct, samples, reach)
        return sketches

    def _thresholds(self, names: Collection[str]) -> dict[str, int]:
        """Lower them for the rows that have been counted, and return those of some columns, if they are sampled."""
        counted, lowered = self._tallies.ordinary_rows, self._samplers.thresholds
        expected = np.maximum(self._pooled(counted), self._forecast.ordinary_rows(counted))
        np.minimum(lowered, thresholds(self._sample_rows, expected), out=lowered)
        sampled = [name for name in names if not self._forecast.unsampled[self._numbers[name]]]
        return dict(zip(sampled, lowered[[self._numbers[name] for name in sampled]].tolist(), strict=True))

    def _offer(self, columns: Mapping[str, Column], hashes: NDArray[np.uint32]) -> None:
        self._samplers.offer({self._numbers[name]: column for name, column in columns.items()}, hashes)

    def _add_columns(self, given: Mapping[str, Column], candidates: Candidates, backend: Backend) -> None:
        columns = {name: decoded(column) for name, column in given.items()}
        self._tallies.add_columns(
            {self._numbers[n]: column for n, column in columns.items() if n not in self._labels}
        )
        for name in self._labels.keys() & columns.keys():
            column = columns[name]
            self._tallies.ordinary_rows[self._numbers[name]] += len(column) - column.null_count
            if not self._adds_no_label(name, column.labels):
                self._add_labels(name, used_labels(column)[1])
        host = backend_for("cpu")
        for names, places, hashes in candidates.groups(self._thresholds(columns)):
            picked = [columns[name] for name in names]
            if len(hashes) < len(picked[0]):
                picked = gather(backend, picked, places, [])
            self._offer(dict(zip(names, moved(picked, host), strict=True)), hashes)

    def _adds_no_label(self, name: str, labels: Any) -> bool:
        """A small dictionary soon has nothing new, and its rows then need no look."""
        known = self._labels[name]
        return known is None or (len(labels) <= len(known) and bool(host_values(pc.is_in(labels, known)).all()))

    def _add_labels(self, name: str, labels: pa.Array) -> None:
        limit = self._rules[name].limit
        known = self._labels[name] = united(self._labels[name], labels, limit)
        self._tallies.found[self._numbers[name]] = limit + 1 if known is None else len(known)
