"""What every job starts from: a checked plan, the columns that it needs, and somewhere to run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from coltile.io.arrow import measured
from coltile.jobs.count import CountGroups, CountRows
from coltile.plan.plan import Plan
from coltile.plan.schedule import Executor, Resources, Schedule
from coltile.plan.sink import MergingSink
from coltile.plan.sizing import size_counting, size_streaming
from coltile.plan.sources.counted import RowCounts
from coltile.plan.sources.memory import FrameSizes
from coltile.plan.sources.source import SideInput
from coltile.plan.splits.group_folds import GroupFolds, assign_groups, check_strata
from coltile.types.lineage import shown_name

T = TypeVar("T")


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
