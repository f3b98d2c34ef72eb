"""Extend a plan by the columns of a small table, in two steps: find each row's partner by key, and copy it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch, empty_batch
from coltile.columns.column import Column, both_valid
from coltile.columns.concat import concat
from coltile.devices import backend_for
from coltile.errors import ArgumentError, BudgetError, ColumnNotFoundError, Message, argument, must_be
from coltile.expr import Term, bind, col
from coltile.expr.lookup import KeyIndex, in_one_type
from coltile.expr.recording import lookup_recipe
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, live_text, schema_width, scratch
from coltile.plan.plan import Plan, unique_name
from coltile.plan.sources import Context
from coltile.plan.steps import Filter, Step
from coltile.plan.values import recorded
from coltile.types.dtypes import STRINGS, kind_of
from coltile.types.schema import Schema, as_names
from coltile.types.text import listed

PARTNER = "\0partner"
"""A hidden column: the row of the table with the same keys, or null."""


_TABLES_IN_A_BUDGET = 2
_RECORDED_TABLE_BYTES = 1 << 20
"""The columns of a larger table have no recipe, and stay inputs of a model."""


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

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("each row's partner", WORD_BYTES + 1),
            scratch("keys in the table's types", sum(key.scratch_bytes + WORD_BYTES for key in self.keys)),
            scratch("their positions, pairs and what was found there", 5 * WORD_BYTES),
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
    longest_strings: Mapping[str, int]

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
            live_text(sum(self.longest_strings.get(name, 0) for name in self.table.entries)),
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


def checked_keys(schema: Schema, table: Schema, keys: str | Iterable[str], how: str) -> Sequence[str]:
    """Refuse what can be refused before the table is read."""
    if how not in ("left", "inner"):
        raise ArgumentError(must_be("how", "'left' or 'inner'", how))
    if isinstance(keys, Mapping):
        raise ArgumentError("join() takes keys that have the same name on both sides: rename() them on one")
    if not (on := as_names(keys)):
        raise ArgumentError("join() needs at least one key column in `on`")
    for name in on:
        schema.type_of(name)
        if name not in table.types:
            raise ColumnNotFoundError(
                f"the table to join has no column {name!r}, only {listed(table.names)}: give its key that name"
            )
    if clashes := [name for name in table.types if name in schema.types and name not in on]:
        raise ArgumentError(f"both sides of the join have a column {listed(clashes)}: rename or drop one")
    return on


def held_table(batches: Iterable[Batch], schema: Schema, budget: int) -> Batch:
    """The rows on the host. Reading stops as soon as they are too many."""
    host, held, size = backend_for("cpu"), [], 0
    for batch in batches:
        batch = batch.to_backend(host)
        held.append(Batch(host, batch.rows, batch.columns(schema.names), schema.bins).compacted())
        if (size := size + held[-1].nbytes) > budget // _TABLES_IN_A_BUDGET:
            raise BudgetError(
                Message(
                    f"a table to join may take half of the {budget:,} bytes of each task, and this one takes more: "
                    "select fewer of its columns, join in Polars or DuckDB, or raise ",
                    argument("memory"),
                )
            )
    return concat(held) if held else empty_batch(schema, host)


def join(plan: Plan, table: Batch, schema: Schema, on: Sequence[str], how: str) -> Plan:
    """`schema` is the table's, which has no raw values beside its codes."""
    terms, keys, given = [], [], {}
    for name in on:
        given[name] = theirs = decoded(bind(col(name), schema).compute(table))
        term, key = in_one_type(name, bind(col(name), plan.schema), theirs)
        terms.append(term)
        keys.append(key)
    plan = plan.then(Locate(terms, KeyIndex.of(on, keys)))
    if how == "inner":
        plan = plan.then(Filter(bind(~col(PARTNER).is_null(), Schema({PARTNER: pa.int64()}))))
    added = schema.select([name for name in schema.types if name not in on]).of_subset()
    columns = table.columns(added.names) if table.rows else _one_null_row(added)
    longest_strings = {
        name: WORD_BYTES + (pc.max(pc.binary_length(column.labels)).as_py() or 0)
        for name, column in columns.items()
        if kind_of(column.type) in STRINGS
    }
    lineage = {name: replace(added.lineage_of(name), version=unique_name()) for name in added.types}
    step = CopyPartner(Batch(table.backend, max(table.rows, 1), columns, added.bins), longest_strings)
    travels = table.rows > 0 and table.nbytes <= _RECORDED_TABLE_BYTES
    recipes = {
        name: lookup_recipe(plan.schema, given, column) if travels and name not in added.bins else None
        for name, column in columns.items()
    }
    joined = plan.schema.adding(added.types).binned(added.bins).noting(lineage)
    return plan.then(step, recorded(plan, joined, recipes))


def _one_null_row(schema: Schema) -> dict[str, Column]:
    return {name: Column.nulls(backend_for("cpu"), type, 1) for name, type in schema.types.items()}
