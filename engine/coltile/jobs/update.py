"""Add, replace and drop a store's columns, and leave the files of its other columns as they are."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError, warn
from coltile.errors.remedies import LEAVE_OUT, Message, Remedy, argument
from coltile.io.files import Location
from coltile.io.store.manifest import Manifest, Part, live_columns
from coltile.io.store.publishing import Save
from coltile.jobs.runner import Runner
from coltile.jobs.writing import WriteAt, gathered
from coltile.ops.comparing import first_difference, shown
from coltile.plan import building, choosing
from coltile.plan.cost import WORD_BYTES, Buffer, Cost
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sizing import size_streaming
from coltile.plan.sources.source import COPY_OF
from coltile.plan.sources.store import StoreSource
from coltile.plan.sources.windowed import Windowed
from coltile.plan.steps.step import Keep
from coltile.present.text import listed, plural
from coltile.table.batch import Batch
from coltile.types.bins import Bins
from coltile.types.dtypes import common_type
from coltile.types.schema import Schema, as_names, require


def update(runner: Runner, change: Save, match: str | None, drop: Collection[str]) -> Manifest:
    old, plan = change.base, runner.unresolved
    stored = StoreSource.of(change.destination.store, change.generation, old)
    names = [name for name in plan.schema.names if name != match and not _is_stored(plan, name, stored)]
    schema = _updated_schema(old.schema, plan.schema.select(names), drop)
    if match is not None:
        plan = _with_key(plan, old.schema, as_names([match])[0])
    # Spans must number the rows that come out, as the store's parts do.
    runner = Runner(plan if plan.exact else choosing.take_slice(plan, None, None, 1), names, runner.executor)
    check_same_length(stored.location, old.rows, runner.plan.source.length)
    new_ids = old.new_ids(names)
    key = None if match is None else stored.narrow([match])
    sink = _Update(
        runner.resources.budget, change.destination, new_ids, stored.part_rows, cuts=stored.starts, key=key
    )
    schedule = size_streaming(runner.plan, names, sink, runner.resources)
    schedule = replace(schedule, spans=_snapped(schedule.spans, stored.starts))
    with change.writing():
        has_work = bool(old.parts) and (bool(names) or key is not None)
        added, label_bytes = gathered(runner.executor.feed(sink, schedule.by_block()) if has_work else [])
        ids = {name: new_ids[name] if name in new_ids else old.ids[name] for name in schema.types}
        label_bytes |= {name: size for name, size in old.label_bytes.items() if name in ids and name not in new_ids}
        manifest = Manifest(schema, ids, label_bytes, _joined(old.parts, added, sorted(ids.values())))
        _warn_of_lost_features(old.schema, schema)
        if match is None and plan.renumbered and reads_store(plan, stored.location) and ids.keys() - new_ids.keys():
            _warn_of_moved_rows(stored.location)
        if match is None and not names and not drop:
            _warn_of_no_change(plan.schema, schema)
        change.publish(manifest)
    return manifest


def check_same_length(store: Location, stored_rows: int, rows: int) -> None:
    if rows != stored_rows:
        raise ArgumentError(
            f"cannot update {store}: it has {plural(stored_rows, 'row')} and the new columns have {rows:,}, "
            "but an update needs the same rows in the same order"
        )


def _updated_schema(old: Schema, new: Schema, drop: Collection[str]) -> Schema:
    """New columns go at the end, or in the place of those of the same name."""
    for name in drop:
        require(name, old.types)
        if name in new.types:
            both = " is among the new columns too: leave it out of them with "
            raise ArgumentError(Message(f"column {name!r} is to be dropped, but", both, LEAVE_OUT))
    names = [name for name in {**old.types, **new.types} if name not in drop]
    if set(names) <= {COPY_OF}:
        raise ArgumentError("a store cannot lose all its columns")
    # The draws that chose the rows stay with the name, since its new values may be the old ones again.
    lineage = {
        name: replace(
            new.lineage_of(name), draws=old.lineage_of(name).draws | new.lineage_of(name).draws, version=None
        )
        for name in new.types
    }
    return old.adding(new.types).binned(new.bins).noting(lineage).select(names)


def _warn_of_lost_features(old: Schema, new: Schema) -> None:
    if raw := [name for name in old.bins if name in new.types and name not in new.bins]:
        warn(
            f"the update puts raw values in place of the codes of {listed(raw)}: bin them to keep them as features"
        )


def _warn_of_moved_rows(store: Location) -> None:
    what = f"these rows of {store} may have changed places, as in a concat of folds, and an update goes by place: "
    warn(Message(what, "check them against a key with ", Remedy("match")))


def _warn_of_no_change(given: Schema, stored: Schema) -> None:
    if left := [name for name in stored.types if name not in given.types and name != COPY_OF]:
        what = f"the update changes nothing, and the store keeps {listed(left)}: to remove a column, name it in "
        warn(Message(what, Remedy("drop", wording="save(drop=...)")))


def reads_store(plan: Plan, location: Location) -> bool:
    return any(isinstance(each, StoreSource) and each.location == location for each in plan.source.origins)


def _is_stored(plan: Plan, name: str, stored: StoreSource) -> bool:
    """Whether the plan only hands on the store's own column, which then need not be written."""
    narrowed = plan.narrow([name])
    while all(isinstance(step, Keep) for step in narrowed.steps):
        source = narrowed.source
        if not isinstance(source, Windowed):
            return isinstance(source, StoreSource) and source.same_column(name, stored)
        narrowed = source.plan
    return False


def _with_key(plan: Plan, old: Schema, match: str) -> Plan:
    """The plan with the column to be matched in the form in which the store has it."""
    for side, schema in (("the store", old), ("the new data", plan.schema)):
        if match not in schema.types:
            raise ColumnNotFoundError(Message(argument("match"), f" names {match!r}, which {side} lacks"))
    if match in old.bins:
        return building.bin(plan, Bins({match: old.bins[match]}))
    if match in plan.schema.bins or common_type(old.types[match], plan.schema.types[match]) is None:
        held = "codes" if match in plan.schema.bins else plan.schema.types[match]
        raise ColumnTypeError(
            f"cannot match column {match!r}: it is {old.types[match]} in the store and {held} here"
        )
    return plan


def _snapped(spans: Sequence[range], cuts: Sequence[int]) -> tuple[range, ...]:
    """Spans over the same rows, with each end moved to the nearest cut."""

    def nearest(row: int) -> int:
        place = bisect_left(cuts, row)
        return min(cuts[max(place - 1, 0) : place + 1], key=lambda cut: abs(cut - row))

    ends = sorted({0, *(nearest(span.stop) for span in spans)})
    return tuple(range(start, stop) for start, stop in pairwise(ends))


def _joined(old: Sequence[Part], added: Sequence[Part], sorted_ids: Sequence[int]) -> tuple[Part, ...]:
    """Each part with its new files, and without those that have no live column left."""
    kept = [Part(part.rows, tuple(file for file in part.files if live_columns(file, sorted_ids))) for part in old]
    if not added:
        return tuple(kept)
    return tuple(Part(part.rows, part.files + more.files) for part, more in zip(kept, added, strict=True))


@dataclass(frozen=True, kw_only=True)
class _Update(WriteAt):
    """Each task checks the key in the very rows that it writes."""

    key: StoreSource | None

    @property
    def reads(self) -> Collection[str]:
        return () if self.key is None else self.key.names

    def cost(self, block: Plan) -> Cost:
        if self.key is None:
            return super().cost(block)
        stored = self.key.cost()
        compared_bytes = 2 * self.part_rows * (2 * WORD_BYTES + stored.label_row_bytes)
        return (
            super().cost(block)
            + stored
            + Cost.of(Buffer("scratch", "both keys in one type", "host", compared_bytes))
        )

    def parts(self, batches: Iterable[Batch], partition: Partition) -> Iterator[Batch]:
        numbers = iter(self.cuts_in(partition.span))
        return map(lambda part: self._matched(part, next(numbers), partition), super().parts(batches, partition))

    def _matched(self, part: Batch, number: int, partition: Partition) -> Batch:
        if self.key is None:
            return part
        (name,) = self.key.names
        ours, theirs = part.column(name), self.key.part(number, partition.backend).column(name)
        if (row := first_difference(ours, theirs)) is not None:
            what = "code " if name in self.key.schema.bins else ""
            raise ArgumentError(
                f"cannot update {self.key.location}: in row {self.cuts[number] + row:,}, column {name!r} has "
                f"{what}{shown(theirs, row)} there and {what}{shown(ours, row)} here, "
                "but an update needs the same rows in the same order"
            )
        return part
