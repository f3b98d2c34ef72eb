"""The pass over labels, weights, offsets and groups that comes before a training reads any feature."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import host_array, used_labels
from coltile.columns.batch import Batch
from coltile.columns.concat import check_same_rows
from coltile.dataset import Dataset, query_of
from coltile.devices import Array
from coltile.errors import ArgumentError
from coltile.jobs.hold import stream
from coltile.limits import MAX_CLASSES
from coltile.models.targets import numbers, without_nulls
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sink import Sink
from coltile.plan.sizing import size_streaming
from coltile.training.inputs import GROUP, Inputs, require_rows
from coltile.training.queries import Queries, refuse_fold_of_rows
from coltile.types.bins import Bins


class Labels(NamedTuple):
    """What values a label has."""

    distinct: pa.Array | None
    """None if they are too many to be classes."""
    low: float = math.inf
    high: float = -math.inf

    def beside(self, other: "Labels") -> "Labels":
        parts = [self.distinct, other.distinct]
        distinct = None if any(part is None for part in parts) else _few(pa.concat_arrays(parts))
        return Labels(distinct, min(self.low, other.low), max(self.high, other.high))


def _few(values: pa.Array) -> pa.Array | None:
    distinct = pc.unique(values)
    return distinct if len(distinct) <= MAX_CLASSES else None


class _Found(NamedTuple):
    rows: int
    labels: Labels | None
    runs: Queries | None
    weighs: bool
    """Whether some row has a weight above 0."""


class Reading(NamedTuple):
    """The rows that one process puts into a container."""

    batches: Callable[[], Iterable[Batch]]
    """Starts a new pass over them."""
    rows: int
    queries: NDArray[np.int64] | None
    """With a group, the rows of each query, in order."""

    def gathering(
        self, targets_of: Callable[[Batch], Mapping[str, Array]], targets: dict[str, NDArray[Any]]
    ) -> Iterator[Batch]:
        """A pass over the batches that have rows, which fills `targets` with arrays of all rows on the host."""
        done = 0
        for batch in filter(lambda batch: batch.rows, self.batches()):
            check_same_rows([max(done + batch.rows, self.rows), self.rows])
            with batch.backend.activate():
                for role, values in targets_of(batch).items():
                    if role not in targets:
                        targets[role] = np.empty((self.rows, *values.shape[1:]), values.dtype)
                    targets[role][done : done + batch.rows] = batch.backend.download(values)
            done += batch.rows
            yield batch
        check_same_rows([done, self.rows])


@dataclass(frozen=True)
class Rows:
    """A training or evaluation set that has passed the survey."""

    ds: Dataset
    """With just the columns that go into a container."""
    count: int
    labels: Labels | None
    """Only if the survey was looking for classes."""
    queries: Queries | None
    """Only with a group."""

    def reading(self) -> Reading:
        """All of them, brought to this process."""
        sizes = None if self.queries is None else self.queries.sizes
        return Reading(partial(stream, query_of(self.ds).runner()), self.count, sizes)


def survey(ds: Dataset, inputs: Inputs, what: str, find_classes: bool = False) -> Rows:
    """Refuse rows that cannot be trained on. `ds` is from `inputs.select`, and `what` names it in errors."""
    if inputs.group is not None:
        refuse_fold_of_rows(query_of(ds).plan, inputs.group, what)
    sink = _Survey(replace(inputs, bins=Bins({})), find_classes)
    runner = query_of(ds).runner(sink.reads)
    schedule = size_streaming(runner.plan, (), sink, runner.resources)
    found = sink.merged(runner.executor.feed(sink, schedule.by_block())[0])
    require_rows(found.rows, what)
    if not found.weighs:
        raise ArgumentError(f"the weight {inputs.weight!r} is 0 in every row of {what}: give some rows another")
    return Rows(ds.select(*inputs.names), found.rows, found.labels, found.runs)


@dataclass(frozen=True)
class _Survey(Sink):
    name = "survey"
    inputs: Inputs
    find_classes: bool

    @property
    def reads(self) -> Collection[str]:
        return tuple(dict.fromkeys([*self.inputs.names, *([] if self.inputs.group is None else [GROUP])]))

    def cost(self, block: Plan) -> Cost:
        """The runs are part of the trainer's container, and lie outside the budget as that does."""
        words = 0 if self.inputs.group is None else 8
        return Cost.of(
            scratch("targets as floats, singly and side by side", 3 * WORD_BYTES * len(self.inputs.roles)),
            scratch("keys, on their way from floats to words", words * WORD_BYTES),
            Buffer("scratch", "labels or keys, as they come and sorted", "host", row_bytes=4 * WORD_BYTES),
        )

    def consume(self, partition: Partition) -> _Found:
        return self.merged(map(self._look, filter(lambda batch: batch.rows, partition.scan())))

    def _look(self, batch: Batch) -> _Found:
        labels, runs = None, None
        if self.find_classes:
            labels = _labels(batch, self.inputs.labels[0])
            for role, name in self.inputs.roles[1:]:
                numbers(batch, role, name)
        else:
            self.inputs.targets(batch)
        if (group := self.inputs.group) is not None:
            runs = Queries.of(batch, group, self.inputs.labels[0])
        weighs = self.inputs.weight is None or bool(numbers(batch, "weight", self.inputs.weight).any())
        return _Found(batch.rows, labels, runs, weighs)

    def merged(self, parts: Iterable[_Found]) -> _Found:
        labels: Labels | None = None
        rows, runs, group = 0, list[Queries](), self.inputs.group
        weighs = False
        for part in parts:
            rows, weighs = rows + part.rows, weighs or part.weighs
            runs += [] if part.runs is None else [part.runs]
            if part.labels is not None:
                labels = part.labels if labels is None else labels.beside(part.labels)
        return _Found(rows, labels, None if group is None else Queries.joined(runs, group), weighs)


def _labels(batch: Batch, name: str) -> Labels:
    column = without_nulls(batch, "label", name)
    if column.labels is not None:
        return Labels(_few(used_labels(column)[1]))
    numbers(batch, "label", name)
    # A card sends each value once. On the host, Arrow's hashing below is quicker than that sort.
    sent = column.values if batch.device == "cpu" else batch.backend.xp.unique(column.values)
    values: NDArray[Any] = batch.backend.download(sent)
    if values.dtype.kind == "f":
        # Arrow tells -0 from 0, and has few kernels for float16.
        values = values.astype(np.float64) + 0.0
    return Labels(_few(host_array(values)), float(values.min()), float(values.max()))
