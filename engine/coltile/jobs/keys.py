"""Find the columns that only tell rows apart. As features they would leak the order of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.column import Column
from coltile.columns.hashing import keys_of, mix
from coltile.expr.elementwise import nan_as_null
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import FAN_IN, MergingSink
from coltile.plan.splits import choosing
from coltile.types.dtypes import NUMBERS, STRINGS, kind_of

LEAST_ROWS = 1000
_NEARLY_ALL = 0.95
_LAGS = (1, 250)
"""Each value is compared with those so many rows before. Ids from several writers are in order only from afar."""
_KEPT_HASHES = 1 << 14
_HASHING_BYTES = 96


def find_keys(runner: Runner) -> list[str]:
    """Those of a job's columns that are text which never repeats, or whole numbers that count the rows.

    Nearly all such numbers are distinct, and rise with the rows or fall. The first rows rule out most columns.
    """
    plan = runner.plan
    names = [name for name in runner.names if kind_of(plan.schema.types[name]) in (*NUMBERS, *STRINGS)]
    for rows in (choosing.take_slice(plan, 0, LEAST_ROWS, 1), plan):
        blocks = Runner(rows, names, runner.executor).merged(_Keys()) if names else []
        found = {name: seen for block in blocks for name, seen in block.items()}
        names = [name for name, seen in found.items() if seen.is_key(kind_of(plan.schema.types[name]) in STRINGS)]
    return [name for name in names if found[name].rows >= LEAST_ROWS]


class _Seen(NamedTuple):
    """Of the values in a run of rows, nulls aside."""

    rows: int
    hashes: NDArray[np.uint64]
    """The least ones, each as often as it came, which are a sample of the distinct values."""
    repeats: bool
    is_whole: bool
    first: NDArray[Any]
    last: NDArray[Any]
    """As many values from each end as the longest lag needs."""
    steps: NDArray[np.int64]
    """For each lag, how many values are above the earlier one, and how many below."""

    @classmethod
    def of(cls, column: Column) -> "_Seen":
        column, download = nan_as_null(decoded(column)), column.backend.download
        present = slice(None) if column.valid is None else download(column.valid)
        values = download(column.values)[present]
        hashes, repeats = _least(mix(download(keys_of(column))[present], 0))
        is_whole = values.dtype.kind != "f" or bool((values == np.floor(values)).all())
        first, last = values[: _LAGS[-1]].copy(), values[-_LAGS[-1] :].copy()
        return cls(len(values), hashes, repeats, is_whole, first, last, _steps(values))

    def then(self, later: "_Seen") -> "_Seen":
        hashes, repeats = _least(np.concatenate([self.hashes, later.hashes]))
        across = _steps(np.concatenate([self.last, later.first])) - _steps(self.last) - _steps(later.first)
        return _Seen(
            self.rows + later.rows,
            hashes,
            repeats or self.repeats or later.repeats,
            self.is_whole and later.is_whole,
            np.concatenate([self.first, later.first])[: _LAGS[-1]],
            np.concatenate([self.last, later.last])[-_LAGS[-1] :],
            self.steps + across + later.steps,
        )

    def is_key(self, is_text: bool) -> bool:
        if is_text:
            return not self.repeats
        # The hour of the day rises nearly always too.
        is_distinct = len(np.unique(self.hashes)) >= _NEARLY_ALL * len(self.hashes)
        is_steady = (self.steps.max(axis=1) >= _NEARLY_ALL * (self.rows - np.array(_LAGS))).any()
        return self.is_whole and is_distinct and bool(is_steady)


def _least(hashes: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], bool]:
    """Those to keep, and whether any of all repeats."""
    hashes = np.sort(hashes)
    return hashes[:_KEPT_HASHES].copy(), bool((hashes[1:] == hashes[:-1]).any())


def _steps(values: NDArray[Any]) -> NDArray[np.int64]:
    pairs = ((values[:-lag], values[lag:]) for lag in _LAGS)
    return np.array([[(later > earlier).sum(), (later < earlier).sum()] for earlier, later in pairs])


@dataclass(frozen=True)
class _Keys(MergingSink):
    name = "find-keys"

    def cost(self, block: Plan) -> Cost:
        kept_bytes = WORD_BYTES * min(_KEPT_HASHES, block.source.length) * (len(block.schema.types) + 2)
        return Cost.of(
            scratch("one column's values and their hashes", _HASHING_BYTES + block.cost().text_row_bytes),
            Buffer("output", "the hashes that a merge takes in", "host", FAN_IN * kept_bytes),
        )

    def consume(self, partition: Partition) -> dict[str, _Seen]:
        seen: dict[str, _Seen] = {}
        for batch in partition.scan():
            seen = self.merge([seen, {name: _Seen.of(batch.column(name)) for name in partition.schema.names}])
            del batch
        return seen

    def merge(self, results: Sequence[dict[str, _Seen]]) -> dict[str, _Seen]:
        merged = dict(results[0])
        for name, later in (pair for result in results[1:] for pair in result.items()):
            merged[name] = merged[name].then(later) if name in merged else later
        return merged
