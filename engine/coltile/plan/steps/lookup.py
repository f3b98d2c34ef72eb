"""The two steps of a join: find each row's partner in a table, and copy the partner's columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import Column, both_valid
from coltile.expr import Term
from coltile.expr.key_index import KeyIndex
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, live_text, schema_width, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.step import Step

PARTNER = "\0partner"
"""A hidden column: the row of the table with the same keys, or null."""


@dataclass(frozen=True, eq=False)
class Locate(Step):
    keys: Sequence[Term]
    index: KeyIndex

    @property
    def reads(self) -> Collection[str]:
        return {name: None for key in self.keys for name in key.reads}

    @property
    def writes(self) -> Collection[str]:
        return (PARTNER,)

    def narrow(self, live: Collection[str]) -> Self | None:
        return self if PARTNER in live else None

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("each row's partner", WORD_BYTES + 1),
            scratch("keys in the table's types", sum(key.scratch_bytes + WORD_BYTES for key in self.keys)),
            scratch("their places, pairs and what was found there", 5 * WORD_BYTES),
            Buffer("scratch", "the keys of a joined table, and their hash table", "device", 3 * self.index.nbytes),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        index = self.index.on(context.backend)

        def located(batch: Batch) -> Batch:
            return batch.adding({PARTNER: index.locate([decoded(key.compute(batch)) for key in self.keys])})

        return map(located, batches)


@dataclass(frozen=True, eq=False)
class CopyPartner(Step):
    table: Batch
    """On the host, without bundles, and with at least one row."""
    longest_labels: Mapping[str, int]

    @property
    def reads(self) -> Collection[str]:
        return (PARTNER,)

    @property
    def writes(self) -> Collection[str]:
        return self.table.entries

    def narrow(self, live: Collection[str]) -> Self | None:
        names = [name for name in live if name in self.table.entries]
        return replace(self, table=self.table.only(names)) if names else None

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("joined columns", schema_width(self.table.schema)),
            live_text(sum(self.longest_labels.get(name, 0) for name in self.table.entries)),
            Buffer("scratch", "a joined table", "device", self.table.nbytes),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        table = self.table.to_backend(context.backend)
        return map(lambda batch: batch.adding(_partners(table, batch.column(PARTNER)), table.bins), batches)


def _partners(table: Batch, rows: Column) -> dict[str, Column]:
    """A row without a partner gets nulls, or the missing code."""
    columns = table.gather(rows.values).columns(table.entries)
    if rows.valid is None:
        return columns
    return {
        name: column.with_arrays(
            [column.values * rows.valid]
            if name in table.bins
            else [column.values, both_valid([column.valid, rows.valid])]
        )
        for name, column in columns.items()
    }
