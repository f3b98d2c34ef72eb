"""Add, replace and drop a store's columns, and leave the files of its other columns as they are."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from coltile.columns.batch import Batch
from coltile.errors import LEAVE_OUT, ArgumentError, Message, Remedy
from coltile.io.filesystem import Location
from coltile.io.store.manifest import Manifest, Part, live_columns
from coltile.io.store.publishing import Save
from coltile.jobs.histogram import audited
from coltile.jobs.runner import Runner
from coltile.jobs.stores.aligning import Check, order_checks
from coltile.jobs.stores.stored_bins import in_stored_bins, losses, refuse_codes
from coltile.jobs.stores.writing import WriteAt, gathered
from coltile.plan.cost import Cost
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sizing import size_streaming
from coltile.plan.sources import COPY_OF
from coltile.plan.sources.store import StoreSource
from coltile.plan.sources.windowed import Windowed
from coltile.plan.splits import choosing
from coltile.plan.steps import Keep
from coltile.types.schema import Schema, require
from coltile.types.text import listed, plural


def update(runner: Runner, change: Save, match: str | None, drop: Collection[str], by_position: bool) -> Manifest:
    old, plan = change.base, runner.unresolved
    stored = StoreSource.of(change.destination.store, change.generation, old)
    names = [name for name in plan.schema.names if name != match and not _is_stored(plan, name, stored)]
    _check_changes(old.schema, plan.schema, names, drop, match)
    # Spans must number the rows that come out, as the store's parts do.
    numbered = Runner(plan if plan.exact else choosing.take_slice(plan, None, None, 1), names, runner.executor)
    check_same_length(stored.location, old.rows, numbered.plan.source.length)
    checks = order_checks(runner, stored, old, match, by_position or not names)
    runner = audited(_with_features(numbered, old))
    schema = _updated_schema(old.schema, runner.unresolved.schema.select(names), drop)

    new_ids = old.new_ids(names)
    sink = _Update(
        runner.resources.budget, change.destination, new_ids, stored.part_rows, cuts=stored.starts, checks=checks
    )
    schedule = size_streaming(runner.plan, names, sink, runner.resources)
    schedule = replace(schedule, spans=_snapped(schedule.spans, stored.starts))
    with change.writing():
        has_work = bool(old.parts) and bool(names or checks)
        added, text_widths = gathered(runner.executor.feed(sink, schedule.by_block()) if has_work else [])
        ids = {name: new_ids[name] if name in new_ids else old.ids[name] for name in schema.types}
        text_widths |= {name: size for name, size in old.text_widths.items() if name in ids and name not in new_ids}
        manifest = Manifest(schema, ids, text_widths, _joined(old.parts, added, sorted(ids.values())))
        change.publish(manifest)
    return manifest


def check_same_length(store: Location, stored_rows: int, rows: int) -> None:
    if rows != stored_rows:
        raise ArgumentError(
            f"cannot update {store}: it has {plural(stored_rows, 'row')} and the new columns have {rows:,}, "
            "but an update needs the same rows in the same order"
        )


def _check_changes(
    old: Schema, given: Schema, names: Sequence[str], drop: Collection[str], match: str | None
) -> None:
    """`names` are the columns to be written."""
    for name in drop:
        require(name, old.types)
        if name in names:
            both = " is among the new columns too: leave it out of them with "
            raise ArgumentError(Message(f"column {name!r} is to be dropped, but", both, LEAVE_OUT))
    if not names and old.types.keys() <= {*drop, COPY_OF}:
        raise ArgumentError("a store cannot lose all its columns")
    left = [name for name in old.types if name not in given.types and name != COPY_OF]
    if left and not names and not drop and match is None:
        what = f"the update changes nothing, and leaves {listed(left)} in the store: to remove a column, use "
        raise ArgumentError(Message(what, Remedy("drop", wording="save(drop=...)")))


def _with_features(runner: Runner, old: Manifest) -> Runner:
    """The same job, in which raw values for a binned column get its bins."""
    given, stored = runner.unresolved.schema, old.schema.bins
    if not (raw := {name: stored[name] for name in runner.names if name in stored and name not in given.bins}):
        return runner
    refuse_codes(given, raw)
    runner = in_stored_bins(runner, raw, extend=True)
    if lost := losses(runner.unresolved.schema, [name for name in raw if not raw[name].categorical], old.rows):
        raise ArgumentError(
            f"the update has values that the store's bins were not made for ({lost}): bin them first, "
            "with new bins from fit_bins() or with the store's"
        )
    return runner


def _updated_schema(old: Schema, new: Schema, drop: Collection[str]) -> Schema:
    """New columns go at the end, or in the place of those of the same name."""
    names = [name for name in {**old.types, **new.types} if name not in drop]
    # The draws that chose the rows stay with the name, since its new values may be the old ones again.
    lineage = {
        name: replace(
            new.lineage_of(name), draws=old.lineage_of(name).draws | new.lineage_of(name).draws, version=None
        )
        for name in new.types
    }
    return old.adding(new.types).binned(new.bins).noting(lineage).select(names)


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
    """Each task checks the order of the very rows that it writes."""

    checks: Sequence[Check]

    @property
    def reads(self) -> Collection[str]:
        return [name for check in self.checks for name in check.reads]

    def cost(self, block: Plan) -> Cost:
        return sum((check.cost() for check in self.checks), super().cost(block))

    def parts(self, batches: Iterable[Batch], partition: Partition) -> Iterator[Batch]:
        numbers = iter(self.cuts_in(partition.span))
        return map(lambda part: self._matched(part, next(numbers)), super().parts(batches, partition))

    def _matched(self, part: Batch, number: int) -> Batch:
        for check in self.checks:
            check(part, number)
        return part
