"""The sinks that count rows: in each span, in each class, and in each group."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.hashing import keys_of, mix
from coltile.limits import MAX_CLASSES, check_limit
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sink import FAN_IN, MergingSink, Sink
from coltile.plan.sources.counted import Count
from coltile.plan.splits.draws import HASHING
from coltile.plan.splits.group_folds import MAX_CELLS, Cells
from coltile.types.lineage import shown_name

_CELL_BYTES = 3 * WORD_BYTES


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
