"""Write the rows as a folder of Parquet files, for other programs to read."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

from coltile.columns.batch import Batch, empty_batch
from coltile.columns.streams import parts_of
from coltile.devices import backend_for
from coltile.errors import LEAVE_OUT, ArgumentError, BudgetError, ColumnTypeError, Message
from coltile.io.parquet.writing import ParquetFolder, Staging, encode
from coltile.jobs.runner import Runner
from coltile.jobs.stores.writing import LEAST_LEANER_BUDGET
from coltile.plan.cost import Buffer, Cost, schema_width, text_width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Schedule, Sink
from coltile.plan.sizing import size_holding, size_streaming
from coltile.plan.values import for_export, unbinned
from coltile.table.exchange import is_worded
from coltile.types.lineage import recipes_to_json
from coltile.types.text import plural

_FILE_ROWS = 1 << 20
_FOOTER_COLUMN_BYTES = 1 << 12
_TEXT_COPIES = 8
_ENCODER_ROW_BYTES = 48
"""A dictionary's hash table at its emptiest, and the indices and null levels that wait for it."""


def writable(plan: Plan) -> Plan:
    """With values in place of all codes."""
    plan = for_export(plan)
    schema = plan.schema
    if not schema.types:
        raise ArgumentError("there is no column to write")
    if worded := [name for name in schema.bins if is_worded(schema, name)]:
        others = f" and {plural(len(worded) - 1, 'other')}" if len(worded) > 1 else ""
        values = f"col({worded[0]!r}) or " if schema.has_raw(worded[0]) else ""
        raise ColumnTypeError(
            Message(
                f"the codes of binned column {worded[0]!r}{others} stand for several values each, and a reader of "
                "Parquet would take them for values: leave them out with ",
                LEAVE_OUT,
                f", or replace them by {values}col({worded[0]!r}).codes() in with_columns()",
            )
        )
    return unbinned(plan, schema.bins)


def write_parquet(runner: Runner, folder: ParquetFolder) -> None:
    sink, schedule = _sized(runner, folder.staging)
    schema = runner.unresolved.schema
    if recipes := schema.recipes:
        sink = replace(sink, preparation=json.dumps(recipes_to_json(recipes)))
    if draws := sorted((name, f"{salt:016x}") for name in schema.types for salt in schema.lineage_of(name).draws):
        sink = replace(sink, draws=json.dumps(draws))
    with folder.writing():
        (spans,) = runner.executor.feed(sink, [schedule.partitions()])
        # A folder without rows still tells its columns.
        files = list(chain(*spans)) or [sink.write(empty_batch(runner.plan.schema, backend_for("cpu")))]
        older = folder.place(dict(files))
    folder.publish(len(files), older)


def _sized(runner: Runner, staging: Staging) -> tuple["_Write", Schedule]:
    """Streams if all columns fit one block. If not, a file is a partition that is read a block at a time."""
    plan, resources = runner.plan, runner.resources
    row_buffers = _row_buffers(plan.narrow(runner.names))
    footer = Buffer("output", "its footer", "host", _FOOTER_COLUMN_BYTES * len(runner.names))
    most_rows = max(min(_FILE_ROWS, int(plan.source.length * plan.growth)), 1)
    with suppress(BudgetError):
        sink = _Write(staging, resources.budget, most_rows, (*row_buffers, footer))
        if len((schedule := size_streaming(plan, runner.names, sink, resources)).blocks) == 1:
            assert isinstance(schedule.sink, _Write)
            return schedule.sink, schedule
    sink = _Write(staging, resources.budget, _FILE_ROWS, ())
    return sink, size_holding(plan, runner.names, sink, resources, *row_buffers, footer)


def _row_buffers(whole: Plan) -> tuple[Buffer, ...]:
    """What each row of a file takes while it is written."""
    column_bytes, text_bytes = schema_width(whole.schema), text_width(whole.schema, whole.cost())
    return (
        Buffer("output", "a file's rows, in pieces and joined", "device", kept_row_bytes=2 * column_bytes),
        Buffer("output", "their text, in pieces and joined", "host", kept_row_bytes=2 * text_bytes),
        Buffer("output", "those rows in Arrow", "host", kept_row_bytes=column_bytes + text_bytes),
        Buffer("output", "the encoder of one column", "host", kept_row_bytes=_ENCODER_ROW_BYTES + text_bytes),
        Buffer("output", "the file, as it grows", "host", kept_row_bytes=2 * (column_bytes + text_bytes)),
    )


class _File(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class _Write(Sink):
    name = "write-parquet"
    returns_rows = False
    staging: Staging
    budget: int
    most_rows: int
    buffers: tuple[Buffer, ...]
    """What a file takes, if it is not the whole partition. It gets half of the budget."""
    preparation: str = ""
    draws: str = ""

    @property
    def file_rows(self) -> int:
        row_bytes = sum(buffer.kept_row_bytes for buffer in self.buffers)
        return max(min(self.most_rows, self.budget // 2 // row_bytes), 1) if row_bytes else self.most_rows

    def leaner(self) -> Self | None:
        return (
            replace(self, budget=self.budget // 4) if self.buffers and self.budget >= LEAST_LEANER_BUDGET else None
        )

    def cost(self, block: Plan) -> Cost:
        rows = self.file_rows
        return Cost.of(*(each._replace(fixed_bytes=each.size(0, rows), kept_row_bytes=0) for each in self.buffers))

    def consume(self, partition: Partition) -> list[_File]:
        self.staging.check_shared()
        text_bytes = max(self.budget // 2 // _TEXT_COPIES, 1)
        return list(map(self.write, parts_of(partition.batches(), self.file_rows, 0, text_bytes, leeway=1)))

    def write(self, batch: Batch) -> _File:
        data = encode(batch.compacted(), self.preparation, self.draws)
        return _File(self.staging.write(data), data.size)
