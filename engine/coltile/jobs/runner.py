"""What every job starts from: a checked plan, somewhere to run, and the counting passes that resolve the plan."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.hashing import keys_of, mix
from coltile.io.arrow import measured
from coltile.limits import MAX_CLASSES, check_limit
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import FAN_IN, Executor, MergingSink, Resources, Schedule, Sink
from coltile.plan.sizing import size_counting, size_streaming
from coltile.plan.sources import SideInput
from coltile.plan.sources.counted import Count, RowCounts
from coltile.plan.sources.memory import FrameSizes
from coltile.plan.splits import HASHING
from coltile.plan.splits.group_folds import MAX_CELLS, Cells, GroupFolds, assign_groups, check_strata
from coltile.types.lineage import shown_name

T = TypeVar("T")

_CELL_BYTES = 3 * WORD_BYTES


class Runner:
    """Lives for one job. The plan's origins have just been found fresh."""

    def __init__(self, plan: Plan, names: Sequence[str], executor: Executor) -> None:
        self.unresolved = plan
        self.names = names
        self.executor = executor
        self._resolved: Plan | None = None

    @property
    def resources(self) -> Resources:
        return self.executor.resources

    @property
    def plan(self) -> Plan:
        """The plan with its side inputs, which may take passes over the data."""
        # Not a cached_property, whose one lock in Python 3.11 would make all jobs take turns.
        if self._resolved is None:
            self._resolved = self.unresolved.resolve(self.supply)
        return self._resolved

    def supply(self, side_input: SideInput[T]) -> T:
        return _supply(self.executor, side_input)

    def merged(self, sink: MergingSink) -> list[Any]:
        """Stream the columns through a sink. Returns its result for each block."""
        schedule = size_streaming(self.plan, self.names, sink, self.resources)
        return [result for (result,) in self.executor.feed(sink, schedule.by_block())]

    def count(self) -> int:
        if (plan := self.plan).rows is not None:
            return plan.rows
        return sum(span.rows for span in self.supply(RowCounts(plan, None, plan.counts)))

    def count_each(self, schedule: Schedule) -> list[int]:
        """The rows that come out of each span of another job's schedule."""
        if self.plan.exact:
            return [len(span) for span in schedule.spans]
        counting = replace(schedule, blocks=(self.plan.narrow(()),))
        return [span.rows for span in self.executor.feed(CountRows(None), counting.by_block())[0]]


def _supply(executor: Executor, side_input: SideInput[T]) -> T:
    """Make it or recall it. The plan's origins are fresh, so what is remembered still holds."""
    memo = side_input.memo
    value: T = memo.value
    if value is None:
        memo.value = value = _make(executor, side_input)
    return value


def _make(executor: Executor, side_input: SideInput[Any]) -> Any:
    match side_input:
        case FrameSizes(handles, names):
            return executor.apply("count", partial(measured, names), handles)
        case RowCounts(plan, by):
            sink = CountRows(by)
            return executor.feed(sink, size_counting(plan, sink, executor.resources).by_block())[0]
        case GroupFolds(plan, salt, key, by, folds):
            (cells,) = Runner(plan, (), executor).merged(CountGroups(salt, key, by))
            if by is not None:
                check_strata(shown_name(by), np.bincount(np.unique_inverse(cells.classes)[1], cells.rows))
            return assign_groups(cells, folds)
    raise NotImplementedError(f"no pass makes {type(side_input).__name__}")


@dataclass(frozen=True)
class CountRows(Sink):
    name = "count"
    by: str | None

    @property
    def reads(self) -> Collection[str]:
        return () if self.by is None else (self.by,)

    def cost(self, block: Plan) -> Cost:
        if self.by is None:
            return Cost()
        keys = scratch("keys, on their way from floats to words", 4 * WORD_BYTES)
        return Cost.of(keys, Buffer("scratch", "keys, as they come and sorted", "host", row_bytes=2 * WORD_BYTES))

    def consume(self, partition: Partition) -> Count:
        rows, keys, class_rows = 0, np.empty(0, np.uint64), np.empty(0, np.int64)
        for batch in partition.scan():
            rows += batch.rows
            if self.by is not None:
                found = np.unique(batch.backend.download(keys_of(batch.column(self.by))), return_counts=True)
                keys, positions = np.unique(np.concatenate([keys, found[0]]), return_inverse=True)
                class_rows = np.bincount(positions, np.concatenate([class_rows, found[1]])).astype(np.int64)
                check_limit(f"classes of column {shown_name(self.by)!r}", len(keys), MAX_CLASSES)
        return Count(partition.span, rows, keys, class_rows)


class CountCells(MergingSink):
    """Counts the rows of each group and class."""

    name = "count"

    @abstractmethod
    def cells_of(self, batch: Batch) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Each row's group and class, on the host."""

    def cost(self, block: Plan) -> Cost:
        # A cell is held as it came, joined, sorted and summed.
        cell_bytes = 4 * _CELL_BYTES
        rows = int(block.source.length * block.growth)
        return Cost.of(
            *HASHING,
            Buffer("scratch", "each row's group and class", "host", row_bytes=cell_bytes),
            Buffer("scratch", "two lists of groups as they merge", "host", min(2 * MAX_CELLS, rows) * cell_bytes),
            Buffer("output", "the lists that a merge takes", "host", min(FAN_IN * MAX_CELLS, rows) * _CELL_BYTES),
        )

    def consume(self, partition: Partition) -> Cells:
        nothing = np.empty(0, np.uint64)
        cells = Cells(nothing, nothing, np.empty(0, np.int64))
        for batch in partition.scan():
            cells = Cells.merged([cells, Cells(*self.cells_of(batch), np.ones(batch.rows, np.int64))])
            del batch
        return cells

    def merge(self, results: Sequence[Cells]) -> Cells:
        return reduce(lambda first, second: Cells.merged([first, second]), results)


@dataclass(frozen=True)
class CountGroups(CountCells):
    salt: int
    key: str
    by: str | None

    @property
    def reads(self) -> Collection[str]:
        return (self.key,) if self.by is None else (self.key, self.by)

    def cells_of(self, batch: Batch) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        download = batch.backend.download
        groups = download(mix(keys_of(batch.column(self.key)), self.salt))
        return groups, np.zeros_like(groups) if self.by is None else download(keys_of(batch.column(self.by)))
