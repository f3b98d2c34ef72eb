"""What a job does with each partition, what it has to run on, and how it goes through its rows and columns."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

from coltile.devices.cuda.memory import SENDERS, ring_bytes_of
from coltile.errors import Remedy
from coltile.plan.allocator import Allowance
from coltile.plan.cost import Cost
from coltile.plan.partition import Block, Partition, Work
from coltile.plan.plan import Plan
from coltile.plan.sources import Feeding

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


@dataclass(frozen=True)
class Resources:
    device: str
    budget: int
    threads: int
    partition_rows: int | None
    on_workers: bool = False
    """Whether tasks run in other processes, whose memory their results then take up."""
    reading_threads: int | None = None
    """For each task on a GPU, if the user has set them."""
    cores: int = 1
    """Those that the `threads` have between them."""
    training_bytes: int | None = None
    """The `memory` of a training, if the budget is the share of that in which a task reads the rows."""

    @property
    def given_memory(self) -> Remedy:
        """The setting from which the budget came."""
        size = self.training_bytes or self.budget
        return Remedy("memory", f"{size:,}", wording=f"memory={size:,}")

    @property
    def memory_scale(self) -> float:
        """How many times the budget that setting is."""
        return (self.training_bytes or self.budget) / self.budget

    def memory_for(self, budget: int) -> Remedy:
        """The setting that would give a task this budget."""
        return Remedy("memory", f"{math.ceil(budget * self.memory_scale / 2**20)}MiB")

    @property
    def slack_bytes(self) -> int:
        """The part of the budget that is set aside for memory that an allocator has not returned yet."""
        return self.budget // 8

    @property
    def reads_ahead(self) -> bool:
        """Whether tasks read files on further threads, to feed a GPU."""
        return self.device != "cpu" and self.reading_threads != 0

    @property
    def ahead_bytes(self) -> int:
        """The part that is set aside for reading ahead, from a remote file system or for a GPU."""
        return self.budget // (4 if self.reads_ahead else 8)

    @property
    def pinned_bytes(self) -> int:
        """What a task's uploads to a GPU go through."""
        return (1 + SENDERS if self.reads_ahead else 1) * ring_bytes_of(self.budget)

    @property
    def feeding(self) -> Feeding:
        share = max(self.cores // self.threads, 1)
        return Feeding(share if self.reading_threads is None else self.reading_threads, ring_bytes_of(self.budget))


@dataclass(frozen=True)
class Schedule:
    blocks: tuple[Plan, ...]
    """The plan narrowed to each run of its columns. All blocks give the same rows."""
    spans: tuple[range, ...]
    batch_rows: int
    kept_rows: int
    """The most rows that fit beside a batch, for a task that keeps or reorders them."""
    cost: Cost
    """That of the dearest block."""
    resources: Resources
    sink: Sink
    """The one that it was sized for, which may be a `leaner` one."""
    held_rows: tuple[int, int]
    """At the peak: the rows of a batch with its halo, and those that are kept."""
    _name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def peak_bytes(self) -> int:
        return sum(buffer.size(*self.held_rows) for buffer in self.cost.buffers)

    def partitions(self, spans: Sequence[range] | None = None) -> list[Partition]:
        """For each span, a partition of all blocks."""
        return self._cut(self.blocks, self.spans if spans is None else spans)

    def by_block(self) -> list[list[Partition]]:
        """For each block, a partition for each span."""
        return [self._cut([block], self.spans) for block in self.blocks]

    def _cut(self, plans: Sequence[Plan], spans: Sequence[range]) -> list[Partition]:
        decoding_bytes = sum(buffer.fixed_bytes for buffer in self.cost.buffers if buffer.share == "decoding")
        allowance = Allowance(self._name, self.peak_bytes, self.resources.slack_bytes, decoding_bytes)
        blocks = tuple(Block(plan.schema, plan.steps) for plan in plans)
        resources = self.resources
        work = Work(
            blocks,
            resources.device,
            self.batch_rows,
            self.kept_rows,
            allowance,
            resources.ahead_bytes,
            resources.feeding,
        )
        sources = [plan.source for plan in plans]
        return [work.cut(sources, span) for span in spans]


class Executor(Protocol):
    resources: Resources

    def feed(self, sink: Sink, groups: Sequence[Sequence[Partition]]) -> list[list[Any]]:
        """For each group, what the sink makes of each partition, or the one result of a `MergingSink`."""

    def keep(
        self, sink: Sink, partitions: Sequence[Partition], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        """Handles of the results, which stay where they were made, and what `measure` says of each."""

    def stream(self, sink: Sink, partitions: Sequence[Partition]) -> Iterator[Any]:
        """The results in order, computed at most a little ahead of the consumer."""

    def apply(self, name: str, function: Callable[[Any], Any], handles: Sequence[Any]) -> list[Any]:
        """A function of the value behind each handle."""
