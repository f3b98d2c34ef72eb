"""What a job does with each partition, as far as sizing and scheduling need to know."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

from coltile.errors import Remedy
from coltile.plan.cost import Cost
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan

FAN_IN = 8
"""How many results one task merges."""


class Sink(ABC):
    returns_rows: ClassVar[bool] = True
    """Whether a task's result is large, so that its memory must go back to the system once Dask spills it."""
    advice: ClassVar[Remedy | None] = None
    """How to make its own cost smaller."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Names the tasks on the dashboard."""

    def __dask_tokenize__(self) -> str:
        """A job's keys tell it apart. Dask would hash every field, down to a user's function or a card's arrays."""
        return self.name

    @property
    def reads(self) -> Collection[str]:
        """The columns that it needs beside those of each block."""
        return ()

    def least_blocks(self, columns: int) -> int:
        """How many blocks to make even when all columns would fit in one."""
        return 1

    def leaner(self) -> Self | None:
        """The same sink with less output at a time, for a job whose reading or computing needs the memory more."""
        return None

    def task_length(self, block: Plan) -> int:
        """How many times the usual rows a task is to read, where each has a large result or much to set up."""
        return 1

    def cost(self, block: Plan) -> Cost:
        return Cost()

    @abstractmethod
    def consume(self, partition: Partition) -> Any:
        """Runs in a task, with the partition's device current."""


class MergingSink(Sink):
    """A sink whose results are merged in a tree, on the workers."""

    returns_rows = False

    @abstractmethod
    def merge(self, results: Sequence[Any]) -> Any:
        """Leaves the results as they are, as Dask may retry."""

    def finish(self, result: Any) -> Any:
        return result
