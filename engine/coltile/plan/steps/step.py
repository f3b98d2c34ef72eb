"""What every step can do, and the steps that keep some columns or rows.

A step turns a stream of batches into another, and looks at one row at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import both_valid
from coltile.devices import Array
from coltile.expr import Term
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.sources.source import Context, Supply


class Step(ABC):
    changes_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def reads(self) -> Collection[str]: ...

    @property
    def writes(self) -> Collection[str]:
        return ()

    @property
    def growth(self) -> float:
        """An upper estimate of the rows that come out for each that goes in."""
        return 1

    @property
    def pending(self) -> bool:
        """Whether `resolve` has a pass over the data to make."""
        return False

    def resolve(self, supply: Supply) -> Self:
        """This step with the side inputs that it asks `supply` for."""
        return self

    def narrow(self, live: Collection[str]) -> Self | None:
        """This step when only the `live` columns are used after it, or None if it is then of no use."""
        return self if not self.writes or any(name in live for name in self.writes) else None

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        """Steps use `map` where they can: a generator would hold one batch while the next is made."""


@dataclass(frozen=True)
class Keep(Step):
    """Lets go of the columns that nothing later needs."""

    names: tuple[str, ...]

    @property
    def reads(self) -> Collection[str]:
        return self.names

    def cost(self) -> Cost:
        return Cost()

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: batch.only(self.names), batches)


class Subset(Step):
    """A step that keeps the rows of a mask."""

    changes_rows = True

    @abstractmethod
    def mask(self, batch: Batch) -> Array: ...

    @abstractmethod
    def mask_buffers(self) -> Iterable[Buffer]:
        """What making the mask takes."""

    def cost(self) -> Cost:
        kept = scratch("a mask, and the numbers of the rows that it keeps", 2 + WORD_BYTES)
        return Cost.of(*self.mask_buffers(), kept, copies=1)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return filter(lambda batch: batch.rows, map(lambda batch: batch.where(self.mask(batch)), batches))


@dataclass(frozen=True)
class Filter(Subset):
    predicate: Term

    @property
    def reads(self) -> Collection[str]:
        return self.predicate.reads

    def mask_buffers(self) -> Iterable[Buffer]:
        return [scratch("a predicate's temporaries", self.predicate.scratch_bytes)]

    def mask(self, batch: Batch) -> Array:
        column = decoded(self.predicate.compute(batch))
        return both_valid([column.values, column.valid])
