"""Cut rows into growing ranges of time to train on, each followed by one to test on."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.fitting.edges import even_starts
from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import both_valid
from coltile.errors import ArgumentError, ColumnTypeError, warn
from coltile.expr import Term, bind, col, elementwise
from coltile.jobs.runner import CountCells, Runner
from coltile.plan.plan import Plan
from coltile.plan.steps import Filter
from coltile.types.dtypes import NUMBERS, TEMPORAL, kind_of, storage_dtype, value_type
from coltile.types.scalars import Exact, ceiling, exact, exact_literal
from coltile.types.text import plural

_SIGN = np.uint64(1 << 63)


def time_folds(runner: Runner, k: int, by: str, gap: Any) -> list[tuple[Plan, Plan]]:
    plan = runner.unresolved
    time = _time(plan, by, gap)
    length = Fraction(0) if gap is None else _length(gap, time.type)
    (cells,) = Runner(plan, (), runner.executor).merged(_CountTimes(time))
    timed = cells.classes == 1
    if untimed_rows := int(cells.rows[~timed].sum()):
        warn(f"{plural(untimed_rows, 'row')} without a value of {by!r} will be in no fold")
    if (times := int(timed.sum())) <= k:
        raise ArgumentError(f"{k:,} folds need {k + 1:,} different values of {by!r}, and there are {times:,}")
    ends = np.concatenate([[0], np.cumsum(cells.rows[timed])])
    keys = cells.groups[timed][[0, *even_starts(ends, 0, times, k + 1)]] << np.uint64(cells.dropped_bits)
    first, *starts = _least_values(keys, time.type)
    pairs = []
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        train_stop = ceiling(exact(start, time.type) - length, time.type)
        if train_stop <= first:
            raise ArgumentError(f"a gap of {gap} leaves the first fold nothing to train on: shorten it")
        test = _where(plan, time, "greater_equal", start)
        pairs.append(
            (_where(plan, time, "less", train_stop), test if stop is None else _where(test, time, "less", stop))
        )
    return pairs


def _time(plan: Plan, by: str, gap: Any) -> Term:
    feature = plan.schema.bins.get(by)
    needs_values = plan.schema.has_raw(by) and not plan.schema.lineage_of(by).covered
    if feature is not None and not (feature.categorical or feature.zero_as_missing or needs_values) and gap is None:
        # Codes are in the order of the times, and keep equal ones together.
        codes = bind(col(by).codes(), plan.schema)
        return Term(pa.int64(), elementwise.uncoded, (codes,), (np.arange(feature.num_codes - 1), pa.int64()))
    term = bind(col(by), plan.schema)
    if kind_of(term.type) not in (*NUMBERS, *TEMPORAL):
        raise ColumnTypeError(f"time_folds() needs times or numbers, but column {by!r} is {term.type}: cast() it")
    return Term(value_type(term.type), decoded, (term,))


def _length(gap: Any, type: pa.DataType) -> Exact:
    is_temporal = kind_of(type) in TEMPORAL
    try:
        length = exact_literal(gap, pa.duration("s") if is_temporal else pa.float64())
    except ColumnTypeError:
        raise ColumnTypeError(f"gap must be {'a timedelta' if is_temporal else 'a number'}, not {gap!r}") from None
    if not length >= 0:
        raise ArgumentError(f"gap cannot be {gap}")
    return length


def _where(plan: Plan, time: Term, ufunc: str, stored: Any) -> Plan:
    return plan.then(Filter(Term(pa.bool_(), elementwise.compare_to, (time,), (ufunc, stored))))


@dataclass(frozen=True)
class _CountTimes(CountCells):
    """A group is a time, as a word that sorts as it does. The class is 0 for rows without one, and else 1."""

    time: Term

    @property
    def reads(self) -> dict[str, None]:
        return self.time.reads

    def cells_of(self, batch: Batch) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        column = self.time.compute(batch)
        timed = batch.backend.download(both_valid([column.values == column.values, column.valid]))
        return _sortable(batch.backend.download(column.values)) * timed, timed.astype(np.uint64)


def _sortable(values: NDArray[Any]) -> NDArray[np.uint64]:
    if values.dtype.kind == "u":
        return values.astype(np.uint64)
    if values.dtype.kind == "i":
        return values.astype(np.int64).view(np.uint64) ^ _SIGN
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits ^ _SIGN)


def _least_values(keys: NDArray[np.uint64], type: pa.DataType) -> list[Any]:
    """For each word, the least stored value whose `_sortable` form reaches it."""
    kind = storage_dtype(type).kind
    if kind != "f":
        values = (keys if kind == "u" else (keys ^ _SIGN).view(np.int64)).tolist()
    else:
        floats = np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
        # Dropped bits can leave the word of minus infinity among those of NaN.
        values = np.where(floats == floats, floats, -np.inf).tolist()
    return [ceiling(exact(value, type), type) for value in values]
