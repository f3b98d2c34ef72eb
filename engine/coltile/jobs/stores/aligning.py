"""Make sure that an update's rows are a store's, in its order: by a key, or by their row numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coltile.columns.batch import Batch
from coltile.columns.comparing import first_difference, shown
from coltile.columns.hashing import keys_of
from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError
from coltile.errors.remedies import Message, Remedy, argument
from coltile.expr import Term, bind, col
from coltile.io.store.manifest import Manifest
from coltile.plan.cost import WORD_BYTES, Buffer, Cost
from coltile.plan.plan import Plan, ancestry_of
from coltile.plan.sources.source import ROW, ROW_BITS
from coltile.plan.sources.store import StoreSource
from coltile.types.dtypes import common_type
from coltile.types.schema import Schema, as_names

_LEAST_JUDGED_ROWS = 20
_MOST_TIES = 0.9
"""The share of rows that may have the key of the row before."""


@dataclass(frozen=True)
class MatchedKey:
    """A column whose values must agree row by row."""

    name: str
    ours: Term
    theirs: Term
    stored: StoreSource
    may_repeat: bool
    """Whether something else shows the order of the rows that have one key."""

    @classmethod
    def of(cls, name: str, given: Schema, stored: StoreSource, may_repeat: bool) -> Self:
        for side, schema in (("the store", stored.schema), ("the new data", given)):
            if name not in schema.types:
                raise ColumnNotFoundError(Message(argument("match"), f" names {name!r}, which {side} lacks"))
        ours, theirs = bind(col(name), given), bind(col(name), stored.schema)
        if common_type(theirs.type, ours.type) is None:
            raise ColumnTypeError(
                f"cannot match column {name!r}: it is {theirs.type} in the store and {ours.type} here"
            )
        return cls(name, ours, theirs, stored.narrow([name]), may_repeat)

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.ours.reads)

    def cost(self) -> Cost:
        stored = self.stored.cost()
        compared_bytes = 2 * self.stored.part_rows * (2 * WORD_BYTES + stored.label_row_bytes)
        return stored + Cost.of(Buffer("scratch", "both keys in one type", "host", compared_bytes))

    def __call__(self, part: Batch, number: int) -> None:
        ours, theirs = self.ours.compute(part), self.theirs.compute(self.stored.part(number, part.backend))
        if (row := first_difference(ours, theirs)) is not None:
            raise ArgumentError(
                f"cannot update {self.stored.location}: in row {self.stored.starts[number] + row:,}, column "
                f"{self.name!r} has {shown(theirs, row)} there and {shown(ours, row)} here, "
                "but an update needs the same rows in the same order"
            )
        if not self.may_repeat and part.rows >= _LEAST_JUDGED_ROWS:
            keys = keys_of(ours)
            if int((keys[1:] == keys[:-1]).sum()) > _MOST_TIES * part.rows:
                raise _unaligned(self.stored, f"rows may have moved within the long runs of one {self.name!r}")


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
    plan: Plan, stored: StoreSource, manifest: Manifest, match: str | None, trusted: bool
) -> list[Check]:
    """What each part has to pass. Rows from elsewhere are refused, unless they have a key or are `trusted`."""
    is_read = all(isinstance(each, StoreSource) and each.lies_in(manifest) for each in plan.source.origins)
    is_own = is_read or plan.spaces == ancestry_of(stored.fingerprint())
    if match is None and not is_own and not trusted:
        raise _unaligned(stored, "these rows were not read from it, so nothing shows that they are in its order")
    checks: list[Check] = []
    if match is not None:
        checks.append(MatchedKey.of(as_names([match])[0], plan.schema, stored, may_repeat=is_own))
    return [*checks, RowNumbers(stored.narrow([]))] if is_own and plan.renumbered and not trusted else checks


def _unaligned(stored: StoreSource, problem: str) -> ArgumentError:
    remedies = (
        "Name a key of both in ",
        Remedy("match"),
        ", or vouch for the order with ",
        Remedy("by_position", True),
    )
    return ArgumentError(Message(f"cannot update {stored.location}: {problem}. ", *remedies))
