"""The steps that keep some rows and drop the others."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import both_valid
from coltile.devices import Array
from coltile.expr import Term
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.step import Step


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
