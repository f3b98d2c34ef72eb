"""Add rows to a store: bin them with its bins, and fit them to its types."""

from dataclasses import dataclass

from coltile.columns.batch import Batch, widest_texts
from coltile.errors import DataError, Message, warn
from coltile.expr.recording import joint_lineage
from coltile.io.store.manifest import Manifest, appended_schema, is_read_as
from coltile.io.store.publishing import Save
from coltile.jobs.fit import orders
from coltile.jobs.histogram import histogram
from coltile.jobs.runner import Runner
from coltile.jobs.stores.aligning import converted
from coltile.jobs.stores.stored_bins import LEAVE_MISSING, in_stored_bins, losses, refuse_codes, without_bins
from coltile.jobs.stores.writing import Write, Written, gathered
from coltile.plan import building, concatenating
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch, width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sizing import size_streaming
from coltile.plan.sources.store import StoreSource
from coltile.plan.splits import choosing
from coltile.plan.values import unbinned
from coltile.types.dtypes import is_ordered
from coltile.types.schema import Schema


def append(runner: Runner, change: Save, new_categories: str) -> Manifest:
    old, given, extend = change.base, runner.unresolved, new_categories == "extend"
    schema = old.schema.with_longer_bins(given.schema) if extend else old.schema
    # Only the values tell what the store's bins lose.
    plan = unbinned(given, filter(given.schema.has_raw, given.schema.bins))
    schema = appended_schema(schema, plan.schema, change.destination.store)
    raw = {name: feature for name, feature in schema.bins.items() if name not in plan.schema.bins}
    refuse_codes(given.schema, {name: feature for name, feature in raw.items() if name not in given.schema.bins})
    stored = StoreSource.of(change.destination.store, change.generation, old)
    _refuse_other_orders(Runner(plan, (), runner.executor), stored, schema)
    if extend:
        _refuse_hidden_categories(Runner(plan, (), runner.executor))
    runner = in_stored_bins(Runner(plan, schema.names, runner.executor), raw, extend)
    incoming = runner.unresolved.schema
    schema = schema.binned({name: incoming.bins[name] for name in raw})
    for name in raw if extend else ():
        if raw[name].saw_no_value and old.schema.lineage_of(name).covered and incoming.lineage_of(name).folded:
            raise without_bins(name)

    sink = _Append(runner.resources.budget, change.destination, old.ids, schema=schema)
    schedule = size_streaming(runner.plan, runner.names, sink, runner.resources)
    with change.writing():
        parts, text_widths = gathered(runner.executor.feed(sink.fitted(schedule), schedule.by_block()))
        rows = sum(part.rows for part in parts)
        # Before it is published, so that a program which takes warnings for errors keeps its store as it was.
        if lost := losses(incoming, list(raw), rows):
            warn(f"of {rows:,} new rows, some have values that the store's bins were not made for: {lost}")
        sides = [old.schema, incoming] if old.parts and parts else [incoming if parts else old.schema]
        lineage = joint_lineage(sides, schema)
        text_widths = widest_texts([old.text_widths, text_widths])
        change.publish(manifest := Manifest(schema.noting(lineage), old.ids, text_widths, (*old.parts, *parts)))
    return manifest


def _refuse_other_orders(runner: Runner, stored: StoreSource, schema: Schema) -> None:
    """Of ordered columns that are not binned, whose dictionaries must agree with the store's last one."""
    sides = runner.unresolved.schema, stored.schema
    names = [name for name in schema.types if all(is_ordered(each.types[name]) for each in (schema, *sides))]
    if not names:
        return
    last_row = choosing.take_slice(Plan(stored, stored.schema), -1, None, 1)
    both = concatenating.concat([building.select(plan, names) for plan in (last_row, runner.unresolved)])
    orders(Runner(both, names, runner.executor))


def _refuse_hidden_categories(runner: Runner) -> None:
    """Of rows that come as codes, whose missing code may stand for categories that would be lost for good."""
    schema = runner.unresolved.schema
    names = [n for n, each in schema.bins.items() if each.unlisted_are_missing and not schema.lineage_of(n).covered]
    found = histogram(Runner(runner.unresolved, names, runner.executor), ()) if names else {}
    for name in (name for name in names if found[name].counts[0]):
        problem = f"column {name!r} comes as codes, and the missing one may stand for categories that its bins lack"
        raise DataError(Message(f"{problem}: append the raw rows, or ", LEAVE_MISSING))


@dataclass(frozen=True, kw_only=True)
class _Append(Write):
    schema: Schema
    """The store's, as it will be."""

    def stored(self, schema: Schema) -> Schema:
        return self.schema.select(schema.names)

    def _misfits(self, block: Schema) -> list[str]:
        plain = (name for name in block.types if name not in self.schema.bins)
        return [name for name in plain if not is_read_as(block.types[name], self.schema.types[name])]

    def cost(self, block: Plan) -> Cost:
        misfits = self._misfits(block.schema)
        return super().cost(block) + Cost.of(
            live_columns("columns in the store's types", sum(width(self.schema.types[name]) for name in misfits)),
            scratch("one column, converted and compared", 4 * WORD_BYTES if misfits else 0),
        )

    def consume(self, partition: Partition) -> list[Written]:
        misfits = self._misfits(partition.schema)

        def fitted(batch: Batch) -> Batch:
            return batch.adding({n: converted(n, batch.column(n), self.schema.types[n]) for n in misfits})

        return self.write(map(fitted, partition.scan()), partition)
