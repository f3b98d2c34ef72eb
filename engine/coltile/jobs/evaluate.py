"""Measure a model on a plan's rows: in all, by segment, or with one feature after another shuffled."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.arrow import decoded, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.hashing import keys_of, mix, salt
from coltile.devices import backend_for
from coltile.errors import ArgumentError, LimitError
from coltile.expr.elementwise import nan_as_null
from coltile.jobs.runner import Runner
from coltile.models.metrics import RANKS_BYTES, Area, Metric, Scored
from coltile.models.scorer import ForestScorer, Scorer
from coltile.models.targets import class_numbers, numbers
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import FAN_IN, MergingSink
from coltile.plan.sources import ROW
from coltile.types.bins import FeatureBins

SEGMENT = "\0segment"
"""A hidden column with the values that tell segments apart."""
MAX_SEGMENTS = 10_000
_SUMMARY_BYTES = 1024
"""Two exact sums, with the objects that hold them."""
_RANK_BYTES = 3 * WORD_BYTES
_SHARE_OF_BUDGET = 1 / 3
"""For the summaries that a merge holds."""


class Cell(NamedTuple):
    """What gets a value of each metric."""

    segment: int = 0
    """The key of its value."""
    shuffled: str | None = None


class Segments(NamedTuple):
    keys: NDArray[np.uint64]
    rows: NDArray[np.int64]
    values: pa.Array


@dataclass(frozen=True)
class FindSegments(MergingSink):
    """Gives None if there are no rows."""

    name = "segments"
    by: str

    @property
    def reads(self) -> Collection[str]:
        return (SEGMENT,)

    def cost(self, block: Plan) -> Cost:
        return Cost.of(
            scratch("keys, on their way from floats to words, and sorted", 8 * WORD_BYTES),
            Buffer("output", "the segments that a merge takes in", "host", FAN_IN * MAX_SEGMENTS * 4 * WORD_BYTES),
        )

    def consume(self, partition: Partition) -> Segments | None:
        found = None
        for batch in filter(lambda batch: batch.rows, partition.scan()):
            column = batch.column(SEGMENT).to_backend(backend_for("cpu"))
            keys, firsts, rows = np.unique(keys_of(column), return_index=True, return_counts=True)
            values = to_arrow(nan_as_null(decoded(column))).take(firsts)
            plain = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
            found = self.merge([found, Segments(keys, rows, plain)])
        return found

    def merge(self, results: Sequence[Segments | None]) -> Segments | None:
        if not (parts := [part for part in results if part is not None]):
            return None
        all_keys = np.concatenate([part.keys for part in parts])
        all_rows = np.concatenate([part.rows for part in parts])
        keys, firsts, places = np.unique(all_keys, return_index=True, return_inverse=True)
        if len(keys) > MAX_SEGMENTS:
            raise LimitError(f"{self.by!r} has more than {MAX_SEGMENTS:,} values, too many for segments: round it")
        values = pa.concat_arrays([part.values for part in parts]).take(firsts)
        return Segments(keys, np.bincount(places, all_rows).astype(np.int64), values)


class _Rows(NamedTuple):
    """Scored rows on the host. In each array the rows are the last axis."""

    margins: Any
    predictions: Any
    labels: Any
    weights: Any
    segments: Any
    queries: Any

    def pick(self, index: Any) -> "_Rows":
        return _Rows(*(None if array is None else array[..., index] for array in self))

    @staticmethod
    def joined(parts: Sequence["_Rows"]) -> "_Rows":
        fields = zip(*parts, strict=True)
        return _Rows(*(None if arrays[0] is None else np.concatenate(arrays, axis=-1) for arrays in fields))


def _run_bounds(keys: NDArray[Any]) -> NDArray[np.int64]:
    """Where each run of equal keys begins, and then their number."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))


@dataclass
class _Sums:
    summaries: dict[Cell, list[Any]] = field(default_factory=dict)
    """For each metric."""
    edges: list[tuple[str | None, _Rows]] = field(default_factory=list)
    """By the shuffled feature, the first and last query of each partition, which may go on in another."""

    def add(self, cell: Cell, summaries: list[Any]) -> None:
        if (known := self.summaries.get(cell)) is not None:
            summaries = [ours + theirs for ours, theirs in zip(known, summaries, strict=True)]
        self.summaries[cell] = summaries


@dataclass(frozen=True, eq=False)
class Measure(MergingSink):
    """It reads rows that have the model's bins, and a label each."""

    name = "evaluate"
    margins: Scorer
    predictions: Scorer
    metrics: Sequence[Metric]
    task: str
    classes: FeatureBins | None
    label: str
    weight: str | None = None
    group: str | None = None
    """Only if a metric is of queries, whose rows then lie together."""
    has_segments: bool = False
    code_counts: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """For each feature that is shuffled, the rows of each code."""
    cells: Sequence[Cell] = ()
    summary_bytes: int = 0

    def values(self, runner: Runner, rows: Mapping[Cell, int]) -> dict[Cell, list[float]]:
        """Each metric of each cell, given its rows. It takes as many passes as keep the summaries in the budget."""
        found = {}
        for sink in self._passes(rows, int(_SHARE_OF_BUDGET * runner.resources.budget) // (FAN_IN + 1)):
            (sums,) = Runner(runner.plan, (), runner.executor).merged(sink)
            for shuffled in {name for name, _ in sums.edges}:
                edges = _Rows.joined([part for name, part in sums.edges if name == shuffled])
                sink._sum_up(sums, shuffled, edges.pick(np.argsort(edges.queries, kind="stable")))
            for cell, summaries in sums.summaries.items():
                found[cell] = [metric.value(each) for metric, each in zip(self.metrics, summaries, strict=True)]
        return found

    def _passes(self, rows: Mapping[Cell, int], most_bytes: int) -> Iterator["Measure"]:
        cells: list[Cell] = []
        total, areas = 0, sum(isinstance(metric, Area) for metric in self.metrics)
        for cell, count in rows.items():
            size = len(self.metrics) * _SUMMARY_BYTES + areas * min(count * _RANK_BYTES, RANKS_BYTES)
            if cells and total + size > most_bytes:
                yield replace(self, cells=cells, summary_bytes=total)
                cells, total = [], 0
            cells.append(cell)
            total += size
        yield replace(self, cells=cells, summary_bytes=total)

    @property
    def reads(self) -> Collection[str]:
        hidden = SEGMENT if self.has_segments else None, ROW if self.code_counts else None
        names = (*self.margins.bins, *self.margins.offsets, self.label, self.weight, self.group, *hidden)
        return {name: None for name in names if name is not None}

    def cost(self, block: Plan) -> Cost:
        scorer = self.margins
        row_words = 2 * scorer.outputs + 4
        code_bytes = sum(feature.dtype.itemsize for feature in scorer.bins.values())
        return Cost.of(
            scratch("codes as columns, and margins on their way to predictions", code_bytes + scorer.scratch_bytes),
            Buffer("scratch", "the model", "device", scorer.model_bytes),
            Buffer("scratch", "scored rows, as they come and by segment", "host", 0, 3 * row_words * WORD_BYTES),
            Buffer("scratch", "losses, or scores as they are sorted", "host", row_bytes=16 * WORD_BYTES),
            Buffer("output", "the summaries that a merge takes in", "host", (FAN_IN + 1) * self.summary_bytes),
            Buffer("scratch", "two summaries, as they are added", "host", 8 * min(self.summary_bytes, RANKS_BYTES)),
            copies=int(self.has_segments),
        )

    def consume(self, partition: Partition) -> _Sums:
        sums, last_queries, has_first = _Sums(), dict[str | None, _Rows](), set[str | None]()
        for batch in partition.scan():
            for shuffled, rows in self._scored(batch):
                if rows.queries is not None:
                    rows = _Rows.joined([last_queries[shuffled], rows]) if shuffled in last_queries else rows
                    bounds = _run_bounds(rows.queries)
                    # Picked by numbers they are copies, which do not keep the batch alive.
                    last_queries[shuffled], first = rows.pick(np.arange(*bounds[-2:])), 0
                    if len(bounds) > 2 and shuffled not in has_first:
                        has_first.add(shuffled)
                        sums.edges.append((shuffled, rows.pick(np.arange(first := bounds[1]))))
                    rows = rows.pick(slice(first, bounds[-2]))
                self._sum_up(sums, shuffled, rows)
            del batch
        sums.edges += last_queries.items()
        return sums

    def merge(self, results: Sequence[_Sums]) -> _Sums:
        sums = _Sums(edges=[edge for result in results for edge in result.edges])
        for result in results:
            for cell, summaries in result.summaries.items():
                sums.add(cell, summaries)
        return sums

    def _scored(self, batch: Batch) -> Iterator[tuple[str | None, _Rows]]:
        backend, segments = batch.backend, None
        if self.has_segments and batch.rows:
            keys = backend.download(keys_of(batch.column(SEGMENT)))
            wanted = np.isin(keys, np.array([cell.segment for cell in self.cells], np.uint64))
            batch, segments = batch.where(backend.upload(wanted)), keys[wanted]
        if not batch.rows:
            return
        batch = batch.adding(batch.columns(self.margins.bins), self.margins.bins)
        weights = None if self.weight is None else backend.download(numbers(batch, "weight", self.weight, float))
        queries = None if self.group is None else backend.download(keys_of(batch.column(self.group)))
        labels = self._labels(batch)
        for shuffled in dict.fromkeys(cell.shuffled for cell in self.cells):
            margins, predictions = self._scores(batch if shuffled is None else self._shuffled(batch, shuffled))
            yield shuffled, _Rows(margins, predictions, labels, weights, segments, queries)

    def _labels(self, batch: Batch) -> NDArray[Any]:
        if self.classes is not None:
            return batch.backend.download(class_numbers(batch, self.label, self.classes))
        labels = batch.backend.download(numbers(batch, "label", self.label, np.float64))
        if self.task == "binary" and not ((labels >= 0) & (labels <= 1)).all():
            raise ArgumentError(f"the model predicts chances, so the label {self.label!r} must be from 0 to 1")
        if (count := self.margins.outputs) > 1 and not np.isin(labels, np.arange(count)).all():
            raise ArgumentError(f"the label {self.label!r} must number the model's classes, from 0 to {count - 1}")
        return labels

    def _shuffled(self, batch: Batch, name: str) -> Batch:
        """Each row gets the code of a random one of all rows. Within a batch, sorted values would hardly move."""
        backend, feature, ends = batch.backend, self.margins.bins[name], np.cumsum(self.code_counts[name])
        hashes = mix(backend.download(keys_of(batch.column(ROW))), salt(0, "shuffle", 0))
        codes = np.searchsorted(ends, (hashes % np.uint64(ends[-1])).astype(np.int64), side="right")
        column = Column.of(backend, backend.upload(codes.astype(feature.dtype)))
        return batch.adding({name: column}, {name: feature})

    def _scores(self, batch: Batch) -> tuple[Any, Any]:
        backend, scores = batch.backend, self.margins(batch)
        margins = backend.download(scores).astype(np.float64)
        if self.task == "class scores":
            return margins, margins
        if isinstance(self.margins, ForestScorer):
            return margins, backend.download(self.margins.forest.link(backend, scores)).astype(np.float64)
        return margins, backend.download(self.predictions(batch)).astype(np.float64)

    def _sum_up(self, sums: _Sums, shuffled: str | None, rows: _Rows) -> None:
        if not len(rows.labels):
            return
        bounds = np.array([0, len(rows.labels)])
        if rows.segments is not None:
            rows = rows.pick(np.argsort(rows.segments, kind="stable"))
            bounds = _run_bounds(rows.segments)
        for part in map(rows.pick, map(slice, bounds[:-1], bounds[1:])):
            queries = None if part.queries is None else _run_bounds(part.queries)
            scored = Scored(part.margins, part.predictions, part.labels, part.weights, queries)
            cell = Cell(0 if part.segments is None else int(part.segments[0]), shuffled)
            sums.add(cell, [metric.summary(scored) for metric in self.metrics])
