"""Let a store remember which of its rows are copies of one another, in the hidden column `COPY_OF`."""

from dataclasses import replace

import pyarrow as pa

from coltile.columns.column import Column
from coltile.expr import Term, bind, col
from coltile.io.store.manifest import Manifest, appended_schema
from coltile.io.store.publishing import Save
from coltile.jobs.runner import Runner
from coltile.jobs.stores.update import reads_store, update
from coltile.plan.plan import Plan, ancestry_of
from coltile.plan.sources import COPY_OF, ROW_BITS
from coltile.plan.sources.store import StoreSource
from coltile.plan.steps import Assign
from coltile.types.schema import Schema

_NUMBERS = 1 << ROW_BITS
_SPACE_STRIDE = int(_NUMBERS * 0.618_033_988_75)
"""Spreads row spaces evenly over one. Should two meet, that only keeps some unrelated rows in one fold."""


def visible(schema: Schema) -> Schema:
    return schema.select([name for name in schema.types if name != COPY_OF]) if COPY_OF in schema.types else schema


def hiding_marks(plan: Plan) -> Plan:
    """Of a source that may have the hidden column."""
    if COPY_OF not in plan.schema.types:
        return plan
    return replace(plan, schema=visible(plan.schema), repeats=True, identity=COPY_OF)


def stored_plan(source: StoreSource, manifest: Manifest) -> Plan:
    return hiding_marks(Plan(source, manifest.schema.without_raw(), ancestry=ancestry_of(source.fingerprint())))


def for_save(runner: Runner) -> Runner:
    """The rows of a new store."""
    return _marked(runner) if runner.unresolved.repeats else runner


def for_append(runner: Runner, change: Save) -> tuple[Runner, Save]:
    """The rows to append, and the store, which first gets the hidden column if only they would have it."""
    plan, old, location = runner.unresolved, change.base, change.destination.store
    if not (plan.repeats or reads_store(plan, location)):
        return _marked(runner) if COPY_OF in old.schema.types else runner, change
    if COPY_OF not in old.schema.types:
        # What does not fit is refused before the store changes.
        appended_schema(old.schema, plan.schema, location)
        numbered = Plan(StoreSource.of(location, change.generation, old), Schema({}))
        update(_marked(Runner(numbered, (), runner.executor)), Save(location, "update"), None, (), by_position=True)
        change = Save(location, "append")
    return _marked(runner), change


def marked(plan: Plan) -> Plan:
    """With the hidden column among those that can be seen."""
    numbers = bind(col(plan.identity), Schema({plan.identity: pa.int64()}))
    term = Term(pa.int64(), _in_one_space, (numbers,))
    return plan.then(Assign({COPY_OF: term}), plan.schema.adding({COPY_OF: term.type}))


def _marked(runner: Runner) -> Runner:
    return Runner(marked(runner.unresolved), (*runner.names, COPY_OF), runner.executor)


def _in_one_space(numbers: Column) -> Column:
    spaces = numbers.values >> ROW_BITS
    return Column.of(numbers.backend, (numbers.values + spaces * _SPACE_STRIDE) % _NUMBERS)
