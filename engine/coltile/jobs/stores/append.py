"""Add rows to a store: bin them with its bins, and fit them to its types."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from coltile.columns.batch import Batch, largest_label_bytes
from coltile.columns.comparing import converted
from coltile.errors import DataError, warn
from coltile.errors.remedies import Message
from coltile.io.store.manifest import Manifest, appended_schema, is_read_as
from coltile.io.store.publishing import Save
from coltile.jobs.bins.histogram import histogram
from coltile.jobs.bins.new_categories import LEAVE_MISSING
from coltile.jobs.bins.stored_bins import in_stored_bins, losses, refuse_codes, without_bins
from coltile.jobs.runner import Runner
from coltile.jobs.stores.writing import Write, Written, gathered
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch, width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sizing import size_streaming
from coltile.plan.values import unbinned
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema


def append(runner: Runner, change: Save, new_categories: str) -> Manifest:
    old, given, extend = change.base, runner.unresolved, new_categories == "extend"
    schema = _with_longer_bins(old.schema, given.schema) if extend else old.schema
    # Only the values tell what the store's bins lose.
    plan = unbinned(given, filter(given.schema.has_raw, given.schema.bins))
    schema = appended_schema(schema, plan.schema, change.destination.store)
    raw = {name: feature for name, feature in schema.bins.items() if name not in plan.schema.bins}
    refuse_codes(given.schema, {name: feature for name, feature in raw.items() if name not in given.schema.bins})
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
        parts, label_bytes = gathered(runner.executor.feed(sink.fitted(schedule), schedule.by_block()))
        rows = sum(part.rows for part in parts)
        # Before it is published, so that a program which takes warnings for errors keeps its store as it was.
        if lost := losses(incoming, list(raw), rows):
            warn(f"of {rows:,} new rows, some have values that the store's bins were not made for: {lost}")
        sides = [old.schema, incoming] if old.parts and parts else [incoming if parts else old.schema]
        lineage = {name: _joint_lineage(name, sides, schema) for name in schema.types}
        label_bytes = largest_label_bytes([old.label_bytes, label_bytes])
        change.publish(manifest := Manifest(schema.noting(lineage), old.ids, label_bytes, (*old.parts, *parts)))
    return manifest


def _with_longer_bins(old: Schema, new: Schema) -> Schema:
    """With the new rows' bins wherever those extend the store's."""
    pairs = ((name, feature, new.bins[name]) for name, feature in old.bins.items() if name in new.bins)
    return old.binned({name: ours for name, theirs, ours in pairs if ours.extends(theirs) and ours != theirs})


def _refuse_hidden_categories(runner: Runner) -> None:
    """Of rows that come as codes, whose missing code may stand for categories that would be lost for good."""
    schema = runner.unresolved.schema
    names = [n for n, each in schema.bins.items() if each.unlisted_are_missing and not schema.lineage_of(n).covered]
    found = histogram(Runner(runner.unresolved, names, runner.executor), ()) if names else {}
    for name in (name for name in names if found[name].counts[0]):
        problem = f"column {name!r} comes as codes, and the missing one may stand for categories that its bins lack"
        raise DataError(Message(f"{problem}: append the raw rows, or ", LEAVE_MISSING))


def _joint_lineage(name: str, sides: Sequence[Schema], whole: Schema) -> Lineage:
    return reduce(Lineage.beside, (_lineage(name, side, whole) for side in sides))


def _lineage(name: str, side: Schema, whole: Schema) -> Lineage:
    """Of a column's old or new rows, under the bins that the store will have."""
    known, feature = side.lineage_of(name), side.bins.get(name)
    if feature is None:
        return known
    if feature.categorical:
        return known.with_categories(len(feature.points))
    return known if feature.fitted_alike(whole.bins[name]) else replace(known, folded=None)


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
