"""Check a set's labels, weights, offsets and queries, in a pass that comes before a training reads any feature."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import decoded, host_array, used_labels
from coltile.columns.batch import Batch
from coltile.columns.concat import check_same_rows
from coltile.columns.hashing import keys_of, mix
from coltile.dataset import Dataset, query_of
from coltile.devices import Array
from coltile.errors import ArgumentError, ColumnTypeError, Message, Remedy
from coltile.jobs.hold import stream
from coltile.limits import MAX_CLASSES
from coltile.models.targets import numbers, without_nulls
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Sink
from coltile.plan.sizing import size_streaming
from coltile.plan.splits import Fold, StratifiedFold
from coltile.training.inputs import GROUP, Inputs
from coltile.types.bins import Bins
from coltile.types.scalars import comparable

_LEAST_STEPS = 50
"""A label that spans fewer steps of a trainer's floats would be moved by over a hundredth of its range."""

Ranges = dict[str, tuple[float, float]]
"""The least and the greatest value of each label that float32 may not hold. Integers stay integers."""


class Queries(NamedTuple):
    """Runs of consecutive rows that have one group."""

    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64]
    digests: NDArray[np.uint64]
    """Of each one's labels, in any order."""

    @classmethod
    def of(cls, batch: Batch, group: str, label: str) -> "Queries":
        column = decoded(batch.column(GROUP))
        if column.null_count or (column.values != column.values).any():
            raise ArgumentError(
                f"the group {group!r} is missing in some rows, which belong to no query: filter them out"
            )
        keys, labels = (batch.backend.download(keys_of(each)) for each in (column, batch.column(label)))
        return cls.joined([cls(keys, np.ones(batch.rows, np.int64), mix(labels, 1))], group)

    @classmethod
    def joined(cls, pieces: Sequence["Queries"], group: str) -> "Queries":
        """A run that ends one piece and begins the next becomes one. A group may have no second run."""
        nothing = cls(np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.uint64))
        keys, sizes, digests = map(np.concatenate, zip(nothing, *pieces, strict=True))
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        ordered = np.sort(keys[starts])
        if (ordered[1:] == ordered[:-1]).any():
            raise ArgumentError(
                f"rows with the same {group!r} are not next to each other, so a query would be taken for several: "
                f"sort the source by {group!r}, in Polars or DuckDB for example"
            )
        return cls(keys[starts], np.add.reduceat(sizes, starts), np.add.reduceat(digests, starts))


def _refuse_fold_of_rows(plan: Plan, group: str, what: str) -> None:
    folds = [step for step in plan.steps if isinstance(step, Fold)]
    if any(isinstance(fold, StratifiedFold) or fold.key == plan.identity for fold in folds):
        raise ArgumentError(
            f"{what} is a fold of single rows, so the test rows' queries are in training too: "
            f"pass key={group!r} to kfold()"
        )


def refuse_split_queries(train: Queries | None, held_out: Queries | None, group: str | None, what: str) -> None:
    """A query that both sets have whole is no mistake: a metric on training rows is often asked for."""
    if train is None or held_out is None:
        return
    _, ours, theirs = np.intersect1d(train.keys, held_out.keys, assume_unique=True, return_indices=True)
    if split := np.count_nonzero(train.digests[ours] != held_out.digests[theirs]):
        raise ArgumentError(
            Message(
                f"{split:,} of the {len(held_out.keys):,} queries of {what} have other rows in the training set, "
                "which would flatter the score: keep queries whole with ",
                Remedy("key", group),
                " in samples and folds, or in time folds with one time for all of a query's rows. "
                f"If they are different queries, give each its own {group!r}",
            )
        )


def query_weights(by_row: NDArray[np.float32], sizes: NDArray[np.int64]) -> NDArray[np.float32] | None:
    """Each query's weight, or None if the rows of some query differ in theirs."""
    by_query = by_row[np.cumsum(sizes) - 1]
    return by_query if (np.repeat(by_query, sizes) == by_row).all() else None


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
    ranges: Ranges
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
    """A training or evaluation set that has passed `checked_rows`."""

    ds: Dataset
    """With just the columns that go into a container."""
    count: int
    labels: Labels | None
    """Only if classes were looked for."""
    ranges: Ranges
    queries: Queries | None
    """Only with a group."""

    def reading(self) -> Reading:
        """All of them, brought to this process."""
        sizes = None if self.queries is None else self.queries.sizes
        return Reading(partial(stream, query_of(self.ds).runner()), self.count, sizes)

    def refuse_rounded_labels(self, dtype: type[np.floating[Any]]) -> None:
        """Those whose values a trainer would merge, as it reads them as `dtype`."""
        for name, (low, high) in self.ranges.items():
            step = float(np.spacing(dtype(max(-low, high))))
            is_exact = step <= 1 if isinstance(low, int) else dtype is np.float64
            if not is_exact and 0 < high - low < _LEAST_STEPS * step:
                raise ArgumentError(
                    f"the label {name!r} runs from {low!r} to {high!r}, where the trainer's {dtype.__name__} has "
                    f"steps of {step:g} and would merge its values: subtract a starting point with with_columns(), "
                    "or if they are classes, train a classifier or give a container classes="
                )


def checked_rows(ds: Dataset, inputs: Inputs, what: str, find_classes: bool = False) -> Rows:
    """Refuse rows that cannot be trained on. `ds` is from `inputs.select`, and `what` names it in errors."""
    label, type = inputs.labels[0], query_of(ds).schema.types[inputs.labels[0]]
    if inputs.classes is not None and not comparable(type, inputs.classes.type):
        raise ColumnTypeError(
            f"in {what}, the label {label!r} has type {type}, but the classes {inputs.classes.type}"
        )
    if inputs.group is not None:
        _refuse_fold_of_rows(query_of(ds).plan, inputs.group, what)
    sink = _Check(replace(inputs, bins=Bins({})), find_classes)
    runner = query_of(ds).runner(sink.reads)
    schedule = size_streaming(runner.plan, (), sink, runner.resources)
    found = sink.merged(runner.executor.feed(sink, schedule.by_block())[0])
    if not found.rows:
        raise ArgumentError(f"{what} has no rows: if it is a fold of few groups, pass balanced=True to kfold()")
    if not found.weighs:
        raise ArgumentError(f"the weight {inputs.weight!r} is 0 in every row of {what}: give some rows another")
    return Rows(ds.select(*inputs.names), found.rows, found.labels, found.ranges, found.runs)


@dataclass(frozen=True)
class _Check(Sink):
    name = "check"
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
        labels, ranges, runs = None, {}, None
        if self.find_classes:
            labels = _labels(batch, self.inputs.labels[0])
            for role, name in self.inputs.roles[1:]:
                numbers(batch, role, name)
        else:
            self.inputs.targets(batch)
            if self.inputs.classes is None:
                # An upper bound may be infinite.
                ranges = _ranges(batch, self.inputs.labels[: 1 if self.inputs.bounds else None])
        if (group := self.inputs.group) is not None:
            runs = Queries.of(batch, group, self.inputs.labels[0])
        weighs = self.inputs.weight is None or bool(numbers(batch, "weight", self.inputs.weight).any())
        return _Found(batch.rows, labels, ranges, runs, weighs)

    def merged(self, parts: Iterable[_Found]) -> _Found:
        labels: Labels | None = None
        rows, runs, group = 0, list[Queries](), self.inputs.group
        ranges, weighs = Ranges(), False
        for part in parts:
            rows, weighs = rows + part.rows, weighs or part.weighs
            runs += [] if part.runs is None else [part.runs]
            for name, ends in part.ranges.items():
                ends_of_both = (*ends, *ranges.get(name, ()))
                ranges[name] = min(ends_of_both), max(ends_of_both)
            if part.labels is not None:
                labels = part.labels if labels is None else labels.beside(part.labels)
        return _Found(rows, labels, ranges, None if group is None else Queries.joined(runs, group), weighs)


def _ranges(batch: Batch, names: Iterable[str]) -> Ranges:
    columns = {name: decoded(batch.column(name)).values for name in names}
    wide = {name: values for name, values in columns.items() if not np.can_cast(values.dtype, np.float32)}
    return {name: (values.min().item(), values.max().item()) for name, values in wide.items()}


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
