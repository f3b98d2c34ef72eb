"""The jobs whose result is the rows themselves: collected, streamed, converted or persisted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.streams import planned_text_bytes
from coltile.jobs.histogram import audited
from coltile.jobs.runner import Runner
from coltile.plan.cost import Buffer, schema_width, text_width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Resources, Schedule, Sink
from coltile.plan.sizing import size_holding, size_streaming
from coltile.plan.sources import ROW, Memo
from coltile.plan.sources.memory import PersistedSource
from coltile.plan.values import without_raw
from coltile.table.column_store import ColumnStore

# The host works for one while the card works for the other.
_CARD_TASKS = 2


@dataclass(frozen=True)
class Hold(Sink):
    """Gives a whole partition, or what `convert` makes of it."""

    name: str = "load"
    convert: Callable[[Batch], Any] | None = None
    converted_row_bytes: int = 0
    """What `convert` takes for each row, beside a second copy of it."""

    def consume(self, partition: Partition) -> Any:
        return partition.whole() if self.convert is None else self.convert(partition.whole())

    def schedule(self, runner: Runner, tasks: int | None = None) -> Schedule:
        """Spans that fit the budget whole, for all threads or for that many `tasks`."""
        block = runner.plan.narrow(runner.names)
        column_bytes, text_bytes = schema_width(block.schema), text_width(block.schema, block.cost())
        kept = (
            Buffer(
                "output", "the partition, in batches and joined", "device", kept_row_bytes=2 * column_bytes or 1
            ),
            Buffer("output", "its text, in batches, joined and handed on", "host", kept_row_bytes=3 * text_bytes),
            Buffer("output", "what it is converted to", "device", kept_row_bytes=self.converted_row_bytes),
        )
        threads = runner.resources.threads
        resources = replace(runner.resources, threads=min(tasks or threads, threads))
        schedule = size_holding(runner.plan, runner.names, self, resources, *kept)
        # The budget may have made more of them, which then share the cores.
        running = max(min(len(schedule.spans), threads), resources.threads)
        return replace(schedule, resources=replace(schedule.resources, threads=running))


def as_store(plan: Plan, is_whole: bool = False) -> Callable[[Batch], ColumnStore]:
    """What makes a ColumnStore of some of a plan's rows, or of all."""
    schema = plan.schema.without_raw()
    return partial(ColumnStore, schema=schema if is_whole else schema.of_subset(), ancestry=plan.ancestry)


def collect(runner: Runner, convert: Callable[[Batch], Any] | None = None) -> list[Any]:
    """Every partition, brought to this process."""
    sink = Hold("collect", convert)
    if runner.resources.on_workers:
        return converted(runner, sink)
    # The rows are the caller's from the start, and so lie outside the budget.
    schedule = size_streaming(runner.plan, runner.names, sink, runner.resources)
    return runner.executor.feed(sink, [schedule.partitions()])[0]


def converted(runner: Runner, sink: Hold) -> list[Any]:
    """What the sink makes of each partition, none of which outgrows the budget."""
    return runner.executor.feed(sink, [sink.schedule(runner).partitions()])[0]


def stream(runner: Runner) -> Iterator[Batch]:
    """All rows in order, read as they are asked for."""
    sink = Hold()
    if not runner.resources.on_workers and not runner.plan.source.remote:
        schedule = size_streaming(runner.plan, runner.names, sink, replace(runner.resources, threads=1))
        if len(schedule.blocks) == 1:
            return chain.from_iterable(map(Partition.batches, schedule.partitions()))
    return runner.executor.stream(sink, sink.schedule(runner).partitions())


def read_here(plan: Plan, resources: Resources) -> Batch:
    """All rows of a resolved plan whose data is not on workers, read in the calling thread and without Dask."""
    schedule = size_streaming(plan, plan.schema.names, Hold(), resources)
    (partition,) = schedule.partitions([range(plan.source.length)])
    return partition.whole()


def persist(runner: Runner) -> Plan:
    """A plan over the same rows, which are computed now and stay where they were made."""
    plan, sink = without_raw(audited(runner).plan), Hold("persist")
    held = plan.schema.adding({ROW: pa.int64()}) if plan.renumbered else plan.schema
    if plan.identity != ROW:
        held = held.adding({plan.identity: pa.int64()})
    schedule = sink.schedule(
        Runner(replace(plan, schema=held), held.names, runner.executor), _tasks_for_a_card(runner)
    )
    handles, measures = runner.executor.keep(sink, schedule.partitions(), _measure)
    source = PersistedSource(
        names=held.names,
        chunks=handles,
        starts=tuple(accumulate((rows for rows, _ in measures), initial=0)),
        types=held.types,
        text_widths=planned_text_bytes(measures),
    )
    return replace(plan, source=source, steps=(), subset=False, nesting=0, counts=Memo())


def _tasks_for_a_card(runner: Runner) -> int | None:
    """How many tasks keep this process's GPU busy, unless their own threads have to decode the rows.

    A persisted partition costs every later job a task, which on a card takes longer to start than to run.
    """
    resources, origins = runner.resources, runner.unresolved.source.origins
    is_fed = all(
        isinstance(each, PersistedSource) or (each.reads_files and resources.reads_ahead) for each in origins
    )
    return _CARD_TASKS if resources.device != "cpu" and not resources.on_workers and is_fed else None


def _measure(batch: Batch) -> tuple[int, dict[str, int]]:
    """What planning needs to know of a persisted partition."""
    return batch.rows, batch.text_widths
