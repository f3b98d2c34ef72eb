"""Find the columns that only tell rows apart. As features they would leak the order of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.columns.hashing import keys_of
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sink import FAN_IN, MergingSink
from coltile.plan.splits import choosing
from coltile.types.dtypes import LABELS, kind_of, label_type

LEAST_ROWS = 1000
_KEPT_HASHES = 1 << 14
_HASHED_LABEL_BYTES = 96


def find_keys(runner: Runner) -> list[str]:
    """Those of a job's columns that are text which never repeats, or integers that rise with every row.

    The first rows rule out most columns. Between batches, only the texts with the least hashes are compared.
    """
    plan, types = runner.plan, runner.plan.schema.types
    integers = (name for name in runner.names if kind_of(types[name]) == "int" and label_type(types[name]) is None)
    names = [*integers, *(name for name in runner.names if kind_of(types[name]) in LABELS)]
    for rows in (choosing.take_slice(plan, 0, LEAST_ROWS, 1), plan):
        blocks = Runner(rows, names, runner.executor).merged(_Keys()) if names else []
        found = {name: seen for block in blocks for name, seen in block.items() if seen is not None}
        names = [name for name in runner.names if name in found]
    return [name for name in names if found[name].rows >= LEAST_ROWS]


class _Seen(NamedTuple):
    """Of a run of rows that may be keys."""

    rows: int
    marks: NDArray[Any]
    """The first and the last integer, or the least hashes of the texts."""
    is_text: bool

    @classmethod
    def of(cls, column: Column) -> "_Seen | None":
        download = column.backend.download
        if column.labels is None:
            values = download(column.values)
            rises = not column.null_count and (values[1:] > values[:-1]).all()
            return cls(len(values), values[[0, -1]], False) if rises else None
        hashes = download(keys_of(column))
        hashes = hashes if column.valid is None else hashes[download(column.valid)]
        return _distinct(len(hashes), hashes)

    def then(self, later: "_Seen") -> "_Seen | None":
        rows, marks = self.rows + later.rows, np.concatenate([self.marks, later.marks])
        if self.is_text:
            return _distinct(rows, marks)
        return _Seen(rows, marks[[0, -1]], False) if marks[1] < marks[2] else None


def _distinct(rows: int, hashes: NDArray[np.uint64]) -> _Seen | None:
    hashes = np.sort(hashes)
    return None if (hashes[1:] == hashes[:-1]).any() else _Seen(rows, hashes[:_KEPT_HASHES].copy(), True)


@dataclass(frozen=True)
class _Keys(MergingSink):
    name = "find-keys"

    def cost(self, block: Plan) -> Cost:
        texts = sum(kind_of(type) in LABELS for type in block.schema.types.values())
        kept_bytes = WORD_BYTES * min(_KEPT_HASHES, block.source.length) * (texts + 2)
        return Cost.of(
            scratch("one column's texts and their hashes", _HASHED_LABEL_BYTES + block.cost().label_row_bytes),
            Buffer("output", "the hashes that a merge takes in", "host", FAN_IN * kept_bytes),
        )

    def consume(self, partition: Partition) -> dict[str, _Seen | None]:
        seen: dict[str, _Seen | None] = {}
        for batch in filter(lambda batch: batch.rows, partition.scan()):
            seen = self.merge([seen, {name: _Seen.of(batch.column(name)) for name in partition.schema.names}])
            del batch
        return seen

    def merge(self, results: Sequence[dict[str, _Seen | None]]) -> dict[str, _Seen | None]:
        merged = dict(results[0])
        for name, later in (pair for result in results[1:] for pair in result.items()):
            earlier = merged.get(name)
            merged[name] = later if name not in merged else earlier and later and earlier.then(later)
        return merged
