"""Make sure that new rows fit a store: an update's are in its order, and no value changes with its type.

Columns of different types are compared by value, on the host.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.arrow import column_from_arrow, decoded, host_values, positions_of, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.hashing import keys_of, mix
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError, DataError, Message, Remedy, argument
from coltile.expr import Term, bind, col
from coltile.io.store.manifest import Manifest
from coltile.jobs.hold import Hold
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost
from coltile.plan.plan import Plan, ancestry_of
from coltile.plan.sources import ROW, ROW_BITS
from coltile.plan.sources.store import StoreSource
from coltile.plan.values import unbinned
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, common_type, kind_of, time_unit, value_type
from coltile.types.scalars import texts
from coltile.types.schema import Schema, as_names
from coltile.types.text import printable
from tileplan import ceil_div

_HASHING_BYTES = 12 * WORD_BYTES


@dataclass(frozen=True)
class MatchedKey:
    """A column whose values must agree row by row."""

    name: str
    ours: Term
    theirs: Term
    stored: StoreSource

    @classmethod
    def of(cls, name: str, given: Schema, stored: StoreSource) -> Self:
        for side, schema in (("the store", stored.schema), ("the new data", given)):
            if name not in schema.types:
                raise ColumnNotFoundError(Message(argument("match"), f" names {name!r}, which {side} lacks"))
        ours, theirs = bind(col(name), given), bind(col(name), stored.schema)
        if common_type(theirs.type, ours.type) is None:
            raise ColumnTypeError(
                f"cannot match column {name!r}: it is {theirs.type} in the store and {ours.type} here"
            )
        return cls(name, ours, theirs, stored.narrow([name]))

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.ours.reads)

    def cost(self) -> Cost:
        stored = self.stored.cost()
        compared_bytes = 2 * self.stored.part_rows * (2 * WORD_BYTES + stored.text_row_bytes)
        return stored + Cost.of(Buffer("scratch", "both keys in one type", "host", compared_bytes))

    def __call__(self, part: Batch, number: int) -> None:
        ours, theirs = self.ours.compute(part), self.theirs.compute(self.stored.part(number, part.backend))
        if (row := first_difference(ours, theirs)) is not None:
            raise ArgumentError(
                f"cannot update {self.stored.location}: in row {self.stored.starts[number] + row:,}, column "
                f"{self.name!r} has {shown(theirs, row)} there and {shown(ours, row)} here, "
                "but an update needs the same rows in the same order"
            )


@dataclass(frozen=True)
class RowNumbers:
    """Rows of the store itself, which may have changed places."""

    stored: StoreSource
    reads = (ROW,)

    def cost(self) -> Cost:
        return Cost.of(Buffer("scratch", "row numbers", "host", 4 * WORD_BYTES * self.stored.part_rows))

    def __call__(self, part: Batch, number: int) -> None:
        first = self.stored.starts[number]
        numbers = part.backend.download(part.column(ROW).values) % (1 << ROW_BITS)
        if len(moved := np.flatnonzero(numbers != np.arange(first, first + part.rows))):
            raise ArgumentError(
                f"cannot update {self.stored.location}: its row {numbers[moved[0]]:,} would go to row "
                f"{first + moved[0]:,}, as after a concat of folds, but an update needs the same rows in the same "
                "order: join() the new columns to the opened store by a key"
            )


Check = MatchedKey | RowNumbers


def order_checks(
    runner: Runner, stored: StoreSource, manifest: Manifest, match: str | None, trusted: bool
) -> list[Check]:
    """What each part has to pass. Rows from elsewhere are refused, unless they have a key or are `trusted`."""
    plan = runner.unresolved
    is_read = all(isinstance(each, StoreSource) and each.lies_in(manifest) for each in plan.source.origins)
    is_own = is_read or plan.spaces == ancestry_of(stored.fingerprint())
    if match is None and not is_own and not trusted:
        raise _unaligned(stored, "these rows were not read from it, so nothing shows that they are in its order")
    checks: list[Check] = []
    if match is not None:
        checks.append(MatchedKey.of(as_names([match])[0], plan.schema, stored))
        keys = Runner(unbinned(Plan(stored, stored.schema), [match]), [match], runner.executor)
        if not is_own and not trusted and _has_repeats(keys):
            raise _unaligned(stored, f"values of {match!r} repeat, so rows that share one may have changed places")
    return [*checks, RowNumbers(stored.narrow([]))] if is_own and plan.renumbered and not trusted else checks


def _has_repeats(runner: Runner) -> bool:
    """Whether two rows of a job's one column are equal or null. Hashes wait in files that each fit the budget."""
    buckets = max(ceil_div(2 * WORD_BYTES * runner.plan.source.length, runner.resources.budget), 1)
    starts = np.arange(1, buckets, dtype=np.uint64) * np.uint64((2**64 - 1) // buckets)
    sink = Hold(
        "hash-keys", _sorted_hashes, _HASHING_BYTES + runner.plan.narrow(runner.names).cost().text_row_bytes
    )
    with TemporaryDirectory(prefix="coltile-") as folder:
        for hashes in runner.executor.stream(sink, sink.schedule(runner).partitions()):
            for number, bucket in enumerate(np.split(hashes, np.searchsorted(hashes, starts))):
                with Path(folder, str(number)).open("ab") as file:
                    file.write(bucket.data)
        return any(map(_repeats_in, Path(folder).iterdir()))


def _sorted_hashes(batch: Batch) -> NDArray[np.uint64]:
    (name,) = batch.entries
    return np.sort(mix(batch.backend.download(keys_of(batch.column(name))), 0))


def _repeats_in(path: Path) -> bool:
    hashes = np.fromfile(path, np.uint64)
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def _unaligned(stored: StoreSource, problem: str) -> ArgumentError:
    remedies = (
        "Name a column of both that never repeats in ",
        Remedy("match"),
        ", or vouch for the order with ",
        Remedy("by_position", True),
    )
    return ArgumentError(Message(f"cannot update {stored.location}: {problem}. ", *remedies))


def first_difference(first: Column, second: Column) -> int | None:
    """The first row in which columns with a `common_type` differ. Nulls and NaN all equal each other."""
    cpu = backend_for("cpu")
    first, second = decoded(first.to_backend(cpu)), decoded(second.to_backend(cpu))
    missing = _missing(first), _missing(second)
    same = missing[0] & missing[1]
    if not missing[0].all() and not missing[1].all():
        same |= ~missing[0] & ~missing[1] & _equal(first, second)
    return None if same.all() else int(same.argmin())


def converted(name: str, column: Column, type: pa.DataType) -> Column:
    """A column of numbers or times in a type that has a `common_type` with its own. NaN is null as an integer."""
    cpu = backend_for("cpu")
    host = decoded(column.to_backend(cpu))
    if kind_of(type) == "int":
        host = replace(host, valid=~_missing(host))
    array = to_arrow(host).cast(value_type(type), safe=False)
    if (row := first_difference(host, column_from_arrow(array, array.type, cpu))) is not None:
        raise DataError(
            f"column {name!r} has the value {shown(host, row)}, which its type in the store, {type}, cannot hold: "
            "round it, or give the store's column a type that can, with an update"
        )
    return column_from_arrow(
        array.dictionary_encode() if pa.types.is_dictionary(type) else array, type, column.backend
    )


def shown(column: Column, row: int) -> str:
    """One value, for a message."""
    (text,) = texts(to_arrow(column.with_arrays([array[row : row + 1] for array in column.arrays()])))
    return "null" if text is None else printable(repr(text) if kind_of(column.type) == "text" else text)


def _missing(column: Column) -> NDArray[np.bool_]:
    is_nan: NDArray[np.bool_] = column.values != column.values
    return is_nan if column.valid is None else is_nan | ~column.valid


def _equal(first: Column, second: Column) -> NDArray[np.bool_]:
    """Arbitrary where either is missing."""
    if first.labels is not None and second.labels is not None:
        ours = first.labels.view(pa.large_binary()).take(positions_of(first))
        return host_values(pc.equal(ours, second.labels.view(pa.large_binary()).take(positions_of(second))))
    if kind_of(first.type) in TEMPORAL:
        coarse, fine = sorted((first, second), key=lambda column: TICKS_PER_SECOND[time_unit(column.type)])
        ratio = round(TICKS_PER_SECOND[time_unit(fine.type)] / TICKS_PER_SECOND[time_unit(coarse.type)])
        whole, rest = np.divmod(fine.values.astype(np.int64), ratio)
        return np.asarray((whole == coarse.values) & (rest == 0))
    # NumPy compares a 64-bit integer with a float as a float64, which only the way back shows to be inexact.
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = first.values, second.values
        return np.asarray((a == b) & (a.astype(b.dtype) == b) & (b.astype(a.dtype) == a))
