"""What every job starts from: a checked plan, the columns that it needs, and somewhere to run."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from coltile.jobs.executor import Executor
from coltile.jobs.side_inputs import supply
from coltile.plan.plan import Plan
from coltile.plan.schedule import Resources
from coltile.plan.side_inputs import SideInput
from coltile.plan.sink import MergingSink
from coltile.plan.sizing import size_streaming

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
            self._resolved = self.unresolved.resolve(partial(supply, self.executor))
        return self._resolved

    def supply(self, side_input: SideInput[T]) -> T:
        return supply(self.executor, side_input)

    def merged(self, sink: MergingSink) -> list[Any]:
        """Stream the columns through a sink. Returns its result for each block."""
        schedule = size_streaming(self.plan, self.names, sink, self.resources)
        return [result for (result,) in self.executor.feed(sink, schedule.by_block())]
