"""Save rows as a store. The sink, which appends and updates share, writes a file of each block for each part."""

import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import NamedTuple, Self

from coltile.columns.batch import Batch, widest_texts
from coltile.columns.concat import check_same_rows
from coltile.columns.streams import parts_of, rebatch, recut
from coltile.errors import ArgumentError, Message, Remedy, argument, must_be
from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.part import PartFile
from coltile.io.store.publishing import Destination, Save
from coltile.jobs.histogram import audited
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, schema_width, text_width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Schedule, Sink
from coltile.plan.sizing import size_streaming
from coltile.types.schema import Schema

PART_ROWS = 1 << 18
_PART_BYTES = 1 << 25
_PARTS_IN_A_BUDGET = 16
_LEAST_ROW_BYTES = 4
_USUAL_TEXT_BYTES = 256
_LEEWAY = 3
"""Labels that repeat are written as they are, so fewer copies are made of them."""
LEAST_LEANER_BUDGET = 1 << 24


def part_bytes_of(budget: int) -> int:
    return min(_PART_BYTES, budget // _PARTS_IN_A_BUDGET)


class Written(NamedTuple):
    rows: int
    file: PartFile
    text_widths: dict[str, int]


@dataclass(frozen=True)
class Write(Sink):
    """Makes parts as long as the budget allows, cut at the same places for every block."""

    name = "save"
    returns_rows = False
    budget: int
    destination: Destination | None = None
    ids: Mapping[str, int] = field(default_factory=dict)
    part_rows: int = PART_ROWS
    spare_rows: int = 0
    """How much shorter a part may be, to end with a batch. The batches of two blocks need not end together."""
    text_bytes: int = 0
    """If known, the most text in a part. With just one block, a part ends when it has this much."""

    def stored(self, schema: Schema) -> Schema:
        """A block's columns as they are written."""
        return schema

    def leaner(self) -> Self | None:
        return replace(self, budget=self.budget // 4) if self.budget >= LEAST_LEANER_BUDGET else None

    def longest_part(self, block: Plan, most_text_bytes: int = sys.maxsize) -> int:
        """The most rows of a block that a part may have."""
        part_bytes = part_bytes_of(self.budget)
        schema = self.stored(block.schema)
        row_bytes = schema_width(schema) + min(text_width(schema, block.cost()), most_text_bytes)
        fitting_rows = part_bytes // max(row_bytes, _LEAST_ROW_BYTES)
        return max(min(self.part_rows, fitting_rows, int(block.source.length * block.growth)), 1)

    def fitted(self, schedule: Schedule) -> Self:
        """With the length of part that suits all blocks."""
        sized = schedule.sink
        assert isinstance(sized, Write)
        is_whole = len(schedule.blocks) == 1
        # Where parts can end by their real text, a few long strings need not make all of them short.
        most_text_bytes = _USUAL_TEXT_BYTES if is_whole else sys.maxsize
        part_rows = min(sized.longest_part(block, most_text_bytes) for block in schedule.blocks)
        # A batch that is a part already need not be joined to another.
        is_a_batch = part_rows // 2 < schedule.batch_rows < part_rows
        part_rows = schedule.batch_rows if is_a_batch else part_rows
        if not is_whole:
            return replace(self, part_rows=part_rows)
        return replace(self, part_rows=part_rows, spare_rows=part_rows // 4, text_bytes=part_bytes_of(sized.budget))

    def cost(self, block: Plan) -> Cost:
        rows, schema = self.longest_part(block), self.stored(block.schema)
        column_bytes = rows * schema_width(schema)
        text_bytes = min(rows * text_width(schema, block.cost()), self.text_bytes or sys.maxsize)
        return Cost.of(
            Buffer("output", "a part, in pieces and joined", "device", 2 * column_bytes),
            Buffer("output", "its text, in pieces and joined", "host", 2 * text_bytes),
            Buffer("output", "the text of the part before, which Arrow's allocator keeps", "host", 2 * text_bytes),
            Buffer("output", "its encoded columns", "host", column_bytes + text_bytes),
            Buffer("output", "its file", "host", column_bytes + text_bytes),
            Buffer("output", "which bundles use each row, and one feature's rows", "host", 2 * rows * WORD_BYTES),
        )

    def parts(self, batches: Iterable[Batch], partition: Partition) -> Iterator[Batch]:
        if self.text_bytes:
            return parts_of(batches, self.part_rows, self.spare_rows, self.text_bytes, _LEEWAY)
        return rebatch(map(Batch.compacted, batches), self.part_rows)

    def write(self, batches: Iterable[Batch], partition: Partition) -> list[Written]:
        assert self.destination is not None
        self.destination.check_shared()
        names, written = [name for name in partition.schema.names if name in self.ids], []
        with self.destination.writer(self.ids) as write:
            for part in self.parts(batches, partition):
                if names:
                    part = part.only(names).compacted()
                    written.append(Written(part.rows, write(part, partition.span.start), part.text_widths))
                del part
        return written

    def consume(self, partition: Partition) -> object:
        return self.write(partition.scan(), partition)


@dataclass(frozen=True, kw_only=True)
class WriteAt(Write):
    """Makes given parts. Spans number the plan's own rows and end where parts do; the longest has `part_rows`."""

    cuts: Sequence[int]

    def leaner(self) -> None:
        return None

    def longest_part(self, block: Plan, most_text_bytes: int = sys.maxsize) -> int:
        return self.part_rows

    def cuts_in(self, span: range) -> range:
        """The numbers of the parts that make up a span."""
        return range(bisect_left(self.cuts, span.start), bisect_left(self.cuts, span.stop))

    def parts(self, batches: Iterable[Batch], partition: Partition) -> Iterator[Batch]:
        found = self.cuts_in(partition.span)
        sizes = (stop - start for start, stop in pairwise(self.cuts[found.start : found.stop + 1]))
        return recut(map(Batch.compacted, batches), sizes)


def gathered(blocks: Iterable[Iterable[Iterable[Written]]]) -> tuple[list[Part], dict[str, int]]:
    """The parts that the tasks of each block wrote, and their `Manifest.text_widths`."""
    written = [list(chain.from_iterable(spans)) for spans in blocks]
    check_same_rows(tuple(each.rows for each in block) for block in written)
    parts = [Part(run[0].rows, tuple(each.file for each in run)) for run in zip(*written, strict=True)]
    return parts, widest_texts(each.text_widths for each in chain(*written))


def check_options(
    mode: str,
    new_categories: str,
    match: str | None,
    drop: Collection[str],
    by_position: bool,
    prepared: bool | None,
) -> None:
    _only_with_mode("append", mode, new_categories=new_categories != "extend")
    _only_with_mode("update", mode, match=match is not None, drop=bool(drop), by_position=bool(by_position))
    if mode != "update":
        _only_with_mode("append", mode, prepared=prepared is not None)
    if new_categories not in ("missing", "extend"):
        raise ArgumentError(must_be("new_categories", "'missing' or 'extend'", new_categories))


def _only_with_mode(needed: str, mode: str, **given: bool) -> None:
    """Refuse options that another mode would pass over."""
    for option in (option for option, is_given in given.items() if is_given and mode != needed):
        raise ArgumentError(Message(argument(option), " has no meaning without ", Remedy("mode", needed)))


def save_schedule(runner: Runner) -> Schedule:
    return size_streaming(runner.plan, runner.names, Write(runner.resources.budget), runner.resources)


def save(runner: Runner, change: Save) -> Manifest:
    runner = audited(runner)
    schedule, empty = save_schedule(runner), Manifest.empty(runner.plan.schema)
    sink = Write(runner.resources.budget, change.destination, empty.ids).fitted(schedule)
    with change.writing():
        parts, text_widths = gathered(runner.executor.feed(sink, schedule.by_block()))
        change.publish(manifest := replace(empty, parts=tuple(parts), text_widths=text_widths))
    return manifest
