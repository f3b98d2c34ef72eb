"""Sources: numbered rows that can be read by span. An `Origin` has the data, and the others wrap a plan."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import Backend
from coltile.plan.cost import WORD_BYTES, Cost, live_columns
from coltile.types.bins import FeatureBins

T = TypeVar("T")
ROW = "\0row"
"""A hidden column of source row numbers. Like any other, it exists only where a step needs it."""
COPY_OF = "\0copy of"
"""A hidden column that is equal for the copies of one row, where a store has numbered them apart."""
ROW_BITS = 40
"""Both hold a row number in these low bits, and above them the number of its row space: see `Plan.spaces`."""


@dataclass(eq=False)
class Memo:
    """Where a side input is remembered. The plans that need the same one share this."""

    value: Any = None
    stamps: Any = None
    """Of the origins, when the value was made."""

    def for_data(self, stamps: Sequence[object]) -> "Memo":
        """This one, emptied if the data has changed."""
        if stamps != self.stamps:
            self.value, self.stamps = None, stamps
        return self


class SideInput(ABC, Generic[T]):
    """What a source or step must be told before it can read a span on its own, such as the rows before that span.

    A plan only declares these. A job has them made as it resolves the plan, and they then travel with the plan.
    """

    @property
    @abstractmethod
    def memo(self) -> Memo: ...


class Supply(Protocol):
    """Gives the value of a side input, by running a pass if it is not remembered."""

    def __call__(self, side_input: SideInput[T], /) -> T: ...


class Feeding(NamedTuple):
    """How a task on a GPU reads ahead."""

    threads: int
    """With 0, the task's own thread reads."""
    ring_bytes: int
    """The pinned memory of each thread that uploads."""


@dataclass(frozen=True)
class Context:
    backend: Backend
    batch_rows: int
    kept_rows: int
    """How many rows may be held at once to put them in another order."""
    inputs: Sequence[Any]
    """The results of other tasks that `Source.cut` asked for."""
    pulse: Callable[[], None]
    """Called for each batch. It raises once the job has been cancelled."""
    feeding: Feeding
    ahead_bytes: int = 0
    """What an origin that is `fetched`, or that `reads_files` for a GPU, may hold of bytes not decoded yet."""
    memo: dict[str, Any] = field(default_factory=dict)
    """What origins keep from one span to the next."""


class Source(ABC):
    """Numbered rows that can be read by span. A job resolves one, narrows it, and cuts it for each task."""

    @property
    @abstractmethod
    def rows(self) -> int | None:
        """How many rows there are, or None until `resolve` has counted them."""

    @abstractmethod
    def boundaries(self) -> Sequence[int] | None:
        """The rising positions where reading can begin cheaply, or None if it can anywhere."""

    @abstractmethod
    def narrow(self, names: Collection[str]) -> "Source":
        """A source of just these columns. A column that cannot be read is an error now."""

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def cut(self, span: range, inputs: list[Any]) -> "Source":
        """As little of this source as can scan `span`. Handles of the data that it needs go into `inputs`."""

    @abstractmethod
    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        """The rows in order, at most `context.batch_rows` at a time."""

    @property
    @abstractmethod
    def origins(self) -> tuple["Origin", ...]:
        """The sources at the bottom, which have the data."""

    def resolve(self, supply: Supply) -> "Source":
        """This source with its side inputs, and so with its rows known."""
        return self

    def on_host(self) -> "Source":
        """This source with host copies of the partitions that this process has persisted on a card."""
        return self

    def binning(self, bins: Mapping[str, FeatureBins]) -> tuple["Source", Collection[str]]:
        """A source that gives as codes those of some columns for which that is quicker, and their names."""
        return self, ()

    @property
    def may_change(self) -> bool:
        """Whether two jobs can find other values, as in a Dask frame or in NumPy arrays that are written to."""
        return not all(origin.watched for origin in self.origins)

    def stamps(self) -> list[object]:
        return [origin.stamp() for origin in self.origins]

    @property
    def remote(self) -> bool:
        """Whether chunks are results of other tasks, which Dask must bring whole to a task that reads them."""
        return any(origin.remote for origin in self.origins)

    @property
    def longest_task(self) -> int | None:
        """A limit on the rows of a task, where its chunks would all have to be in memory at once."""
        return min(filter(None, (origin.longest_task for origin in self.origins)), default=None)

    @property
    def length(self) -> int:
        """`rows`, of a source that has been resolved."""
        assert self.rows is not None
        return self.rows


@dataclass(frozen=True, kw_only=True)
class Origin(Source):
    """Data in consecutive chunks, such as files or parts."""

    watched: ClassVar[bool] = True
    """Whether the data cannot change without `check_fresh` noticing."""
    reads_files: ClassVar[bool] = False

    names: tuple[str, ...]
    """The columns that are read, `ROW` aside."""
    chunks: Sequence[Any]
    starts: Sequence[int]
    """The position of each chunk's first row, and of the end of the last. Empty until they are counted."""
    numbered: bool = False
    """Whether `ROW` is to be made from the positions."""

    @abstractmethod
    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        """The rows of a chunk in `span`, which counts from the chunk's first row and lies inside it."""

    def read_each(self, spans: Mapping[int, range], context: Context) -> Iterator[Iterable[Batch]]:
        """`read` for each of some chunks in turn. A remote origin fetches the next ones meanwhile."""
        return (self.read(index, span, context) for index, span in spans.items())

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def fetched(self) -> bool:
        """Whether its bytes come by requests to a remote file system."""
        return False

    def check_fresh(self) -> None:
        """Refuse to answer from data that has changed since it was opened."""

    def stamp(self) -> object:
        """What stays equal while the data does, so that what was counted stays true. A new object if unknown."""
        return None if self.watched else object()

    @property
    def longest_task(self) -> int | None:
        return None

    @property
    def remote(self) -> bool:
        return False

    @property
    def origins(self) -> tuple[Self]:
        return (self,)

    @property
    def text_bytes(self) -> int | None:
        """A bound on the bytes of all distinct strings in its columns, where one is known."""
        return None

    def numbering_cost(self) -> Cost:
        return Cost.of(live_columns("source row numbers", WORD_BYTES)) if self.numbered else Cost()

    @property
    def rows(self) -> int | None:
        return self.starts[-1] if self.starts else None

    def boundaries(self) -> Sequence[int] | None:
        return self.starts

    def narrow(self, names: Collection[str]) -> Self:
        return replace(self, names=tuple(name for name in names if name != ROW), numbered=ROW in names)

    def cut(self, span: range, inputs: list[Any]) -> Self:
        found = overlapping(self.starts, span)
        return replace(
            self, chunks=self.chunks[found.start : found.stop], starts=self.starts[found.start : found.stop + 1]
        )

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        position = span.start
        for batches in self.read_each(spans_within(self.starts, span), context):
            for batch in batches:
                context.pulse()
                position += batch.rows
                if self.numbered:
                    numbers = context.backend.xp.arange(position - batch.rows, position, dtype=np.int64)
                    batch = batch.adding({ROW: Column.of(context.backend, numbers)})
                yield batch
                del batch


def overlapping(starts: Sequence[int], span: range) -> range:
    """Which of the chunks between `starts` lie from the first row of `span` to its last."""
    return range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)) if span else range(0)


def spans_within(starts: Sequence[int], span: range) -> dict[int, range]:
    """For each chunk that a span reaches, the rows that it has there, counted from the chunk's first."""
    spans = {}
    for index in overlapping(starts, span):
        start, stop = starts[index : index + 2]
        spans[index] = range(max(span.start, start) - start, min(span.stop, stop) - start)
    return spans
