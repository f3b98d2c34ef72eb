"""Write the rows as the parts of a store, and publish them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.part import PartFile
from coltile.io.store.publishing import Destination, Save
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, schema_width, text_width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Schedule
from coltile.plan.sink import Sink
from coltile.plan.sizing import size_streaming
from coltile.table.batch import Batch, largest_label_bytes
from coltile.table.concat import check_same_rows
from coltile.table.streams import rebatch

_PART_ROWS = 1 << 18
_PART_BYTES = 1 << 25
_PARTS_IN_A_BUDGET = 16
_LEAST_ROW_BYTES = 4


def save_schedule(runner: Runner) -> Schedule:
    return size_streaming(runner.plan, runner.names, _Write(runner.resources.budget), runner.resources)


def save(runner: Runner, change: Save) -> tuple[int, Manifest]:
    """Returns the number and the contents of the new manifest."""
    schedule, sink = save_schedule(runner), _Write(runner.resources.budget, change.destination)
    part_rows = min(sink.longest_part(block) for block in schedule.blocks)
    if part_rows // 2 < schedule.batch_rows < part_rows:
        # A batch that is a part already need not be joined to another.
        part_rows = schedule.batch_rows
    with change.writing():
        blocks = runner.executor.feed(replace(sink, part_rows=part_rows), schedule.by_block())
        written = [list(chain.from_iterable(spans)) for spans in blocks]
        check_same_rows(tuple(each.rows for each in block) for block in written)
        parts = [Part(run[0].rows, tuple(each.file for each in run)) for run in zip(*written, strict=True)]
        return change.publish(parts, largest_label_bytes(each.label_bytes for each in chain(*written)))


@dataclass(frozen=True)
class _Written:
    rows: int
    file: PartFile
    label_bytes: dict[str, int]


@dataclass(frozen=True)
class _Write(Sink):
    """Cuts the rows into parts, at the same places for every block, and writes a file for each."""

    name = "save"
    budget: int
    destination: Destination | None = None
    part_rows: int = _PART_ROWS

    def longest_part(self, block: Plan) -> int:
        """The most rows of a block that a part may have."""
        part_bytes = min(_PART_BYTES, self.budget // _PARTS_IN_A_BUDGET)
        row_bytes = schema_width(block.schema) + text_width(block.schema, block.cost())
        fitting_rows = part_bytes // max(row_bytes, _LEAST_ROW_BYTES)
        return max(min(self.part_rows, fitting_rows, int(block.source.length * block.growth)), 1)

    def cost(self, block: Plan) -> Cost:
        rows = self.longest_part(block)
        column_bytes = rows * schema_width(block.schema)
        text_bytes = rows * text_width(block.schema, block.cost())
        return Cost.of(
            Buffer("output", "a part, in pieces and joined", "device", 2 * column_bytes),
            Buffer("output", "its text, in pieces and joined", "host", 2 * text_bytes),
            Buffer("output", "its encoded columns", "host", column_bytes + text_bytes),
            Buffer("output", "its file", "host", column_bytes + text_bytes),
            Buffer("output", "which bundles use each row, and one feature's rows", "host", 2 * rows * WORD_BYTES),
        )

    def consume(self, partition: Partition) -> list[_Written]:
        assert self.destination is not None
        self.destination.check_shared()
        batches: Iterable[Batch] = map(Batch.compacted, partition.scan())
        written = []
        for part in rebatch(batches, self.part_rows):
            part = part.only(partition.schema.names).compacted()
            file = self.destination.write(part, partition.span.start)
            written.append(_Written(part.rows, file, part.label_bytes))
            del part
        return written
